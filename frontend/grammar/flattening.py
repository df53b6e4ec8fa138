"""Writes a custom tool's grammar as one regex.

Only a regex can be escaped for a JSON string, or kept from running over the tag that closes a raw value. Most
tools' grammars have no recursion, and lose nothing.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from llguidance import regex_to_lark

from kvrelay.frontend.constraints import Grammar, Regex
from kvrelay.frontend.schemas.patterns import ANY_TEXT, has_assertions, may_run_over, whole_text

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""(?P<skipped>[ \t\r]++|(?://|\#)[^\n]*+|->[ \t]*+[\w-]++)
    |(?P<range>{_STRING}[ \t]*+\.\.[ \t]*+{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:\\.|[^/\\\n])++/[isu]*+)
    |(?P<count>~[ \t]*+[0-9]++(?:[ \t]*+\.\.[ \t]*+[0-9]++)?|\{{[0-9]*+,?[0-9]*+\}})
    |(?P<name>[A-Za-z_][\w-]*+)
    |(?P<directive>%import[^\n\#/]*+|%ignore)
    |(?P<sign>.)""",
    re.VERBOSE | re.DOTALL,
)
_SIGNS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}
_IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]*)\))\s*")
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|[0-9]+"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?(?:{pattern})" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "DECIMAL": _DECIMAL,
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_IGNORED = "%ignore"
_MAX_CHARS = 2**15


@dataclass(frozen=True, slots=True)
class Flattened:
    pattern: str  # With Unicode's \d and \w. It matches every text of the grammar.
    is_exact: bool  # And no other.
    terminals: tuple[str, ...] = (ANY_TEXT,)

    def may_run_over(self, marker: str) -> bool:
        """Whether a greedy lexer could take the start of `marker` for more of the grammar's text."""
        return any(may_run_over(terminal, marker[0]) for terminal in self.terminals)


class _NoRegexError(Exception):
    pass


def flattened(grammar: Regex | Grammar) -> Flattened:
    if isinstance(grammar, Regex):
        return Flattened(whole_text(regex_to_lark(grammar.pattern, "dw"), is_search=False), is_exact=True)
    with suppress(_NoRegexError, RecursionError, ValueError):
        return _Flattener(grammar.source).run()
    return Flattened(ANY_TEXT, is_exact=False)


class _Flattener:
    """Lark's operators are a regex's, so each name is replaced by its definition."""

    def __init__(self, source: str) -> None:
        self._definitions: dict[str, list[tuple[str, str]]] = {}  # The tokens of each, with their kinds.
        self._known: dict[str, str] = {}
        self._open: set[str] = set()
        self._terminals: dict[str, None] = {}
        self._is_exact = True
        tokens = [(m.lastgroup or "", m[0]) for m in _TOKEN.finditer(source) if m.lastgroup != "skipped"]
        statements: list[list[tuple[str, str]]] = [[]]
        for token, (_, following) in zip(tokens, [*tokens[1:], ("", "")], strict=True):
            if token[1] != "\n":
                statements[-1].append(token)
            elif following not in ("|", "\n"):
                statements.append([])
        for statement in filter(None, statements):
            self._declare(statement)

    def run(self) -> Flattened:
        self._ignored = f"{self._expand(_IGNORED)}*" if _IGNORED in self._definitions else ""
        pattern = self._expand("start") + self._ignored
        return Flattened(pattern, self._is_exact, tuple(self._terminals))

    def _declare(self, statement: list[tuple[str, str]]) -> None:
        match statement[statement[0][1] in ("?", "!") :]:
            case [("name", name), (_, ":"), *body] if name not in self._definitions:
                self._definitions[name] = body
            case [("directive", "%ignore"), *body]:
                earlier = self._definitions.get(_IGNORED)
                self._definitions[_IGNORED] = [*earlier, ("sign", "|"), *body] if earlier else body
            case [("directive", text)] if found := _IMPORT.fullmatch(text):
                for name in re.findall(r"\w+", found[1] or found[3]):
                    self._known[found[2] or name] = f"(?:{_COMMON.get(name, ANY_TEXT)})"
                    self._is_exact &= name in _COMMON
            case _:
                raise _NoRegexError

    def _expand(self, name: str) -> str:
        if name in self._open:  # Recursion is beyond a regex.
            self._is_exact = False
            return ANY_TEXT
        if name not in self._known:
            if name not in self._definitions:
                raise _NoRegexError
            self._open.add(name)
            pieces, size = [], 0
            for kind, text in self._definitions[name]:
                pieces.append(self._translate(kind, text, in_rule=name != _IGNORED and not name.isupper()))
                if (size := size + len(pieces[-1])) > _MAX_CHARS:
                    raise _NoRegexError
            self._open.remove(name)
            self._known[name] = f"(?:{''.join(pieces)})"
        return self._known[name]

    def _translate(self, kind: str, text: str, *, in_rule: bool) -> str:
        if kind == "sign":
            if text not in _SIGNS:
                raise _NoRegexError
            return _SIGNS[text]
        if kind == "count":
            return "{" + re.sub(r"^,", "0,", re.sub(r"[~{}\s]", "", text).replace("..", ",")) + "}"
        if kind == "name" and not text.isupper():
            return self._expand(text)
        if kind == "regex" and has_assertions(text[1:].rpartition("/")[0]):
            self._is_exact = False  # So the check is by llguidance, which refuses what it cannot hold.
        terminal = self._expand(text) if kind == "name" else _terminal(kind, text)
        if not in_rule:
            return terminal
        self._terminals[terminal] = None
        return f"(?:{self._ignored}{terminal})" if self._ignored else terminal


def _terminal(kind: str, text: str) -> str:
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        return whole_text(f"(?{flags}){pattern}" if flags else pattern, is_search=False)
    literals = [_quoted(json.loads(literal, strict=False)) for literal in re.findall(_STRING, text)]
    if kind == "range":
        return f"[{'-'.join(literals)}]"
    return f"(?{'i' if text.endswith('i') else ''}:{literals[0]})"


def _quoted(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", text).replace("\n", r"\n")
