"""Writes single parts of a constraint in llguidance's Lark. What comes from a client stays in its place."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.constraints import JSON_SPACE, AnyOrder
from kvrelay.frontend.schemas.normal_form import normalized
from kvrelay.frontend.schemas.relaxation import relaxed

MAX_GRAMMAR_BYTES = 512 * 1024
MAX_CLIENT_GRAMMAR_BYTES = 64 * 1024  # Of Lark or GBNF.

_COUNTED_PARTS = 64  # The bits of a rule's parameter.
_JSON_OPTIONS = {"whitespace_pattern": JSON_SPACE, "json_allow_general_unicode_escapes": True}


def lark_string(text: str) -> str:
    return json.dumps(_unicode(text), ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_regex(pattern: str, is_unicode: bool) -> str:
    if len(pattern) > MAX_GRAMMAR_BYTES:
        raise too_large(MAX_GRAMMAR_BYTES)
    escaped = regex_to_lark(_unicode(pattern), "" if is_unicode else "dw")
    dangling = (len(pattern) - len(pattern.rstrip("\\"))) % 2
    if dangling or not re.fullmatch(r"(?:\\.|[^/\\\n])++", escaped):  # It must end at our closing slash.
        raise GrammarError("the regex has a backslash that escapes nothing")
    return f"/{escaped}/"


def lark_json(schema: dict[str, Any]) -> str:
    held = relaxed(normalized(schema))
    try:
        text = json.dumps(held | {"x-guidance": _JSON_OPTIONS}, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise GrammarError("the schema holds a number that is not finite") from None
    return f"%json {text}"


def lark_source(source: str) -> str:
    if len(_unicode(source).encode()) > MAX_CLIENT_GRAMMAR_BYTES:
        raise too_large(MAX_CLIENT_GRAMMAR_BYTES)
    try:
        return source if re.search(r"(?m)^[ \t]*[?!]start\s*:", source) else any_to_lark(source)
    except RecursionError:
        raise
    except Exception as error:  # The converter raises bare exceptions.
        cause = " ".join(str(error).split())[:200]
        raise GrammarError(f"it is neither Lark with a `start` rule nor valid GBNF: {cause}") from None


def lark_any_order(name: str, order: AnyOrder, parts: list[str], others: list[str]) -> list[str]:
    """The rule `name`, given a rule for each part. A parameter has a bit for each, so the size is linear in them."""
    part, rest = f"{name}_part", f"{name}_rest"
    required = min(len(order.required), _COUNTED_PARTS)
    if_complete = f" %if is_ones([0:{required}])" if required else ""
    options = [
        f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})" if bit < _COUNTED_PARTS else f"{rule} {rest}::_"
        for bit, rule in enumerate(parts)
    ]
    options += [f"{rule} {rest}::_{if_complete if order.others_wait else ''}" for rule in others]
    if_any_left = "" if others or len(parts) > _COUNTED_PARTS else f" %if not(is_ones([0:{len(parts)}]))"
    separator = lark_string(order.separator) if order.separator else ""
    return [
        f"{name}: {part}::0x0" + ("" if required else ' | ""'),
        f"{part}::_: {' | '.join(options)}",
        f'{rest}::_: ""{if_complete} | {separator} {part}::_{if_any_left}',
    ]


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GrammarError("it holds a lone surrogate") from None
    return text


def too_large(limit: int) -> GrammarError:
    return GrammarError(f"it is larger than {limit // 1024} KiB")
