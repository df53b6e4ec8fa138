"""Compiles a constraint to llguidance's Lark.

llguidance's lexer is greedy and never goes back, so two lexemes in a row do not match every text
that their concatenation does. All the text between one JSON value (or client's grammar) and the
next is therefore a single lexeme. The rules only say which value may follow which, and are
left-recursive, which is the cheap direction for an Earley parser.
"""

import hashlib
import json
from collections.abc import Iterable
from itertools import takewhile
from typing import assert_never

from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.constraints import (
    AnyOrder,
    Checked,
    Constraint,
    Except,
    Grammar,
    Json,
    OneOf,
    Quoted,
    Regex,
    Repeat,
    Series,
    Triggered,
    Unquoted,
    Until,
)
from kvrelay.frontend.grammar.flattening import flattened
from kvrelay.frontend.grammar.lark_syntax import (
    MAX_GRAMMAR_BYTES,
    lark_any_order,
    lark_json,
    lark_regex,
    lark_source,
    lark_string,
    too_large,
)
from kvrelay.frontend.schemas.patterns import ANY_TEXT, json_escaped
from kvrelay.frontend.schemas.strings import string_regexes

_MAX_STEPS = 200_000
_MAX_WAYS_ROUND_A_LOOP = 8
_ANY = f"/{ANY_TEXT}/"
# For a negation. With `_ANY` there, llguidance runs out of fuel as it searches a counted regex for a way on.
_ANY_BYTES, _SOME_BYTES = "(~/[a&&b]/)", '(~"")'
_START = ""
_VALUES = Json | Grammar | AnyOrder

# The ways to reach a place in the constraint. Each is a rule that matches up to the end of a value
# (or `_START`), and the terminals that have followed it.
_Text = tuple[str, ...]
_Ways = dict[str, _Text]


def to_grammar(constraint: Constraint) -> str:
    """Raises `GrammarError` for what it can see without llguidance's compiler."""
    try:
        grammar = _Writer().write(constraint)
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise too_large(MAX_GRAMMAR_BYTES)
    return grammar


