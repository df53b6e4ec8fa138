"""Rewrites regexes, a token at a time. What comes out is in Rust's syntax, and matches all that went in."""

import re
import warnings
from functools import lru_cache

ANY_TEXT = "(?s:.*)"

_ESCAPE = r"\\(?:[pPxu]\{[^{}]*+\}|[pP][A-Z]|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|.)"
_INNER_CLASS = r"\[(?:\\.|[^\[\]\\])*+\](?=(?:\\.|[^\[\]\\])*+[\[\]])"
# The closing bracket is optional, so that no text is read twice.
_CLASS = rf"\[\^\]|\[\^?\]?(?:\\.|{_INNER_CLASS}|[^\]\\])*+\]?"
_GROUP = r"\((?:\?(?:<?[=!]|P?<\w++>|[a-zA-Z-]*+[:)]))?"
_QUANTIFIER = r"(?:[*+?]|\{[0-9]++(?:,[0-9]*+)?\}|\{,[0-9]++\})\??"
_TOKEN = re.compile(f"{_ESCAPE}|{_CLASS}|{_GROUP}|{_QUANTIFIER}|.", re.DOTALL)
_IS_QUANTIFIER = re.compile(_QUANTIFIER).fullmatch
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)(?:-([a-zA-Z]*))?[:)]")

_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")
_ASSERTIONS = (*_STARTS, *_ENDS, r"\b", r"\B")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_RESPELT = {"[^]": r"[\s\S]", r"\Z": "$", r"\0": r"\x00", r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}"}
_RESPELT_IN_CLASS = {
    **{rf"\{letter}-": rf"\{letter}\-" for letter in "dsw"},
    "-": r"\-",
    r"\0": r"\x00",
    r"\b": r"\x08",
    r"\<": "<",
    r"\>": ">",
    "[:alpha:]": "A-Za-z",
    "[:upper:]": "A-Z",
    "[:lower:]": "a-z",
    "[:digit:]": "0-9",
    "[:space:]": r"\s",
    "[:alnum:]": "A-Za-z0-9",
    "[:xdigit:]": "0-9A-Fa-f",
    "[:punct:]": r"!-/:-@\[-`{-~",
}
_IN_CLASS = re.compile(r"\\[dsw]-|-(?=\\[dsw])|\\.|\[:[a-z]++:\]")
_JSON_ESCAPES = {'"': '"', "\\": r"\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def portable(pattern: str) -> str:
    """Respells what only one of JavaScript, Python and Rust takes, since schemas come from all three."""

    def respelt(match: re.Match[str]) -> str:
        token = _RESPELT.get(match[0], match[0])
        if token.startswith("["):
            return _IN_CLASS.sub(lambda member: _RESPELT_IN_CLASS.get(member[0], member[0]), token)
        return "{0" + token[1:] if token.startswith("{,") else token

    return _TOKEN.sub(respelt, pattern)


def whole_text(pattern: str, *, is_search: bool = True) -> str:
    """A regex for the whole of a text in which a search finds `pattern`.

    Look-around, and anchors that are not at an end, are left out, since they can only forbid.
    """
    flags, depth = "", 0
    alternatives: list[list[str]] = [[]]
    hidden_from: int | None = None  # The depth at which the look-around that is being read opened.
    for token in _TOKEN.findall(pattern):
        if _opens_group(token):
            hidden_from = depth if hidden_from is None and token in _LOOK_AROUND else hidden_from
            depth += 1
        depth -= token == ")"
        if hidden_from is not None:
            hidden_from = None if depth == hidden_from else hidden_from
        elif token == "|" and not depth:
            alternatives.append([])
        elif _FLAGS.fullmatch(token) and alternatives == [[]] and not depth:
            flags += token
        else:
            alternatives[-1].append(token)

    def padded(tokens: list[str]) -> str:
        by_line = "m" in flags
        start = ANY_TEXT if is_search and (by_line or not tokens or tokens[0] not in _STARTS) else ""
        end = ANY_TEXT if is_search and (by_line or not tokens or tokens[-1] not in _ENDS) else ""
        return start + "".join("(?:)" if token in _ASSERTIONS else token for token in tokens) + end

    return f"(?:{flags}{'|'.join(map(padded, alternatives))})"


def has_assertions(pattern: str) -> bool:
    """Whether it has look-around, or an anchor that is not at an end."""
    tokens = _TOKEN.findall(pattern)
    inner = tokens[tokens[0] in _STARTS : len(tokens) - (tokens[-1] in _ENDS)] if tokens else []
    return any(token in (*_LOOK_AROUND, *_ASSERTIONS) for token in inner)


def json_escaped(pattern: str) -> str:
    """A regex for the texts of `pattern`, which has no assertions, as they are written inside a JSON string."""
    pieces, dotall = [], [False]  # For each open group, whether a dot matches a newline.
    for token in _TOKEN.findall(pattern):
        if _opens_group(token):
            dotall.append(dotall[-1])
        elif token == ")" and dotall[1:]:
            dotall.pop()
        if flags := _FLAGS.fullmatch(token):
            dotall[-1] = "s" in flags[1] or (dotall[-1] and "s" not in (flags[2] or ""))
        if token == ".":
            token = r"[\s\S]" if dotall[-1] else r"[^\n]"
        pieces.append(token if token[0] in "()|" or _IS_QUANTIFIER(token) else _escaped_atom(token))
    return "".join(pieces)


def may_run_over(pattern: str, character: str) -> bool:
    """Whether some part of `pattern` ends with a run of any length, which `character` would go on."""
    tokens = [*_TOKEN.findall(pattern), ")"]
    return any(
        repeat[0] in "*+" and after in ")|" and (atom == ")" or _may_match(atom, character))
        for atom, repeat, after in zip(tokens, tokens[1:], tokens[2:], strict=False)
    )


def _opens_group(token: str) -> bool:
    return token.startswith("(") and not token.endswith(")")


@lru_cache(4096)
def _escaped_atom(atom: str) -> str:
    """`atom` matches one character. A wide class takes any `\\u` escape but a newline's: they are too many to list."""
    escapes = [letter for character, letter in _JSON_ESCAPES.items() if _may_match(atom, character)]
    if len(atom) == 1 or (len(atom) == 2 and not atom[1].isalnum()):
        if atom[-1].isascii() and atom[-1].isalnum():
            return atom
        digits = atom[-1].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        escapes.append(r"\\".join(f"u(?i:{unit})" for unit in digits))
        atom = re.escape(atom[-1]) if atom[-1] not in "<>" else atom[-1]
    elif _may_match(atom, "é") or not atom.isascii() or r"\u" in atom:
        escapes.append(r"u(?i:[1-9a-f][0-9a-f]{3}|0[1-9a-f][0-9a-f]{2}|00[1-9a-f][0-9a-f]|000[0-9b-f])")
    plain = rf'[{atom}&&[^"\\\x00-\x1f]]'
    return rf"(?:{plain}|\\(?-i:{'|'.join(escapes)}))" if escapes else plain


def _may_match(atom: str, character: str) -> bool:
    """True also for an atom that only Rust can read."""
    with warnings.catch_warnings(action="error"):
        try:
            return re.fullmatch(atom, character) is not None
        except (re.error, FutureWarning):
            return True
