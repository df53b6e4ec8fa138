"""Rewrites a number's bounds as a union of ranges that llguidance compiles correctly.

Its regex for a range lacks the numbers whose digits begin a bound's (99.9 under 99.99), and 0.50 above an exclusive 0.
It admits an exclusive bound that is whole, if the other is near. It reads every number as a float, and a long one
inexactly.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from fractions import Fraction
from typing import Any

from kvrelay.frontend.schemas.normal_form import BOUNDS, JsonSchema

MAX_EXACT = 2**53
_MAX_INTEGER = 9 * 10**18  # Its ranges of integers have 64 bits.
_DIGITS, _PLACES = 15, 22  # It reads a number exactly that has no more of either.
_HALF, _INFINITY = Decimal("0.5"), Decimal("Infinity")

_RULES: dict[str, Callable[[Fraction, Fraction], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or value % step == 0,
}


@dataclass(frozen=True, slots=True)
class _Bound:
    value: Decimal
    is_exclusive: bool = False

    def __neg__(self) -> "_Bound":
        return _Bound(-self.value, self.is_exclusive)


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_within(value: float, node: JsonSchema) -> bool:
    """Whether it meets those keywords of `node` that hold a number."""
    given = (keyword for keyword in _RULES if is_number(node.get(keyword)))
    return all(_RULES[keyword](Fraction(repr(value)), Fraction(repr(node[keyword]))) for keyword in given)


def is_read_exactly(value: object) -> bool:
    """Whether llguidance reads each number in a JSON value as it is written."""
    if isinstance(value, dict | list):
        return all(map(is_read_exactly, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int | float) or not is_number(value):
        return True
    places = -int(_decimal(value).as_tuple().exponent)
    return abs(value) < MAX_EXACT and places <= _PLACES and abs(_decimal(value).scaleb(places)) < MAX_EXACT


def around(value: float) -> JsonSchema:
    """The narrowest schema that llguidance can read and that admits `value`."""
    if abs(value) >= _MAX_INTEGER:
        return {"type": "number"}
    if abs(value) < MAX_EXACT:
        return {"type": "number", "anyOf": ranges({"minimum": value, "maximum": value}, [])}
    if float(value) == value:
        return {"const": int(value)}
    least, most = (int(math.nextafter(value, end)) for end in (-math.inf, math.inf))
    return {"type": "integer", "minimum": least, "maximum": most}


def has_plain_bounds(node: JsonSchema) -> bool:
    """Whether llguidance holds the bounds of `node` exactly as they are."""
    if not (bounds := {keyword: node[keyword] for keyword in BOUNDS if keyword in node}):
        return True
    if not all(map(is_read_exactly, bounds.values())):
        return False
    if not _takes_fractions(node):
        return True
    if not all(is_number(value) and value % 1 == 0 for value in bounds.values()):
        return False
    return "exclusiveMinimum" not in bounds and 0 <= bounds.get("minimum", -1) < bounds.get("maximum", math.inf)


def steps_of(step: float) -> list[float]:
    """A `multipleOf`, and its least multiple with each smaller number of places. Under 0.25, 1.5 must be `1.50`."""
    places = -int(_decimal(step).as_tuple().exponent)
    return list(dict.fromkeys([step, *(float(_lcm(_decimal(step), n)) for n in range(1, places))]))


def whole_bounds(node: JsonSchema) -> JsonSchema:
    """Whole numbers just outside the bounds of `node`, which leave its ranges as they are."""
    low, high = _bounds_of(node)
    if high.value in (0, low.value):  # A range of one number has only one spelling.
        low, high = _Bound(low.value - _HALF), _Bound(high.value + _HALF)
    ends = {"minimum": low.value.to_integral_value(ROUND_FLOOR), "maximum": high.value.to_integral_value(ROUND_CEILING)}
    return {keyword: int(value) for keyword, value in ends.items() if value.is_finite()}


def ranges(node: JsonSchema, steps: list[float]) -> list[JsonSchema]:
    """Alternatives for the numbers within the bounds of `node` that are multiples of one of `steps`, if it has any."""
    low, high = _bounds_of(node)
    zero = _Bound(Decimal(0))
    sides = (
        (1, low if low.value >= 0 else zero, high),
        (-1, -high if high.value < 0 else _Bound(zero.value, True), -low),
    )
    multiples: list[JsonSchema] = [{"multipleOf": step} for step in steps] or [{}]
    found = []
    for sign, near, far in sides:  # In magnitudes.
        found += [_range(sign, start, far) | each for start in _starts(near, far) for each in multiples]
        for point in _short_numbers(near, far):
            if not steps or Fraction(point) % Fraction(_decimal(steps[0])) == 0:
                found.append(_only(sign, point))
    return found


def _takes_fractions(node: JsonSchema) -> bool:
    types = node.get("type", "number")
    return "number" in (types if isinstance(types, list) else [types])


def _starts(near: _Bound, far: _Bound) -> list[_Bound]:
    if near.value >= far.value:
        return []
    if not near.is_exclusive or far.value - near.value < 10**6 * _last_place(near.value):
        return [_Bound(near.value)]
    inside = _Bound(near.value + _last_place(near.value))
    return [inside] if near.value % 1 == 0 and far.value < near.value + 1 else [inside, near]


def _short_numbers(near: _Bound, far: _Bound) -> list[Decimal]:
    """Those in the range that are a bound, or the far one cut short."""
    places = range(1 - min(int(far.value.as_tuple().exponent), 0)) if far.value.is_finite() else range(0)
    cut = (far.value.quantize(Decimal(1).scaleb(-n), ROUND_FLOOR) for n in places)
    excluded = [bound.value for bound in (near, far) if bound.is_exclusive]
    return [it for it in dict.fromkeys([near.value, *cut]) if near.value <= it <= far.value and it not in excluded]


def _only(sign: int, point: Decimal) -> JsonSchema:
    if point % 1 or _last_place(point) > _HALF:
        return _range(sign, _Bound(point), _Bound(point))
    return _range(sign, _Bound(point), _Bound(point + _HALF, True)) | {"multipleOf": 0.5}  # Both `2` and `2.0`.


def _range(sign: int, near: _Bound, far: _Bound) -> JsonSchema:
    low, high = (near, far) if sign > 0 else (-far, -near)
    ends = {
        "exclusiveMinimum" if low.is_exclusive else "minimum": low.value,
        "exclusiveMaximum" if high.is_exclusive else "maximum": high.value,
    }
    return {keyword: float(end) if end % 1 else int(end) for keyword, end in ends.items() if end.is_finite()}


def _bounds_of(node: JsonSchema) -> tuple[_Bound, _Bound]:
    """Rounded outwards to what llguidance reads exactly."""

    def tightest(sign: int, inclusive: str, exclusive: str) -> _Bound:
        given = [(sign * _decimal(node[name]), name == exclusive) for name in (inclusive, exclusive) if name in node]
        if not given:
            return _Bound(-_INFINITY)
        value, is_exclusive = max(given)
        rounded = value.quantize(min(_last_place(value), Decimal(1)), ROUND_FLOOR)
        return _Bound(rounded.normalize(), is_exclusive and rounded == value)

    return tightest(1, "minimum", "exclusiveMinimum"), -tightest(-1, "maximum", "exclusiveMaximum")


def _last_place(value: Decimal) -> Decimal:
    return Decimal(1).scaleb(max(value.adjusted() + 1 - _DIGITS, -_PLACES) if value else -_PLACES)


def _lcm(step: Decimal, places: int) -> Fraction:
    return Fraction((Fraction(step) * 10**places).numerator, 10**places)


def _decimal(value: Any) -> Decimal:
    return Decimal(repr(value))
