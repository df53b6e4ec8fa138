import random
from dataclasses import replace

import jsonschema
import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.constraints import AnyOrder, Grammar, OneOf, Repeat, Series, Triggered, Until
from kvrelay.frontend.families.gemma import ANY_VALUE
from kvrelay.frontend.parsing.tools import Tool
from tests.frontend.families.tool_examples import (
    FORMATS,
    HARMONY,
    INTEGER,
    STRING,
    TOOLS,
    USUAL,
    first_example,
    object_of,
    parse,
)
from tests.support import grammars
from tests.support.grammars import accepts

STRICT = [Tool(tool.name, tool.parameters, strict=True) for tool in TOOLS]
NODE = object_of(["n"], n=INTEGER, children={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2})
SCHEMAS = {
    "none": None,
    "scalars": object_of(
        ["b", "d"],
        a={"type": "string", "minLength": 2, "maxLength": 5},
        b={"type": "integer", "minimum": 3, "maximum": 9},
        c={"type": "boolean"},
        d={"anyOf": [{"type": "null"}, {"enum": ["1", "null", 2, None, True, ""]}]},
        e={"type": ["string", "null"]},
    ),
    "strings": object_of(
        [],
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d+$"},
        either={"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 50, "maximum": 60}]},
        anything={"description": "Any value."},
    ),
    "nested": object_of(
        tags={"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 1, "maxItems": 3},
        tree={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
    )
    | {"$defs": {"node": NODE}, "additionalProperties": False},
}
VARIED = [Tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
TAGGED = ["qwen3_coder", "glm45", "glm47", "minimax-m2", "minimax-m3", "gemma4"]


def sample(constraint, rng):
    def walkable(part):
        """A random walk never finds the end of a Gemma string or an M3 element, so it is given values to pick from."""
        match part:
            case Series() | OneOf():
                return type(part)(*map(walkable, part.parts))
            case AnyOrder(required, optional):
                return replace(part, required=tuple(map(walkable, required)), optional=tuple(map(walkable, optional)))
            case Repeat(Series(parts=(Until(), *_, Grammar()))):
                return ""
            case Repeat():
                return replace(part, part=walkable(part.part))
            case Triggered():
                return replace(part, then=walkable(part.then))
        return OneOf("1.5", "null", '[{a:[[{b:<|"|>x,}<|"|>}]],c:true}]') if part == ANY_VALUE else part

    text = grammars.sample(walkable(constraint), rng)
    assert accepts(constraint, text)
    return text


@pytest.mark.parametrize("example", USUAL, ids=lambda example: example.format)
def test_the_constraint_admits_the_familys_own_calls_and_no_wrong_ones(example):
    one, several = (FORMATS[example.format].calls(TOOLS, parallel=parallel) for parallel in (False, True))
    assert accepts(one, example.one) and accepts(several, example.one) and accepts(several, example.two)
    assert not accepts(one, example.two)
    for wrong in ("", "Hello.", example.one.replace("get_tide", "get_time"), example.one.replace("days", "nights")):
        assert not accepts(several, wrong)


def test_a_harmony_constraint_is_one_call_without_its_stop_token():
    constraint = FORMATS["gpt-oss"].calls(TOOLS, parallel=True)
    assert accepts(constraint, HARMONY.tide.removesuffix("<|call|>"))
    assert not accepts(constraint, HARMONY.one)


@pytest.mark.parametrize("name", FORMATS)
def test_with_auto_only_calls_to_strict_tools_are_held_to_a_schema(name):
    call = first_example(name).one.removesuffix("<|call|>")
    wrong = call.replace("days", "nights")
    strict = FORMATS[name].text_or_calls(STRICT, parallel=True)
    assert accepts(strict, "See [1], [get_moon] or {x}: a < b.") and accepts(strict, call)
    assert not accepts(strict, wrong)
    assert accepts(FORMATS[name].text_or_calls([TOOLS[0], STRICT[1]], parallel=True), wrong)


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_constraint_admits_parses_back_to_valid_arguments(name):
    rng = random.Random(name)
    required = [(FORMATS[name].calls([tool], parallel=True), True) for tool in VARIED]
    for constraint, must_call in [*required, (FORMATS[name].text_or_calls(VARIED, parallel=False), False)]:
        for _ in range(5):
            output = sample(constraint, rng)
            reply = parse(name, output, VARIED)
            assert not must_call or (reply.calls and not reply.content), output
            for tool, arguments in reply.calls:
                schema = SCHEMAS[tool] or {"maxProperties": 0}
                validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
                assert validator.is_valid(arguments), output


@pytest.mark.parametrize("name", TAGGED)
def test_a_key_that_tags_cannot_spell_is_refused_only_if_a_strict_tool_requires_it(name):
    schema = object_of(**{"a<b": STRING})
    with pytest.raises(InvalidRequestError, match="admits no arguments"):
        FORMATS[name].calls([Tool("f", schema, strict=True)], parallel=False)
    for tool in (Tool("f", schema), Tool("f", schema | {"required": []}, strict=True)):
        output = sample(FORMATS[name].calls([tool], parallel=False), random.Random(0))
        assert parse(name, output, [tool]).calls == [("f", {})]


@pytest.mark.parametrize("name", ["deepseekv4", "kimi_k3"])
def test_a_format_that_has_a_json_body_falls_back_to_it_for_such_a_key(name):
    tool = Tool("f", object_of(**{"a<b": STRING}), strict=True)
    output = sample(FORMATS[name].calls([tool], parallel=False), random.Random(0))
    jsonschema.validate(parse(name, output, [tool]).calls[0][1], tool.parameters)


def test_kimi_k3_escapes_a_name_in_its_constraint():
    tool = Tool('we"ird&name')
    output = sample(FORMATS["kimi_k3"].calls([tool], parallel=False), random.Random(0))
    assert parse("kimi_k3", output, [tool]).calls == [(tool.name, {})]


@pytest.mark.parametrize("name", ["gemma4", "minimax-m3"])
def test_a_schema_that_expands_without_bound_makes_a_grammar_of_bounded_size(name):
    def link(n):
        return {"$ref": f"#/$defs/{n}"}

    levels = {str(n): object_of(a=link(n + 1), b=link(n + 1)) for n in range(20)} | {"20": INTEGER}
    tool = Tool("f", object_of(a=link(0)) | {"$defs": levels}, strict=True)
    assert not accepts(FORMATS[name].calls([tool], parallel=False), "")


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "pythonic", "gemma4"])
def test_a_tool_that_is_not_strict_is_not_refused_for_what_no_grammar_enforces(name):
    item = {"oneOf": [{"type": "string", "format": "binary"}, {"type": "string", "pattern": "^(?!x)"}]}
    tags = {"type": "array", "items": item, "uniqueItems": True}
    tool = Tool("f", object_of(**{"not": tags, "format": {"type": "object", "propertyNames": STRING}}))
    output = sample(FORMATS[name].calls([tool], parallel=False), random.Random(0))
    assert set(parse(name, output, [tool]).calls[0][1]) == {"not", "format"}


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseekv4", "minimax-m3", "gemma4", "pythonic"])
def test_many_tools_with_many_optional_parameters_compile(name):
    kinds = [STRING, {"type": "integer", "minimum": 0}, {"type": "array", "items": STRING}, {}]
    tools = [Tool(f"f{n}", object_of([], **{f"p{n}_{k}": kinds[k % 4] for k in range(12)})) for n in range(8)]
    output = sample(FORMATS[name].calls(tools[-1:], parallel=False), random.Random(0))
    assert accepts(FORMATS[name].calls(tools, parallel=True), output)
