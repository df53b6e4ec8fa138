"""Validates a finished reply. It holds the GIL and can run for hours, so only helper processes run it."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache, lru_cache, partial
from typing import Any

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError, Validator
from llguidance import LLMatcher, LLTokenizer

from kvrelay.core.grammars import GrammarError, cause_of, start_grammar, text_tokenizer
from kvrelay.frontend.constraints import Expectation, Grammar, Json, Regex
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.frontend.grammar.flattening import flattened
from kvrelay.frontend.schemas.normal_form import normalized
from kvrelay.frontend.schemas.strings import WIDER_FORMATS

# From a text to what is wrong with it, as the rest of a sentence. Empty if nothing is.
_Judge = Callable[[str], str]

_PATTERNS = FancyRegexOptions(size_limit=2**26)  # A counted class of Unicode letters is large.
_CACHED = 16
_MAX_QUOTED_CHARS = 200


def judge(expectation: Expectation) -> _Judge:
    """Raises `GrammarError` if no text can be judged by it."""
    if isinstance(expectation, Json):
        return _schema_judge(json.dumps(normalized(expectation.schema)))
    return _grammar_judge(expectation)


@lru_cache(_CACHED)
def _schema_judge(schema: str) -> _Judge:
    try:
        validator = Draft202012Validator(
            json.loads(schema),
            validate_formats=True,
            formats={name: _wider_format(name) for name in WIDER_FORMATS},
            offline=True,
            mask="the value",
            pattern_options=_PATTERNS,
        )
    except ValidationError as error:
        place = _pointer(error.instance_path)
        raise GrammarError(f"the schema is not valid at {place}: {_cut(error.message)}") from None
    except ValueError as error:
        raise GrammarError(f"the schema is not valid: {_cut(str(error))}") from None
    return partial(_against_schema, validator)


@cache
def _wider_format(name: str) -> Callable[[str], bool]:
    standard = Draft202012Validator({"format": name}, validate_formats=True)
    return lambda text: bool(re.fullmatch(WIDER_FORMATS[name], text)) or standard.is_valid(text)


def _against_schema(validator: Validator, text: str) -> str:
    try:
        validator.validate(json.loads(text, parse_float=Decimal))
    except ValidationError as violation:
        error = _most_telling(violation)
        keyword = next((step for step in reversed(error.evaluation_path) if isinstance(step, str)), "")
        if error.kind.name == "falseSchema" and error.evaluation_path[-2:-1] == ["properties"]:
            keyword = "properties"
        return (
            f"violates {keyword!r} at {_pointer(error.instance_path)} "
            f"(in the schema, {_pointer(error.evaluation_path)}): {_cut(error.message)}"
        )
    except (ValueError, ArithmeticError, RecursionError):
        return "is not JSON that can be checked"
    return ""


def _most_telling(error: ValidationError) -> ValidationError:
    """Of a union, the fault in the only alternative that has the value's type, if there is one."""
    while alternatives := getattr(error.kind, "context", None):
        if not all(alternatives):  # It meets several alternatives of a `oneOf`.
            break
        fitting = [faults[0] for faults in alternatives if not any(_is_mismatch(it, error) for it in faults)]
        if len(fitting) != 1:
            break
        error = fitting[0]
    return error


def _is_mismatch(fault: ValidationError, union: ValidationError) -> bool:
    """Whether it shows that another alternative was meant: the type is wrong, or a member's tag."""
    depth = len(fault.instance_path) - len(union.instance_path)
    return (fault.kind.name == "type" and not depth) or (fault.kind.name == "const" and depth <= 1)


@lru_cache(_CACHED)
def _grammar_judge(grammar: Regex | Grammar) -> _Judge:
    # llguidance's greedy lexer refuses some texts of a grammar, and none of the same grammar as a regex.
    if isinstance(grammar, Grammar) and (flat := flattened(grammar)).is_exact:
        grammar = Regex(flat.pattern, is_unicode=True)
    return partial(_against_grammar, start_grammar(_bytes_tokenizer(), to_grammar(grammar)).matcher)


def _against_grammar(start: LLMatcher, text: str) -> str:
    matcher, data = start.deep_copy(), text.encode(errors="replace")
    taken = matcher.try_consume_tokens(list(data))
    if matcher.is_error():
        return f"could not be checked against its 'grammar': {cause_of(matcher)}"
    if taken < len(data):
        line = data.count(b"\n", 0, taken) + 1
        return f"violates its 'grammar' in line {line}"
    return "" if matcher.is_accepting() else "ends before its 'grammar' does"


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return text_tokenizer([bytes([byte]) for byte in range(256)])


def _pointer(path: list[Any]) -> str:
    return _cut("".join(f"/{step}" for step in path)) or "the top"


def _cut(text: str) -> str:
    return text[:_MAX_QUOTED_CHARS].rstrip(".")
