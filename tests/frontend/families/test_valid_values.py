"""A grammar forbids no valid value: each is admitted as its family writes it, and is read back as it was."""

import random

import jsonschema
import pytest

from kvrelay.frontend.constraints import Grammar, Regex
from kvrelay.frontend.parsing.tools import Tool
from tests.frontend.families.tool_examples import FORMATS, INTEGER, STRING, object_of, parse
from tests.frontend.families.written_calls import written
from tests.support.grammars import accepts, refusals
from tests.support.tool_grammars import APPLY_PATCH, PATCH, SCRIPT, SUMS

RAW = ["qwen3_coder", "glm45", "glm47", "minimax-m2", "minimax-m3", "gemma4", "deepseekv4", "kimi_k3"]
ANY_ORDER = [*RAW, "pythonic"]
NULL = {"type": "null"}
TEXTS = ["print(1 < 2)", "<b>Hi</b>", "a]<]b", " x\n", "\n\n</", '"é" \\ 😀', "</parameter", "<|", "7 up", "[x]"]
TREE = {"type": "object", "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


def string(**keywords):
    return STRING | keywords


def array(items, **keywords):
    return {"type": "array", "items": items} | keywords


def tagged(kind, **properties):
    return object_of(kind={"const": kind}, **properties)


def tree(depth):
    return {"n": depth, "kids": [tree(depth - 1)]} if depth else {"n": 0}


# A schema, and valid values of it.
LEAVES = [
    (STRING, ["", "null", "12", *TEXTS]),
    (string(minLength=1), TEXTS),
    (string(maxLength=200), ["", *TEXTS]),
    (string(pattern="<"), ["<", "a\n<b>"]),
    (string(pattern=r"^<\w+>$|^x", maxLength=5), ["<ab>", "x<\n"]),
    (string(pattern=r"^(?!\.)(?=.*\d)[\w.<-]+$"), ["a-1", "<2."]),
    (string(pattern=r"^(a|<)\1\b"), ["aa"]),
    (string(format="duration"), ["-P1Y35DT1H1.5S"]),
    (string(format="uuid"), ["123E4567-e89b-12d3-a456-426655440000"]),
    (string(format="date-time"), ["0400-02-29t23:59:60.0123456789z", "2024-01-31T08:00:00+01:00"]),
    (string(format="email"), ["o'hara+x@a--b.example", '"a <b>"@example.org']),
    (string(format="ipv6"), ["::ffff:10.0.0.1", "::"]),
    (string(format="uri"), ["https://example.org/a?b=c#d"]),
    (string(format="path"), ["<dir>/a b"]),
    ({"enum": ["<", "a", "ab", 3, None]}, ["<", "a", "ab", 3, None]),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 0, 2**63 - 1]),
    ({"type": "number"}, [1e100, -0.5, 3]),
    ({"type": "number", "exclusiveMinimum": 0, "multipleOf": 0.25}, [0.25, 1.5, 7]),
    ({"type": "number", "minimum": -273.15, "maximum": 2.25}, [-273.1, 0.0, 2.2]),
    ({"enum": [1234567890123456789, [2**60 + 1]]}, [1234567890123456789, [2**60 + 1]]),
    ({"type": ["boolean", "null"]}, [True, False, None]),
    ({"anyOf": [STRING, {"type": "integer", "minimum": 50}]}, ["5 km", "-", " ", 50]),
    ({"anyOf": [string(pattern=r"^\d{5}$"), {"type": "integer", "maximum": 10}]}, ["12345", 10]),
    ({"anyOf": [{"type": "number", "maximum": 10, "multipleOf": 0.5}, STRING]}, ["12.50", "0.25", 1.5]),
    ({"anyOf": [{"enum": [1, True]}, STRING]}, ["2", "false", 1, True]),
    ({"anyOf": [array(INTEGER, minItems=1), object_of(a=INTEGER), STRING]}, ["[]", "{}", [1], {"a": 1}]),
    ({"anyOf": [string(maxLength=3), array(INTEGER, minItems=1)]}, ["[a", [1, 2, 3, 4]]),
    ({"anyOf": [{"const": "auto"}, {"const": 5}, {"type": "integer", "minimum": 50}]}, ["auto", 5, 55]),
    ({"anyOf": [{"type": "number"}, string(pattern=r"^(?![.]*$)[0-9]*[.]?[0-9]*x$")]}, [1.5, "1.5x"]),
    ({"anyOf": [array(string(minLength=2), minItems=1), array({"type": "integer", "minimum": 1})]}, [["ab"], [3]]),
    ({"anyOf": [array(STRING, uniqueItems=True), NULL]}, [["a", "<"], None]),
    (array(False, prefixItems=[INTEGER, STRING], minItems=1), [[1], [1, "2"]]),
    (array(STRING, prefixItems=[INTEGER]), [[], [1, "2", "3"]]),
    (array(object_of(a=INTEGER), minItems=1, maxItems=5000), [[{"a": 1}] * 3]),
    ({"const": {"a": ["x"]}}, [{"a": ["x"]}]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"-A": 1, "é b": 2}]),
    ({"type": "object", "patternProperties": {"^a": INTEGER, "(?!a)b": INTEGER}}, [{"ab": 1}]),
    (object_of(a=INTEGER), [{"a": 1, "more": "x"}]),
    ({}, ["x", 1, ["x", {"a": ["y"]}], {"item-2": {"b c": "<"}}]),
    ({"$ref": "#/$defs/tree"}, [tree(0), tree(6)]),
    (
        {"oneOf": [tagged("a", n=INTEGER, s=string(maxLength=1)), tagged("b", n={"type": "integer", "minimum": 2})]},
        [{"kind": "a", "n": 1, "s": "x"}, {"kind": "b", "n": 2}],
    ),
]


