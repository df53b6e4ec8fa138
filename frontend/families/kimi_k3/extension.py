"""K3's rules for a request: message-level tools, the parameter policy, derived kwargs, usage and constraints."""

import re
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.chat_request import ChatRequest, Options
from kvrelay.frontend.constraints import Constraint, Series, Until, optional
from kvrelay.frontend.extensions import Placement, Rendered, ServingExtension
from kvrelay.frontend.families.kimi_k3.reasoning import END_MESSAGE, END_RESPONSE, K3, RESPONSE
from kvrelay.frontend.families.kimi_k3.renderer import EFFORTS, render
from kvrelay.frontend.prompt.thinking import thinking_type

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")


class _KimiK3(ServingExtension):
    name = "kimi_k3"
    model_types = ("kimi_k3",)
    reasoning_parsers = (K3.name,)
    stop_tokens = ("<|end_of_msg|>",)
    renders = True
    renderer_kwargs = ("thinking", "thinking_effort", "tool_choice", "response_format", "response_schema")
    resolves_thinking = True
    keeps_unparsed_arguments = True

    def preprocess(self, request: ChatRequest, config: ServeConfig) -> None:
        has_tools = bool(self.message_tools(request) + request.tools)
        if config.kimi_param_policy:
            _apply_policy(request.options)
        if request.options.stream and request.options.include_usage is None:
            request.options.include_usage = True
        derived = _thinking_kwargs(request, config.default_thinking) | _format_kwargs(request.options)
        if has_tools and request.tool_choice in ("required", "named", "none"):
            derived["tool_choice"] = "none" if request.tool_choice == "none" else "required"
        request.template_kwargs = derived | request.template_kwargs

    def message_tools(self, request: ChatRequest) -> list[dict[str, Any]]:
        tools = []
        for index, message in enumerate(request.messages):
            if "tools" in message:
                if problem := _problem_with_tools(message):
                    raise InvalidRequestError(f"messages[{index}].tools: {problem}.", param=f"messages[{index}].tools")
                tools += message["tools"]
        return tools

    def dump_tools(self, request: ChatRequest) -> list[dict[str, Any]]:
        """With `tool_choice: none` too, since the prompt has a notice for that."""
        return list(map(_without_unset, request.tools))

    def render(self, request: ChatRequest, tools: list[dict[str, Any]], tokenizer: Tokenizer) -> Rendered:
        request.messages = [
            message | {"tools": list(map(_without_unset, message["tools"]))} if "tools" in message else message
            for message in request.messages
        ]
        return render(request, tools, tokenizer)

    def hidden_prompt_tokens(self, request: ChatRequest) -> int:
        """The channel's opener at the prompt's end."""
        return 3 if request.add_generation_prompt and not request.template else 0

    def place_constraint(self, placement: Placement) -> Constraint | None:
        if placement.kind == "text_or_calls":
            return None
        # With thinking off, the prompt has opened the response channel already.
        opening = Series(Until(K3.end, forbidden=(*K3.also_ends, *K3.other_markers)), RESPONSE)
        if placement.kind == "calls":
            return Series(opening if placement.state.inside else "", END_RESPONSE, placement.content)
        if not placement.state.inside:
            return None
        return Series(opening, placement.content, optional(Series(END_RESPONSE, optional(END_MESSAGE))))


def _problem_with_tools(message: dict[str, Any]) -> str | None:
    if message["role"] != "system":
        return "only a system message may declare tools"
    if message.get("content"):
        return "a message that declares tools may have no content"
    if not isinstance(message["tools"], list):
        return "it must be an array"
    for tool in message["tools"]:
        match tool:
            case {"type": "function", "function": {"name": str(name), **rest}} if _TOOL_NAME.fullmatch(name):
                if not isinstance(rest.get("parameters"), dict | None):
                    return "a tool's parameters must be an object"
            case {"type": "function", "function": dict()}:
                return "a name must be 1 to 256 ASCII letters, digits, _ or -, and begin with a letter or _"
            case _:
                return "each entry must be an object with the type 'function' and a function object"
    return None


def _without_unset(tool: dict[str, Any]) -> dict[str, Any]:
    """Stray nulls would change the prompt. Those inside the client's schema are data, and stay."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {"type": "function", "function": function}


def _apply_policy(options: Options) -> None:
    sampling = options.sampling
    if sampling.get("top_p", 1.0) == 1.0:  # Many SDKs always send 1.0.
        sampling["top_p"] = 0.95
    rules = [
        ("temperature", 0 <= sampling.get("temperature", 0) <= 1, "between 0 and 1"),
        ("top_p", sampling["top_p"] == 0.95, "0.95"),
        ("presence_penalty", not sampling.get("presence_penalty"), "0"),
        ("frequency_penalty", not sampling.get("frequency_penalty"), "0"),
        ("n", options.n == 1, "1"),
    ]
    for name, holds, allowed in rules:
        if not holds:
            raise InvalidRequestError(f"For this model, {name} must be {allowed}.", param=name)


def _thinking_kwargs(request: ChatRequest, default: str) -> dict[str, Any]:
    """For each of the two kwargs, the first source that sets it wins."""
    sent = request.template_kwargs
    switches = [sent.get("thinking")]
    efforts = []
    if (thinking := request.thinking) is not None:
        fields = {"type": "enabled"} | thinking if isinstance(thinking, dict) else {"type": thinking_type(thinking)}
        kind = thinking_type(fields, also_allowed={"keep", "effort"})
        if kind == "adaptive" and request.nearest_thinking:
            kind = "enabled"
        if kind == "adaptive" or fields.get("keep", "all") != "all" or fields.get("effort", "max") not in EFFORTS:
            raise InvalidRequestError(
                "For this model, thinking takes a type of enabled or disabled, an effort of low, high or max, "
                "and keep 'all'.",
                param="thinking",
            )
        switches.append(kind == "enabled")
        efforts.append(fields.get("effort"))
    efforts += [request.reasoning_effort, sent.get("reasoning_effort")]
    switches += [
        False if request.reasoning_effort == "none" else None,
        sent.get("enable_thinking"),
        False if sent.get("reasoning_effort") == "none" and not request.reasoning_effort else None,
        False if default == "disabled" and not any(efforts) else None,
    ]
    derived: dict[str, Any] = {}
    if (switch := next((value for value in switches if isinstance(value, bool)), None)) is not None:
        derived["thinking"] = switch
    if switch is not False and (effort := next((value for value in efforts if value in EFFORTS), None)):
        derived["thinking_effort"] = effort
    return derived


def _format_kwargs(options: Options) -> dict[str, Any]:
    output = options.output_format
    if output is None or not output.is_json:
        return {}
    if (wrapper := output.wrapper) is not None and not (
        isinstance(wrapper.get("name"), str)
        and wrapper["name"]
        and "schema" in wrapper
        and isinstance(wrapper.get("strict"), bool | None)
    ):
        raise InvalidRequestError(
            "json_schema needs a name that is not empty and a schema, and its strict must be a boolean.",
            param="response_format",
        )
    return {"response_format": output.kind} | ({} if output.schema is None else {"response_schema": output.schema})


EXTENSION = _KimiK3()