class _Writer:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # Of terminals and finished rules, by their bodies.
        self._values: list[tuple[_Ways, str]] = []  # Rule `v{n}` is one of these ways, then this value.
        self._loops: dict[str, _Ways] = {}  # The ways into a loop's body, known only after the body.
        self._subgrammars: dict[str, str] = {}
        self._orders: dict[int, str] = {}  # The rule of each `AnyOrder`, by its identity.
        self._order_rules: list[str] = []
        self._steps = 0

    def write(self, constraint: Constraint) -> str:
        start = self._body(self._follow({_START: ()}, constraint))
        values = [f"v{n}: ({self._body(ways)}) {value}" for n, (ways, value) in enumerate(self._values)]
        # Forcing would allow only one tokenisation of fixed text, and would call into Python for it.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", *values, *self._order_rules]
        lines += [f"{name}: {body}" for body, name in self._names.items()]
        nested = [{"name": name, "lark_grammar": source} for name, source in self._subgrammars.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *nested]})

    def _follow(self, ways: _Ways, constraint: Constraint) -> _Ways:
        """The ways to reach the end of `constraint`, given those to reach its start."""
        self._spend(len(ways))
        match constraint:
            case str():
                return _then(ways, self._terminal(lark_string(constraint))) if constraint else ways
            case Regex(pattern, is_unicode):
                return _then(ways, self._terminal(lark_regex(pattern, is_unicode))) if pattern else ways
            case Until(marker, forbidden):
                end = lark_string(marker)
                first = f"({self._text_without(forbidden)} {end}) & ~({_ANY_BYTES} {end} {_SOME_BYTES})"
                return _then(ways, self._terminal(first))
            case Unquoted():
                return self._unquoted(ways, constraint)
            case Quoted(rule):
                escaped = Regex(json_escaped(flattened(rule).pattern), is_unicode=True)
                return self._follow(ways, Series('"', escaped, '"'))
            case Except(part, excluded, at_start):
                unwanted = f"{self._text(excluded)} {_ANY_BYTES if at_start else ''}"
                return _then(ways, self._terminal(f"({self._text(part)}) & ~({unwanted})"))
            case AnyOrder():
                if id(constraint) not in self._orders:
                    self._orders[id(constraint)] = self._any_order(constraint)
                return self._value(ways, self._orders[id(constraint)])
            case Checked(part):
                return self._follow(ways, part)
            case Triggered(trigger, then, repeats=True):
                return _then(self._repeat(ways, Repeat(Series(Until(trigger), then))), self._text_without([trigger]))
            case Triggered(trigger, then):
                triggered = self._follow(ways, Series(Until(trigger), then))
                return self._either([_then(ways, self._text_without([trigger])), triggered])
            case Json(schema):
                return self._value(ways, self._rule(lark_json(schema)))
            case Grammar(source):
                # A grammar of its own, under a name that its text cannot hold, so it can refer to nothing else.
                name = "g" + hashlib.sha256(source.encode(errors="replace")).hexdigest()[:32]
                self._subgrammars[name] = self._subgrammars.get(name) or lark_source(source)
                return self._value(ways, self._rule(f"@{name}"))
            case Series():
                for part in constraint.parts:
                    ways = self._follow(ways, part)
                return ways
            case OneOf():
                if not constraint.parts:
                    raise GrammarError("it allows no text at all")
                return self._either([self._follow(ways, part) for part in constraint.parts])
            case Repeat():
                return self._repeat(ways, constraint)
            case _:
                assert_never(constraint)

    def _unquoted(self, ways: _Ways, value: Unquoted) -> _Ways:
        if isinstance(value.rule, dict):
            patterns = string_regexes(value.rule) or [ANY_TEXT]
        else:
            flat = flattened(value.rule)
            if not (flat.is_exact or flat.may_run_over(value.closer)):
                # The grammar's last terminal may take the frame.
                return self._follow(ways, Series(value.rule, OneOf(value.frame + value.closer, value.closer)))
            patterns = [flat.pattern]
        unclosed = f"~({_ANY_BYTES} {lark_string(value.closer)} {_ANY_BYTES})"
        text = self._terminal(" & ".join([*(lark_regex(it, is_unicode=True) for it in patterns), unclosed]))
        return self._follow(_then(ways, text), value.frame + value.closer)

    def _any_order(self, order: AnyOrder) -> str:
        parts = [self._own_rule(part) for part in (*order.required, *order.optional)]
        others = [] if order.others is None else [self._own_rule(order.others)]
        if not parts and not others:
            return ""
        name = f"order{len(self._order_rules)}"
        self._order_rules += lark_any_order(name, order, parts, others)
        return name

    def _own_rule(self, constraint: Constraint) -> str:
        return self._rule(self._body(self._follow({_START: ()}, constraint)))

    def _text(self, constraint: Constraint) -> str:
        return " ".join(self._follow({_START: ()}, constraint)[_START]) or '""'

    def _repeat(self, ways: _Ways, repeat: Repeat) -> _Ways:
        part, least, most = repeat.part, repeat.least, repeat.most
        if most is not None and most < least:
            raise GrammarError("it allows no text at all")
        if most == 0:
            return ways
        if _is_text(part):
            text = self._follow({_START: ()}, part)[_START]
            count = f"{{{least},{'' if most is None else most}}}"
            return _then(ways, self._terminal(f"({' '.join(text)}){count}")) if text else ways
        for _ in range(least if most is not None else least - 1):
            ways = self._follow(ways, part)
        if most is not None:
            ends = [ways]
            for _ in range(most - least):
                ends.append(self._follow(ends[-1], part))
            return self._either(ends)

        loop = f"loop{len(self._loops)}"
        self._loops[loop] = {}
        after = dict(self._follow({loop: ()}, part))
        if len(after) > _MAX_WAYS_ROUND_A_LOOP:
            # Every ending joined to every beginning would be too many lexemes, so a round ends its own. This
            # admits no wrong text. It only settles on the longer round, where one could end or go on.
            after = self._value(after, "")
        text_round = after.pop(loop, None)  # A round that holds no value.
        into = self._either([ways, after])
        if text_round:
            into = _then(into, self._terminal(f"({' '.join(text_round)})*"))
        self._loops[loop] = into
        if not least:
            return into
        return after if text_round is None else self._either([after, _then(into, *text_round)])

    def _value(self, ways: _Ways, value: str) -> _Ways:
        self._values.append((ways, value))
        return {f"v{len(self._values) - 1}": ()}

    def _either(self, choices: Iterable[_Ways]) -> _Ways:
        texts: dict[str, dict[_Text, None]] = {}
        for ways in choices:
            self._spend(len(ways))
            for rule, text in ways.items():
                texts.setdefault(rule, {})[text] = None
        # Rules that the same text follows become one, or n tools in a loop would take n * n lexemes.
        merged: _Ways = {}
        rules: dict[_Text, list[str]] = {}
        for rule, options in texts.items():
            text = self._one_text(list(options))
            if rule == _START or rule in self._loops:
                merged[rule] = text
            else:
                rules.setdefault(text, []).append(rule)
        return merged | {self._rule(" | ".join(same)) if same[1:] else same[0]: text for text, same in rules.items()}

    def _one_text(self, options: list[_Text]) -> _Text:
        if len(options) == 1:
            return options[0]
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*options, strict=False))))
        rest = " | ".join(" ".join(option[shared:]) or '""' for option in options)
        return *options[0][:shared], self._terminal(rest)

    def _body(self, ways: _Ways) -> str:
        options = [f"{rule} {self._terminal(' '.join(text)) if text else ''}" for rule, text in self._unloop(ways)]
        return " | ".join(option.strip() or '""' for option in options)

    def _unloop(self, ways: _Ways) -> list[tuple[str, _Text]]:
        found: list[tuple[str, _Text]] = []
        for rule, text in ways.items():
            before = self._unloop(self._loops[rule]) if rule in self._loops else [(rule, ())]
            self._spend(len(before))
            found += [(origin, earlier + text) for origin, earlier in before]
        return found

    def _text_without(self, forbidden: Iterable[str]) -> str:
        words = " | ".join(map(lark_string, forbidden))
        return self._terminal(f"{_ANY} & ~({_ANY_BYTES} ({words}) {_ANY_BYTES})" if words else _ANY)

    def _terminal(self, body: str) -> str:
        return self._names.setdefault(f"({body})", f"T{len(self._names)}")

    def _rule(self, body: str) -> str:
        return self._names.setdefault(body, f"r{len(self._names)}")

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise GrammarError("it has too many parts")


def _then(ways: _Ways, *terminals: str) -> _Ways:
    return {rule: text + terminals for rule, text in ways.items()}


def _is_text(constraint: Constraint) -> bool:
    match constraint:
        case Series() | OneOf():
            return all(map(_is_text, constraint.parts))
        case Repeat(part) | Triggered(_, part) | Checked(part):
            return _is_text(part)
        case _:
            return not isinstance(constraint.rule if isinstance(constraint, Unquoted) else constraint, _VALUES)