def draw(rng, depth, shuffles, shuffles_inside):
    """An object's schema, and a function that gives a valid value."""

    def part():
        if depth and rng.random() < 0.3:
            schema, value = draw(rng, depth - 1, shuffles_inside, shuffles_inside)
            return (array(schema), lambda: [value(), value()]) if rng.random() < 0.5 else (schema, value)
        schema, values = rng.choice(LEAVES)
        return schema, lambda: rng.choice(values)

    parts = {key: part() for key in rng.sample(["a", "ab", "A", "file-path", "é", "kind", "-i"], 4)}
    required = [key for key in parts if rng.random() < 0.5]

    def value():
        keys = [key for key in parts if key in required or rng.random() < 0.7]
        return {key: parts[key][1]() for key in (rng.sample(keys, len(keys)) if shuffles else keys)}

    return object_of(required, **{key: schema for key, (schema, _) in parts.items()}), value


def assert_round_trip(name, tool, values, *, forced=True):
    syntax = FORMATS[name]
    constraint = (syntax.calls if forced else syntax.text_or_calls)([tool], parallel=True)
    outputs = [written(name, value) for value in values]
    assert refusals(constraint, outputs) == []
    assert [parse(name, output, [tool]).calls for output in outputs] == [[("f", value)] for value in values]


@pytest.mark.parametrize("name", [*ANY_ORDER, "hermes"])
def test_every_kind_of_value_is_admitted(name):
    schema = object_of([], **{f"p{n}": leaf for n, (leaf, _) in enumerate(LEAVES)}) | {"$defs": {"tree": TREE}}
    values = [{f"p{n}": value} for n, (_, values) in enumerate(LEAVES) for value in values]
    assert_round_trip(name, Tool("f", schema, strict=True), values)


