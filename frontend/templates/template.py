"""One compiled chat template."""

import json
import secrets
from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

from jinja2 import nodes

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.chat_request import ChatRequest, Message, text_of
from kvrelay.frontend.templates import loops, probes
from kvrelay.frontend.templates.sandbox import ENVIRONMENT
from kvrelay.frontend.templates.turns import fit_turns

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    """Raises Jinja's `TemplateSyntaxError` for a source that does not compile."""

    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self.origin = origin
        tree = ENVIRONMENT.parse(source)
        self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
        # What it pulls in from elsewhere could read any variable.
        self.is_whole = not any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)))
        self._names_developer = any(constant.value == "developer" for constant in tree.find_all(nodes.Const))
        loops.bound_loops(tree)
        tree.set_environment(ENVIRONMENT)
        self._compiled = ENVIRONMENT.from_string(tree)
        self._special_tokens = special_tokens
        self._shows = cache(self._shows_sample)

    def render(self, request: ChatRequest, tools: list[dict[str, Any]]) -> str:
        knows_developer = self._names_developer and any(self._content_shapes["developer"])
        messages = request.messages
        # To continue the last message, the prompt is cut where a tag at its end comes out.
        tag = f"END{secrets.token_hex(8)} " if request.continue_final_message else ""
        if tag:
            messages = [*messages[:-1], messages[-1] | {"content": text_of(messages[-1]) + tag}]
        messages = fit_turns(messages, partial(self._shows, bool(tools)), knows_developer=knows_developer)
        variables = request.template_kwargs | {"add_generation_prompt": request.add_generation_prompt}
        try:
            text = self._run(list(map(self._fit, messages)), tools, variables)
            text.encode()  # It can write a lone surrogate, which no tokenizer takes.
        except Exception as error:  # A template is a program, and the request is its input.
            raise InvalidRequestError(f"The chat template refused the request: {error}", param="messages") from error
        if not tag:
            return text
        before, found, after = text.rpartition(tag.rstrip())
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message.", param="continue_final_message")
        return before if after.startswith(" ") else before.rstrip()  # It trims messages, so ours is trimmed too.

    def opens_with(self, marker: str) -> bool:
        """Whether its generation prompt ends with `marker` when thinking is on."""
        on = {"add_generation_prompt": True, "thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
        return self._try([{"role": "user", "content": "x"}], on).rstrip().endswith(marker.rstrip())

    def _run(self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        given = {"documents": None, **self._special_tokens, **variables, "messages": messages, "tools": tools or None}
        return self._compiled.render(given | loops.budget())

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
        if isinstance(content, list) and takes_parts:
            return message
        text = text_of(message)
        return message | {"content": [{"type": "text", "text": text}] if takes_parts and not takes_string else text}

    # What a template expects is found by trying it. Reading its source misses macros, and that roles differ.

    def _shows_sample(self, with_tools: bool, shape: str) -> bool:
        messages, marks = probes.sample(shape)
        tools = [probes.TOOL] if with_tools else []
        text = self._try(list(map(self._fit, messages)), {"add_generation_prompt": True}, tools)
        places = [text.find(mark) for mark in marks]
        return -1 not in places and places == sorted(places)

    @cached_property
    def _content_shapes(self) -> dict[str, tuple[bool, bool]]:
        """By role: whether it renders a string, and whether it renders a list of parts."""

        def renders(role: str, content: Any) -> bool:
            for others in ("x", [{"type": "text", "text": "x"}]):
                turns: list[Message] = [{"role": "user", "content": others}]
                if role == "tool":
                    turns.append(self._call_turn())
                subject = {"role": role, "content": content, "tool_call_id": "123456789", "name": "f"}
                orders = {"user": [subject], "assistant": [*turns, subject], "tool": [*turns, subject]}
                text = self._try(orders.get(role, [subject, *turns]))
                if "PROBE" in text and "PROBE'" not in text and 'PROBE"}' not in text:  # Not a dumped list.
                    return True
            return False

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

    def _try(
        self,
        messages: list[Message],
        variables: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        try:
            return self._run(messages, tools or [], variables or {"add_generation_prompt": False})
        except Exception:
            return ""


def _probe_call(content: str | None, as_text: bool) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "ARGUMENT"}}}
    return {"role": "assistant", "content": content, "tool_calls": [_with_arguments_as_text(call) if as_text else call]}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
