"""A custom tool's grammar as a regex, and the check of its input."""

import json

import pytest

from kvrelay.core.errors import InvalidOutputError
from kvrelay.frontend.constraints import Grammar, Quoted, Regex
from kvrelay.frontend.grammar.flattening import flattened
from kvrelay.frontend.grammar.reply_check import OutputCheck
from kvrelay.frontend.output.events import Call
from tests.support.grammars import accepts
from tests.support.tool_grammars import APPLY_PATCH, PATCH, SUMS


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('start: "a"~2..3 ["b"] "c"{,1} "."', ["aa.", "aaabc."], ["a.", "aabb.", "aax"]),
        ('start: "go"i ("a".."c")+ /x.y/s', ["Goabx\ny", "gOcx\\y"], ["godxzy"]),
        ("start: WORD N\n%import common.INT -> N\n%import common (WORD, WS)\n%ignore WS", ["a1", "a\n 12"], ["a 1 2"]),
        ('start: a # First.\n\n  | "//" /\\/\\w+/\na: "\\"\\\\\\u00e9\\t"', ['"\\é\t', "///é_1"], ["", "//"]),
        ('start: /[^"]+/ /\\n?/ "<"', ["a\n<", "\x01é😀/<"], ['"<']),
    ],
)
def test_a_grammar_with_no_recursion_is_a_regex_of_the_same_texts(source, good, bad):
    flat = flattened(Grammar(source))
    assert flat.is_exact
    assert [text for text in good + bad if accepts(Regex(flat.pattern, is_unicode=True), text)] == good
    for ensure_ascii in (False, True):
        quoted = (json.dumps(text, ensure_ascii=ensure_ascii) for text in good + bad)
        assert [json.loads(text) for text in quoted if accepts(Quoted(Grammar(source)), text)] == good


@pytest.mark.parametrize(
    "source",
    [SUMS, 'start: %json {"type": "integer"}', "start: a\na[lazy]: /.*1/", r"start: /(?!1)./", r"start: /1\B/"],
)
def test_any_other_grammar_is_a_regex_of_more_texts(source):
    flat = flattened(Grammar(source))
    assert not flat.is_exact and accepts(Regex(flat.pattern), "1")


@pytest.mark.parametrize(
    ("grammar", "good", "bad", "fault"),
    [
        (Grammar(APPLY_PATCH), PATCH, PATCH.replace("\n+", "\n", 1), "violates its 'grammar' in line 3"),
        (Grammar(SUMS), "(1 + 2)", "(1 + 2", "ends before its 'grammar' does"),
        (Regex(r"\d+"), "12", "1a", "violates its 'grammar'"),
        (Regex(r"\d+"), "12", 12, "no text"),
    ],
)
def test_a_finished_input_is_checked(grammar, good, bad, fault):
    def check(text):
        OutputCheck(None, {"f": grammar})("", [Call(0, json.dumps({"input": text}), "call_1", "f")])

    check(good)
    with pytest.raises(InvalidOutputError, match=fault):
        check(bad)
