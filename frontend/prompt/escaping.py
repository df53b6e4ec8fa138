"""Keeps the client's text from becoming control tokens, by escaping it before a template or a renderer reads it.

An escape goes where the text spells a control token, and where one could come about once the template has joined,
trimmed or cut it. An escape that turns out to be needless changes no token id.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from jinja2 import nodes

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.process.cancellation import declare_large, stop_if_cancelled
from kvrelay.core.tokenization.control_tokens import ESCAPE, Finder, any_of, ends_of, escape_at
from kvrelay.core.tokenizer import MAX_TOKENS, Tokenizer, TooManyTokensError
from kvrelay.frontend.chat_request import ChatRequest, Message
from kvrelay.frontend.parsing import literals
from kvrelay.frontend.parsing.reasoning import ReasoningParser
from kvrelay.frontend.parsing.tools import ToolFormat
from kvrelay.frontend.prompt.model_family import ModelFamily
from kvrelay.frontend.prompt.templates.sandbox import ENVIRONMENT
from kvrelay.frontend.prompt.templates.template import ChatTemplate

_MANY_ESCAPES = 2**15
_SPOKEN = ("content", "reasoning_content", "reasoning")  # The fields of what an assistant wrote itself.
_STRUCTURE = {"role", "content", "type", "text", "function", "name", "arguments", "id", "tool_calls", "tools"}
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_JSON_SPACE = r"(?:\s|\\[tnrf]|\\u00[01].)*+"
_JSON_END = rf'{_JSON_SPACE}(?:"[,:\]}}]|["\\]?u?[0-9]*\Z)'  # Of a string, or of the window that is searched.
_to_json = msgspec.json.Encoder(enc_hook=repr).encode


class Escaper:
    """For one template, or for a renderer in code. What needs no escape is returned as it is, and is never copied."""

    def __init__(self, tokenizer: Tokenizer, family: ModelFamily, template: ChatTemplate | None) -> None:
        tree = ENVIRONMENT.parse(template.source if template else "")
        own: set[str] = set()
        markers = set(tokenizer.control_tokens)
        if template:
            # A family's markers may also frame turns, as Harmony's do. A template may refuse those even as mere text.
            declared = _declared_markers(family, template)
            framing = " ".join([_between_turns(template), *family.extension.stop_tokens])
            own = {text for text in markers if text not in framing and any(text in marker for marker in declared)}
            markers |= {marker for marker in declared if marker in framing}
        self._own = re.compile(f"({'|'.join(map(re.escape, sorted(own, key=len, reverse=True))) or '(?!)'})")

        cuts = _cut_out(tree)
        self._in_text = _finder(markers, cuts, r"\s*+\Z")
        self._in_json = _finder(map(literals.escape, markers), list(map(literals.escape, cuts)), _JSON_END)
        self._endings, self._middles = _completions(tree, markers)
        endings, middles = any_of(map(literals.escape, self._endings)), any_of(map(literals.escape, self._middles))
        completes = rf'"(?<!"role":"){_JSON_SPACE}(?:{endings}|{middles}{_JSON_END})'
        self._completes = re.compile(completes) if self._endings else None

    def escape(self, request: ChatRequest, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Changes the request's messages and kwargs, and returns the tools."""
        if not self._is_suspect([request.messages, tools, request.template_kwargs]):
            return tools
        num_escapes = 0

        def escaped(text: str) -> str:
            nonlocal num_escapes
            stop_if_cancelled()
            places = list(islice(self._places(text), MAX_TOKENS + 1))
            if (num_escapes := num_escapes + len(places)) > MAX_TOKENS:
                raise TooManyTokensError(MAX_TOKENS)
            if num_escapes > _MANY_ESCAPES:
                declare_large()
            return escape_at(text, places)

        def but_for_own_markers(text: str) -> str:
            return "".join(part if at % 2 else escaped(part) for at, part in enumerate(self._own.split(text)))

        def in_message(message: Message) -> Message:
            spoken = _SPOKEN if message["role"] == "assistant" else ()
            fields = {k: _mapped(v, but_for_own_markers if k in spoken else escaped) for k, v in message.items()}
            return fields | {"role": message["role"]}  # Never escaped: some templates make a token of the role.

        request.messages = [in_message(it) if self._is_suspect(it) else it for it in request.messages]
        request.template_kwargs = {name: _mapped(it, escaped) for name, it in request.template_kwargs.items()}
        return [_mapped(tool, escaped) if self._is_suspect(tool) else tool for tool in tools]

    def _is_suspect(self, value: Any) -> bool:
        """One search of its JSON costs a fraction of a visit to each of its strings."""
        text = _to_json(value).decode()
        if ESCAPE in text or any(self._in_json.places(text)):
            return True
        return self._completes is not None and any(ends_of(self._completes, text))

    def _places(self, text: str) -> Iterator[int]:
        yield from self._in_text.places(text)
        if self._endings:  # These escapes go as late as they can, so that keys keep their order.
            start = len(text) - len(text.lstrip())
            if text.startswith(self._endings, start):
                yield from (start + len(ending) - 1 for ending in self._endings if text.startswith(ending, start))
            if text.strip() in self._middles:
                yield len(text.rstrip())


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with each string changed, keys too."""
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _finder(markers: Iterable[str], cuts: Collection[str], end: str) -> Finder:
    """Finds a marker in any case, and the beginning of one that ends the text or that stands before a cut."""
    if cuts:  # Cutting one word out may join the halves of another.
        firsts = any_of(cut[0] for cut in cuts)
        end += f"|(?={firsts}).{any_of((cut[1:] for cut in cuts), cut_short_by=firsts)}"

    def rest(first: str, ends: list[str]) -> str:
        # Too many names end in the first letter of a special token that is a plain word.
        return any_of(ends) if first.isalnum() else f"(?is:{any_of(ends, cut_short_by=end)})"

    return Finder(markers, rest)


def _cut_out(tree: nodes.Template) -> set[str]:
    """What the template removes from a text, or splits it at."""
    calls = (it for it in tree.find_all(nodes.Call) if getattr(it.node, "attr", None) in ("replace", "split"))
    filters = (it for it in tree.find_all(nodes.Filter) if it.name == "replace")
    firsts = (it.args[0] for it in list[nodes.Call | nodes.Filter]((*calls, *filters)) if it.args)
    return {it.value for it in firsts if isinstance(it, nodes.Const) and isinstance(it.value, str) and it.value}


def _completions(tree: nodes.Template, markers: Collection[str]) -> tuple[tuple[str, ...], set[str]]:
    """The texts that end a marker that the template begins, as in `'<' ~ key`, and those that it also ends."""
    written = {it.data for it in tree.find_all(nodes.TemplateData)}
    written |= {it.value for it in tree.find_all(nodes.Const) if isinstance(it.value, str)}
    longest = max(map(len, markers), default=0)
    tails = {text[-n:] for it in written for text in (it, it.rstrip()) for n in range(1, longest)}
    heads = {text[:n] for it in written for text in (it, it.lstrip()) for n in range(1, longest)}
    endings = {it[n:] for it in markers if not it[0].isalnum() for n in range(1, len(it)) if it[:n] in tails}
    middles = {it[:n] for it in endings for n in range(1, len(it)) if it[n:] in heads}
    # A word that the template or the server looks for must stay as it is.
    sought = written | _STRUCTURE | {it.attr for it in tree.find_all(nodes.Getattr)}
    return tuple(endings), middles - (sought - _ROLES)


def _declared_markers(family: ModelFamily, template: ChatTemplate) -> set[str]:
    """With a parser turned off, replies still hold the markers that the template shows."""

    def shown(candidates: Iterable[ReasoningParser | ToolFormat]) -> list[ReasoningParser | ToolFormat]:
        matching = (it for it in candidates if it.template_markers)
        return [it for it in matching if all(marker in template.source for marker in it.template_markers)]

    tool_format = family.tool_format or family.taught_format
    parsers = [family.reasoning] if family.reasoning else shown(family.known_parsers)
    formats = [tool_format] if tool_format else shown(family.known_formats)
    return {marker for declarer in (*parsers, *formats) for marker in declarer.markers}


def _between_turns(template: ChatTemplate) -> str:
    """What the template writes to end the assistant's turn and begin the user's."""
    turns = [{"role": role, "content": f"TURN{at}"} for at, role in enumerate(("user", "assistant", "user"))]
    try:
        return template.render(ChatRequest(turns), []).partition("TURN1")[2].partition("TURN2")[0]
    except InvalidRequestError:
        return ""
