"""Keeps the reasoning and the text beside an assistant's calls, where a template drops, moves or refuses them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from os.path import commonprefix

from jinja2 import TemplateError

from kvrelay.frontend.chat_request import Message, text_of
from kvrelay.frontend.prompt.templates import probes
from kvrelay.frontend.prompt.templates.hidden_text import MASK
from kvrelay.frontend.prompt.templates.results import CALLS_IN_TEXT, is_query

PREAMBLE_FORM = "preamble_form"  # The key of a message under which an extension may put a `PreambleForm`.

_THINK, _END_THINK = "<think>", "</think>"
_REASONING = {"reasoning_content": "REASONING", "reasoning": "REASONING"}
_NAME_TAG = re.compile(f"{MASK}([0-9]+){MASK}{MASK}")
_PART_OF_MARKER = re.compile(r"[<\[][^<>\[\]\s]*$")


@dataclass(frozen=True, slots=True)
class PreambleForm:
    """What a family writes around the text before a call, where that is a message of its own."""

    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Preamble:
    """Text to put into a prompt before a turn's calls, which begin with `opener` and then a name."""

    text: str
    opener: str


class CallTurns:
    """`render` gives a conversation's prompt with thinking on, or an empty one if the template fails."""

    def __init__(self, render: Callable[[list[Message]], str], *, has_think_tags: bool) -> None:
        self._render = render
        self._has_think_tags = has_think_tags
        self._shows = cache(self._shows_sample)
        self._openers = cache(self._openers_after)

    def fit(self, messages: list[Message]) -> tuple[list[Message], list[Preamble]]:
        """The messages, and what `with_preambles` must add to their prompt."""
        last_query = next((at for at in reversed(range(len(messages))) if is_query(messages[at])), -1)
        fitted: list[Message] = []
        preambles: list[Preamble] = []
        earlier = "user"  # A sample like the conversation so far, for templates that write later calls differently.
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                *before, message = self._fit_turn(message, earlier, preambles, is_open=at > last_query)
                fitted += before
            fitted.append(message)
            if message.get("tool_calls") or earlier != "user":
                earlier = "user call tool" if message["role"] == "tool" else "user call tool assistant user"
        return fitted, preambles

    def _fit_turn(self, message: Message, earlier: str, preambles: list[Preamble], *, is_open: bool) -> list[Message]:
        if message.get("reasoning_content") and not self._takes_reasoning(message):
            message = self._with_reasoning_as_text(message, is_open=is_open)
        before: list[Message] = []
        if message.get("tool_calls") and (text := text_of(message)):
            is_shown = self._shows("user text_and_call tool")
            # Even a template that shows the text may write an empty block of reasoning before it.
            needs_place = not is_shown or PREAMBLE_FORM in message or (text.startswith(_THINK) and not self._form)
            if needs_place and (preamble := self._preamble(message, earlier)):
                message = _tagged(message, len(preambles)) | {"content": None}
                preambles.append(preamble)
            elif not is_shown and self._shows("user assistant marked_call tool"):
                before, message = [{"role": "assistant", "content": text}], message | {"content": None}
        return [*before, self._form(message) if message.get("reasoning_content") and self._form else message]

    def _takes_reasoning(self, message: Message) -> bool:
        has_both = message.get("tool_calls") and message.get("content") and PREAMBLE_FORM not in message
        return self._form is not None and not (has_both and self._refuses_both)

    def _with_reasoning_as_text(self, message: Message, *, is_open: bool) -> Message:
        """A template that knows `<think>` takes such blocks out of finished turns, and so does this."""
        if not (message.get("tool_calls") or message.get(CALLS_IN_TEXT)) or (self._has_think_tags and not is_open):
            return message
        reasoning, text = message["reasoning_content"], text_of(message)
        rest = {name: value for name, value in message.items() if name not in _REASONING}
        if self._has_think_tags:
            return rest | {"content": f"{_THINK}{reasoning}{_END_THINK}{text}"}
        return rest | {"content": f"{reasoning}\n\n{text}" if text else reasoning}

    def _preamble(self, message: Message, earlier: str) -> Preamble | None:
        if (openers := self._openers(earlier)) is None:
            return None
        of_answer, of_call = openers
        if form := message.get(PREAMBLE_FORM):
            return Preamble(form.before + text_of(message) + form.after, of_call)
        # The model copies its history, and a call that follows text is read as one only if a marker begins it.
        return Preamble(of_answer + text_of(message), of_call) if of_call.lstrip().startswith(("<", "[")) else None

    @cached_property
    def _form(self) -> Callable[[Message], Message] | None:
        """What puts a message's reasoning where the template reads it."""
        (user, call, result), _ = probes.sample("user call tool")
        for form in (_as_sent, _as_field, _as_part):
            prompt = self._render([user, form(call | _REASONING), result])
            if "REASONING" in prompt and not re.search("REASONING['\"]", prompt):  # Not a dumped list.
                return form
        return None

    @cached_property
    def _refuses_both(self) -> bool:
        (user, call, result), _ = probes.sample("user text_and_call tool")
        return not self._render([user, (self._form or _as_sent)(call | _REASONING), result])

    def _openers_after(self, earlier: str) -> tuple[str, str] | None:
        """What the template writes before an answer's text, and before a call's name, without their common start."""
        (*start, call, result), _ = probes.sample(f"{earlier} call tool")
        to_call, *tagged = _NAME_TAG.split(self._render([*start, _tagged(call, 0), result]))
        to_answer, found, _ = self._render([*start, {"role": "assistant", "content": "ANSWER"}]).partition("ANSWER")
        shared = len(_PART_OF_MARKER.sub("", commonprefix([to_answer, to_call])))  # noqa: RUF071 (not paths)
        of_call = to_call[shared:]
        is_fixed = "MARK" not in of_call and call["tool_calls"][0]["id"] not in of_call
        return (to_answer[shared:], of_call) if tagged and found and is_fixed else None

    def _shows_sample(self, shape: str) -> bool:
        messages, marks = probes.sample(shape)
        return probes.in_order(marks, self._render(messages))


def with_preambles(prompt: str, preambles: list[Preamble]) -> str:
    """A tag on the name of a turn's first call shows where its preamble goes."""
    if not preambles:
        return prompt
    pieces, waiting = _NAME_TAG.split(prompt), dict(enumerate(preambles))
    for at in range(1, len(pieces), 2):
        if (preamble := waiting.pop(int(pieces[at]), None)) is None:  # A result repeats the name.
            continue
        if not pieces[at - 1].endswith(preamble.opener):
            raise TemplateError("it has no place for the text beside a call.")
        before = pieces[at - 1].removesuffix(preamble.opener)
        if preamble.text.startswith(_THINK):
            before = before.removesuffix(_THINK + _END_THINK)
        pieces[at - 1] = before + preamble.text + preamble.opener
    return "".join(pieces[::2])


def _tagged(message: Message, number: int) -> Message:
    first, *others = message["tool_calls"]
    name = f"{MASK}{number}{MASK}{MASK}{first['function']['name']}"
    return message | {"tool_calls": [first | {"function": first["function"] | {"name": name}}, *others]}


def _as_sent(message: Message) -> Message:
    return message


def _as_field(message: Message) -> Message:
    return message | {"thinking": message["reasoning_content"]}


def _as_part(message: Message) -> Message:
    parts = [{"type": "text", "text": text}] if (text := text_of(message)) else []
    return message | {"content": [{"type": "thinking", "thinking": message["reasoning_content"]}, *parts]}
