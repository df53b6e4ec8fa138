"""Constraints on a value that is written with no quoting, such that `raw_values` reads back a valid one.

Each covers the value and its closer.
"""

import re

from kvrelay.frontend.constraints import Constraint, OneOf, Regex, Series, Until
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints, any_of, keywords_of
from kvrelay.frontend.parsing.raw_values import FIRST_CHARACTERS
from kvrelay.frontend.parsing.schemas import Branch

_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_YEAR = r"(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)"
_DATE = rf"(?:[1-9][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = r"[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_LABEL}(?:\.{_LABEL})+",
}

# Anchored patterns made only of parts that cannot match `<` or `]`, with which every closer begins.
_PLAIN = r"\\[dw.+*?/()$-]|[A-Za-z0-9 _:;@,/#=%!]"
_CLASS = rf"\[-?(?:[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]|{_PLAIN}|[.+*?()$])++-?\]"
_SAFE_PATTERN = re.compile(rf"\^((?:{_PLAIN}|{_CLASS}|\(\?:|\((?!\?)|[-)|*+?{{}}])*+)\$")
_ASCII_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_"}  # As JSON Schema means them.


def _string_pattern(rules: ArgumentConstraints, branch: Branch, closer: str) -> tuple[str | None, tuple[str, ...]]:
    """A regex for a string that cannot hold `closer`, if its schema needs one, and the keywords that this enforces."""
    if isinstance(name := branch.get("format"), str) and name in _FORMATS:
        return _FORMATS[name], ("format",)
    if isinstance(pattern := branch.get("pattern"), str) and (safe := _SAFE_PATTERN.fullmatch(pattern)):
        return re.sub(r"\[[^\]]*\]|\\[dw]", _in_ascii, safe[1]), ("pattern",)
    least, most = rules.bounds(branch, "minLength", "maxLength")
    if most is not None and most < least:
        raise rules.error("has a 'maxLength' below its 'minLength'")
    if least or most is not None:
        return f"[^{re.escape(closer[0])}]{{{least},{'' if most is None else most}}}", ("minLength", "maxLength")
    return None, ("minLength",)


def _in_ascii(match: re.Match[str]) -> str:
    members = re.sub(r"\\[dw]", lambda shorthand: _ASCII_CLASSES[shorthand[0]], match[0])
    return members if members.startswith("[") else f"[{members}]"


def raw_string(rules: ArgumentConstraints, branch: Branch, closer: str, frame: str = "") -> Constraint | None:
    if "const" in branch:
        rules.enforces(branch, "const")
        if closer not in branch["const"]:
            # Split as a literal is: llguidance fails on alternatives that spell one text in two ways, such as `null`.
            return Series(branch["const"], frame + closer)
        rules.cannot_enforce("enum")
        return None
    pattern, keywords = _string_pattern(rules, branch, closer)
    rules.enforces(branch, *keywords)
    return Until(closer) if pattern is None else Series(Regex(pattern), frame + closer)


def raw_value(rules: ArgumentConstraints, node: object, closer: str, frame: str = "") -> Constraint | None:
    """A string as it is, or JSON for any other type."""
    if node is True:
        return Until(closer)
    branches = rules.schema.branches(node)
    if branches and all(branch["type"] != "string" for branch in branches):
        return Series(rules.json(node), frame + closer)
    return raw_choice(rules, branches, closer, frame)


def raw_choice(rules: ArgumentConstraints, branches: list[Branch], closer: str, frame: str = "") -> Constraint | None:
    strings = [branch for branch in branches if branch["type"] == "string"]
    others = [branch for branch in branches if branch["type"] != "string"]
    parts = [raw_string(rules, branch, closer, frame) for branch in strings]
    # Text that looks like one of these would be read as one, without having been held to its schema.
    guarded = [branch for branch in others if keywords_of(branch)]
    if Until(closer) in parts:
        if not guarded:
            return Until(closer)
        firsts = "".join(sorted({first for branch in guarded for first in FIRST_CHARACTERS[branch["type"]]}))
        text = Series(Regex(rf"[^\s{re.escape(firsts + closer[0])}]"), Until(closer))
        parts, others = [OneOf(text, frame + closer)], guarded
    elif guarded and any("const" not in branch for branch in strings):
        rules.cannot_enforce("anyOf")
    return any_of([*parts, *(Series(rules.json(branch), frame + closer) for branch in others)])
