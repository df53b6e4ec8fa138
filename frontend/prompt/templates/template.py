"""One compiled chat template."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

from jinja2 import nodes

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.prompt.templates import loops, probes
from kvrelay.frontend.prompt.templates.call_turns import CallTurns, with_preambles
from kvrelay.frontend.prompt.templates.fallbacks import attempts
from kvrelay.frontend.prompt.templates.hidden_text import unmasked
from kvrelay.frontend.prompt.templates.image_tags import ImageParts
from kvrelay.frontend.prompt.templates.sandbox import ENVIRONMENT
from kvrelay.frontend.prompt.templates.tools.fitting import ToolFitter
from kvrelay.frontend.prompt.templates.tools.probes import ToolProbes
from kvrelay.frontend.prompt.templates.turns import fit_turns

_Tools = list[dict[str, Any]]
_Variables = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THINKING = {"add_generation_prompt": True, "thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
_QUESTION = [{"role": "user", "content": "x"}]


class ChatTemplate:
    """Raises Jinja's `TemplateSyntaxError` for a source that does not compile."""

    def __init__(
        self,
        source: str,
        origin: str,
        special_tokens: Mapping[str, Any],
        tools_variable: Callable[[str, _Tools], str] = lambda name, tools: "",
    ) -> None:
        """`tools_variable` gives a `tools_...` variable that the tokenizer's own code derives from the tools."""
        self.source = source
        self.origin = origin
        tree = ENVIRONMENT.parse(source)
        self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
        # What it pulls in from elsewhere could read any variable.
        self.is_whole = not any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)))
        self._words = frozenset(node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
        loops.bound_loops(tree)
        tree.set_environment(ENVIRONMENT)
        self._compiled = ENVIRONMENT.from_string(tree)
        self._special_tokens = special_tokens
        self._tools_variable = tools_variable
        self._derived = [name for name in self.variables if name.startswith("tools_")]
        self._shows = cache(self._shows_sample)
        self._tools = ToolFitter(ToolProbes(self._try_tool, self._words))
        self._call_turns = CallTurns(self._try_turns, has_think_tags="</think>" in source)
        self.image_parts = cache(partial(ImageParts, self._try_parts))  # Given the family's usual marker.

    def render(self, request: ChatRequest, tools: _Tools) -> str:
        messages = request.messages
        # To continue the last message, the prompt is cut where a tag at its end comes out.
        tag = f"END{secrets.token_hex(8)} " if request.continue_final_message else ""
        if tag:
            messages = [*messages[:-1], messages[-1] | {"content": text_of(messages[-1]) + tag}]
        variables = request.template_kwargs | {"add_generation_prompt": request.add_generation_prompt}
        images = self.image_parts(request.image_marker) if request.image_marker else None
        text = self._render_somehow(messages, tools, variables, images)
        if not tag:
            return text
        before, found, after = text.rpartition(tag.rstrip())
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message.", param="continue_final_message")
        return before if after.startswith(" ") else before.rstrip()  # It trims messages, so ours is trimmed too.

    def opens_with(self, marker: str) -> bool:
        """Whether its generation prompt ends with `marker` when thinking is on."""
        return self._try(_QUESTION, _THINKING).rstrip().endswith(marker.rstrip())

    def _render_somehow(
        self, messages: list[Message], tools: _Tools, variables: _Variables, images: ImageParts | None
    ) -> str:
        check_time, errors = loops.time_check(), []
        for attempt in attempts(messages, tools):
            for parts in (images, None) if images else (None,):  # It may refuse an image part, and take the tag.
                try:
                    check_time()
                    return self._render(*attempt, variables, parts, check_time)
                except Exception as error:  # A template is a program, and the request is its input.
                    errors.append(str(error))
        raise InvalidRequestError(f"The chat template refused the request: {errors[0]}", param="messages")

    def _render(
        self,
        messages: list[Message],
        tools: _Tools,
        variables: _Variables,
        images: ImageParts | None,
        check_time: loops.TimeCheck,
    ) -> str:
        knows_developer = "developer" in self._words and any(self._content_shapes["developer"])
        messages = fit_turns(messages, partial(self._shows, bool(tools)), knows_developer=knows_developer)
        messages, preambles = self._call_turns.fit(messages)
        tools = [self._tools.fit(tool, check_time) for tool in tools]
        messages = list(map(self._fit, messages))
        if images:
            text = images.without_markers(self._run(list(map(images.fit, messages)), tools, variables, check_time))
        else:
            text = self._run(messages, tools, variables, check_time)
        text = unmasked(with_preambles(text, preambles))
        text.encode()  # It can write a lone surrogate, which no tokenizer takes.
        return text

    def _run(self, messages: list[Message], tools: _Tools, variables: _Variables, check_time: loops.TimeCheck) -> str:
        given = {"documents": None, **self._special_tokens, **variables, "messages": messages, "tools": tools or None}
        given |= {name: text for name in self._derived if tools and (text := self._tools_variable(name, tools))}
        return self._compiled.render(given | {loops.CHECK: check_time})

    def _fit(self, message: Message) -> Message:
        """Leaves a message as the client sent it if the template can read that, and converts it if not."""
        content, calls = message.get("content"), message.get("tool_calls")
        if calls:
            empties, as_text = self._call_shapes
            if as_text:
                message = message | {"tool_calls": list(map(_with_arguments_as_text, calls))}
            if not content:
                return message | {"content": content if content in empties else empties[0]}
        takes_string, takes_parts = self._content_shapes[message["role"]]
        if isinstance(content, list) and (takes_parts or any("thinking" in part for part in content)):
            return message
        text = text_of(message)
        return message | {"content": [{"type": "text", "text": text}] if takes_parts and not takes_string else text}

    # What a template expects is found by trying it. Reading its source misses macros, and that roles differ.

    def _shows_sample(self, with_tools: bool, shape: str) -> bool:
        messages, marks = probes.sample(shape)
        tools = [probes.TOOL] if with_tools else []
        text = self._try(list(map(self._fit, messages)), {"add_generation_prompt": True}, tools)
        return probes.in_order(marks, text)

    def _try_tool(self, function: dict[str, Any]) -> str:
        tools = [{"type": "function", "function": function}]
        return self._try(list(map(self._fit, _QUESTION)), {"add_generation_prompt": True}, tools)

    def _try_turns(self, messages: list[Message]) -> str:
        return self._try(list(map(self._fit, messages)), _THINKING, [probes.TOOL])

    def _try_parts(self, role: str, parts: list[dict[str, Any]]) -> str:
        return next(filter(None, self._try_content(role, parts)), "")

    def _try_content(self, role: str, content: Any) -> Iterator[str]:
        """A message with that content among others, whose own is first a string and then parts."""
        for others in ("x", [{"type": "text", "text": "x"}]):
            turns: list[Message] = [{"role": "user", "content": others}]
            if role == "tool":
                turns.append(self._call_turn())
            subject = {"role": role, "content": content, "tool_call_id": "123456789", "name": "f"}
            orders = {"user": [subject], "assistant": [*turns, subject], "tool": [*turns, subject]}
            yield self._try(orders.get(role, [subject, *turns]))

    @cached_property
    def _content_shapes(self) -> dict[str, tuple[bool, bool]]:
        """By role: whether it renders a string, and whether it renders a list of parts."""

        def renders(role: str, content: Any) -> bool:
            texts = (text for text in self._try_content(role, content) if "PROBE" in text)
            return any("PROBE'" not in text and 'PROBE"}' not in text for text in texts)  # Not a dumped list.

        # The probe is the second part, since some templates read only the first.
        parts = [{"type": "text", "text": text} for text in ("x", "PROBE")]
        return {role: (renders(role, "PROBE"), renders(role, parts)) for role in _ROLES}

    @cached_property
    def _call_shapes(self) -> tuple[list[str | None], bool]:
        """The empty contents beside which it renders a call, and whether it needs the arguments as text."""
        working: dict[bool, list[str | None]] = {}
        for as_text, empty in product((False, True), ("", None)):
            text = self._try([{"role": "user", "content": "x"}, _probe_call(empty, as_text)])
            if "ARGUMENT" in text and "None" not in text:
                working.setdefault(as_text, []).append(empty)
        as_text = next(iter(working), False)
        return working.get(as_text, [""]), as_text

    def _call_turn(self) -> Message:
        return _probe_call(self._call_shapes[0][0], self._call_shapes[1])

    def _try(self, messages: list[Message], variables: _Variables | None = None, tools: _Tools | None = None) -> str:
        try:
            return self._run(messages, tools or [], variables or {"add_generation_prompt": False}, loops.time_check())
        except Exception:
            return ""


def _probe_call(content: str | None, as_text: bool) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "ARGUMENT"}}}
    return {"role": "assistant", "content": content, "tool_calls": [_with_arguments_as_text(call) if as_text else call]}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
