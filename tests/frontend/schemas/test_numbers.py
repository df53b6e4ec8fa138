"""The grammar of a number's keywords, against plain arithmetic."""

import operator
import random
from decimal import ROUND_DOWN, Decimal

import pytest

from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.constraints import Json
from kvrelay.frontend.schemas.relaxation import is_held_exactly
from tests.support.grammars import accepts, admitted

RULES = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.5 0.10 0.000000000001", "0 0.0 -0 0.51"),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, "1.01 1.40", "1 1.0 1.5"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0.5 -0.10", "-0 -0.0 0"),
        ({"exclusiveMinimum": 0}, f"0.50 10.00 0.{'0' * 40}1", "0 0.00"),
        ({"maximum": 99.99}, "99.9 99.99 99.0 -0.50", "99.991 100"),
        ({"maximum": 0.99}, "0.9", "1"),
        ({"minimum": 0, "maximum": 0.05}, "0 0.0 0.05", "0.1"),
        ({"maximum": 0}, "0 0.0 -1", "0.1"),
        ({"minimum": 1.5, "maximum": 2.25}, "1.5 2.0 2.2", "2.3"),
        ({"minimum": -273.15}, "-273.1 -273.15", "-273.2"),
        ({"multipleOf": 0.25}, "1.5 1.50 1.0 -0.75", "1.2"),
        ({"exclusiveMinimum": 0, "maximum": 1e-25}, f"0.{'0' * 25}1", "0.1"),
        ({"allOf": [{"minimum": 0.2}, {"maximum": 0.25}]}, "0.2 0.25", "0.1 0.3"),
        ({"type": ["number", "string"], "maximum": 0.25}, '0.2 "a"', "0.3 null"),
        ({"enum": [0.2, 0.3], "maximum": 0.25}, "0.2", "0.3 0.1"),
        ({"enum": [1234567890123456789, 5]}, "1234567890123456789 5", "1234567890123450000 6"),
        ({"const": 10**18}, f"{10**18}", f"{10**18 + 1}"),
        ({"const": 1000000000000000.5}, "1000000000000000.5", "1"),
    ],
)
def test_a_number_is_held_to_its_keywords(keywords, valid, invalid):
    assert admitted(Json({"type": "number"} | keywords), f"{valid} {invalid}".split()) == valid.split()


def draw(rng):
    """A schema, and the texts of numbers at and near its bounds."""

    def number():
        whole = rng.choice([0, 0, 0, 1, 1, 9, 10, 99, 273, rng.randrange(10**6)])
        return rng.choice([1, 1, -1]) * Decimal(f"{whole}.{''.join(rng.choices('0012599', k=rng.randrange(5)))}")

    ends = sorted([first := number(), rng.choice([number(), first + number() % 1])])
    names = rng.choice(["minimum", "exclusiveMinimum", None]), rng.choice(["maximum", "exclusiveMaximum", None])
    keywords = {name: end for name, end in zip(names, ends, strict=True) if name}
    if rng.random() < 0.25:
        keywords["multipleOf"] = Decimal(rng.choice(["0.01", "0.05", "0.1", "0.125", "0.25", "0.5", "2"]))
    places = [Decimal(1).scaleb(-n) for n in range(7)]
    near = {end.quantize(p, ROUND_DOWN) + n * p for end in (*ends, Decimal(0)) for p in places for n in (-1, 0, 1)}
    texts = [f"{value.normalize() + 0:f}" for value in near | {number() for _ in range(20)}]
    kind = rng.choice(["number", "number", "number", "integer"])
    if kind == "number" and "multipleOf" not in keywords:
        texts += [f"{text}.0" for text in texts if "." not in text]
    return kind, keywords, texts


def test_the_grammar_of_a_range_agrees_with_arithmetic(count=400):
    rng = random.Random(0)
    for _ in range(count):
        kind, keywords, texts = draw(rng)
        schema = {"type": kind} | {name: float(value) for name, value in keywords.items()}
        valid = [
            text
            for text in texts
            if all(RULES[name](Decimal(text), value) for name, value in keywords.items())
            and (kind == "number" or "." not in text)
        ]
        try:
            found = admitted(Json(schema), texts)
        except GrammarError:  # No number meets it.
            found = []
        assert found == valid, schema


def test_only_bounds_that_llguidance_holds_as_they_are_go_unchecked():
    assert is_held_exactly({"type": "number", "minimum": 0, "maximum": 1})
    assert is_held_exactly({"type": "integer", "exclusiveMinimum": -5, "maximum": 0.5})
    assert not is_held_exactly({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5})
    assert not is_held_exactly({"const": [1234567890123456789]})


def test_a_range_with_no_number_in_it_is_refused():
    with pytest.raises(GrammarError, match="minimum"):
        accepts(Json({"type": "number", "minimum": 0.5, "maximum": 0.25}), "0")
