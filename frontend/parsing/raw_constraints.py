"""Constraints on a value that is written with no quoting, for `raw_values` to read. Each covers its closer too."""

from collections.abc import Sequence

from kvrelay.frontend.constraints import Constraint, Series, Unquoted, Until
from kvrelay.frontend.parsing.argument_constraints import ArgumentConstraints, any_of, is_plain_scalar, keywords_of
from kvrelay.frontend.parsing.argument_types import Branch
from kvrelay.frontend.parsing.raw_values import FIRST_CHARACTERS


def raw_string(
    rules: ArgumentConstraints, branches: Sequence[Branch], closer: str, frame: str = ""
) -> Constraint | None:
    """A string that is any of `branches`."""

    def one(branch: Branch) -> Constraint | None:
        if rules.tool.grammar:
            return Unquoted(rules.tool.grammar, closer, frame)
        if "const" in branch:
            # Split as a literal is: llguidance fails on alternatives that spell one text in two ways, such as `null`.
            return None if closer in branch["const"] else Series(branch["const"], frame + closer)
        least, most = rules.bounds(branch, "minLength", "maxLength")
        if most is not None and most < least:
            return None
        keywords = {keyword: branch[keyword] for keyword in keywords_of(branch)}
        return Unquoted(keywords, closer, frame) if keywords else Until(closer)

    parts = [one(branch) for branch in branches if branch["type"] == "string"]
    return Until(closer) if Until(closer) in parts else any_of(parts)


def raw_json(rules: ArgumentConstraints, branches: Sequence[Branch], end: str) -> Constraint | None:
    """A value that is any of `branches`, and no string."""
    value = rules.json([branch for branch in branches if branch["type"] != "string"])
    return None if value is None else Series(value, end)


def raw_value(
    rules: ArgumentConstraints, branches: Sequence[Branch], closer: str, frame: str = ""
) -> Constraint | None:
    """A string as it is, or JSON for any other type."""
    text = raw_string(rules, branches, closer, frame)
    others = [branch for branch in branches if branch["type"] != "string"]
    if text == Until(closer):
        return text
    if not all(map(is_plain_scalar, others)):
        # Once the lexer has begun a string, it would not go back to read the same text as JSON.
        firsts = tuple(first for branch in others for first in FIRST_CHARACTERS[branch["type"]])
        strings = (branch.get("const") for branch in branches if branch["type"] == "string")
        if any(string is None or (string + frame + closer).startswith(firsts) for string in strings):
            return Until(closer)
    return any_of([text, raw_json(rules, others, frame + closer)])