@pytest.mark.parametrize("name", FORMATS)
def test_values_drawn_from_a_schema_are_admitted_in_any_order_that_the_format_allows(name):
    rng = random.Random(name)
    for number in range(2):
        schema, value = draw(rng, 2, name in ANY_ORDER, name in ("gemma4", "minimax-m3"))
        schema["$defs"], values = {"tree": TREE}, [value() for _ in range(5)]
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        assert_round_trip(name, Tool("f", schema, strict=True), values, forced=number % 2 == 0)


def test_a_raw_value_that_is_not_valid_as_text_either_keeps_its_type():
    tool = Tool("f", object_of(a={"anyOf": [{"const": "auto"}, {"type": "integer", "maximum": 10}]}))
    assert parse("qwen3_coder", written("qwen3_coder", {"a": 12}), [tool]).calls == [("f", {"a": 12})]


@pytest.mark.parametrize("name", ANY_ORDER)
def test_an_argument_comes_once_and_a_required_one_does_come(name):
    tool = Tool("f", object_of(["b"], a=string(maxLength=2), b=INTEGER, c=INTEGER) | {"additionalProperties": False})
    constraint = FORMATS[name].calls([tool], parallel=False)
    assert accepts(constraint, written(name, {"c": 1, "b": 2, "a": "<>"}))
    for wrong in ({"a": "x"}, {"b": 1, "a": "<<<"}, {"b": 1, "z": 1}, {"b": "x"}):
        assert not accepts(constraint, written(name, wrong))
    assert not accepts(constraint, written(name, {"c": 1, "b": 2, "TWICE": 3}).replace("TWICE", "c"))


@pytest.mark.parametrize("name", ANY_ORDER)
def test_a_tool_with_very_many_parameters_takes_them_in_any_order(name):
    keys = [f"p{n}" for n in range(200)]
    tool = Tool("f", object_of(keys[100:170], **dict.fromkeys(keys, INTEGER)), strict=True)
    assert_round_trip(name, tool, [dict.fromkeys(reversed(keys), 1)])


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_that_is_not_strict_takes_any_arguments_in_free_text(name):
    tool = Tool("f", object_of(a=INTEGER, **{"-A": array(STRING)}))
    assert_round_trip(name, tool, [{}, {"-A": ["<", "b"], "a": 1}], forced=False)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (Grammar(APPLY_PATCH), [PATCH, PATCH.rstrip()], ["diff", PATCH.replace("\n+", "\n", 1), PATCH + "x"]),
        (Grammar(SCRIPT), ["// @exec: {}\nif (a < b) {}", '"\\\n'], [""]),
        (Regex(r'^\d+ ["<].*$'), ['12 "a\\', "3 <é"], ["a <", "1 <\nb"]),
    ],
    ids=["patch", "script", "regex"],
)
def test_a_custom_tools_input_is_held_to_its_grammar(name, grammar, good, bad):
    tool = Tool("f", object_of(input=STRING), grammar=grammar)
    assert_round_trip(name, tool, [{"input": text} for text in good], forced=False)
    constraint = FORMATS[name].calls([tool], parallel=False)
    assert len(refusals(constraint, [written(name, {"input": text}) for text in bad])) == len(bad)


@pytest.mark.parametrize("name", [*RAW, "hermes"])
def test_a_recursive_grammar_holds_a_raw_value_and_forbids_nothing_in_json(name):
    tool = Tool("f", object_of(input=STRING), grammar=Grammar(SUMS))
    assert_round_trip(name, tool, [{"input": "1"}, {"input": "((1 + 23)) + (4)"}])
    if name in RAW:
        assert refusals(FORMATS[name].calls([tool], parallel=False), [written(name, {"input": "((1 + 2)"})])


def test_json_may_escape_any_character_of_a_patch():
    constraint = FORMATS["hermes"].calls([Tool("f", grammar=Grammar(APPLY_PATCH))], parallel=False)
    output = (
        written("hermes", {"input": PATCH}).replace("é", r"\u00e9").replace(" < ", r" \u003C ").replace("/a", r"\/a")
    )
    assert accepts(constraint, output)
