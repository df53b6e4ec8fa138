import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.grammars import spellings_of, start_grammar, text_tokenizer
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.constraints import (
    AnyOrder,
    Checked,
    Except,
    Grammar,
    Json,
    OneOf,
    Regex,
    Repeat,
    Series,
    Triggered,
    Unquoted,
    Until,
    optional,
)
from kvrelay.frontend.grammar.compile_check import GrammarChecker
from kvrelay.frontend.grammar.compiler import to_grammar
from tests.support.grammars import accepts, sample

OBJECT, NUMBER = Json({"type": "object"}), Json({"type": "number"})
SPACE = Regex(r"[ \n]{0,2}")
CALL = Series("\n<call>", OBJECT, "\n</call>")
LARK = Grammar('start: T0 ("+" T0)*\nT0: /[0-9]+/\n%ignore " "')
GBNF = Grammar('root ::= "yes" | "no" tail\ntail ::= "!"*')


@pytest.fixture(scope="module")
def checker(tokenizer):
    return GrammarChecker(tokenizer)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ("", [""], ["a"]),
        ('é"\\\n/\x7f😀', ['é"\\\n/\x7f😀'], ["é"]),
        (Regex(r"^a/\d+$"), ["a/12"], ["a/", "a/٣"]),
        (Series("<", Regex("^a|b$"), ">"), ["<a>", "<b>"], ["<a", "b>"]),
        (
            OBJECT,
            ["{}", '{"a": 1, "b":[2]}', json.dumps({"a": {"é": [1, 2]}}, indent=4)],
            [" {}", "{} ", "{}\n", '{"a":   1}', '{\n\n"a":1}', "{\n" + " " * 40 + "}", "[]"],
        ),
        (Json({"type": "array", "x-guidance": {"whitespace_pattern": " +"}}), ["[ 1]"], ["[    1]"]),
        (Series(Until("</t>"), "x"), ["</t>x", "a</</t>x", "é\n</t>x"], ["a</t>b</t>x", "x"]),
        (Until("</a>", ("<b>", "</")), ["1 < 2</a>"], ["<b></a>", "</c></a>"]),
        (Series(Until("</t>"), SPACE, OBJECT), ["{</t>{}", "a</t>\n\n{ }"], ["a</t>\n\n\n{}", "a</t>"]),
        (Series(SPACE, OBJECT, SPACE), ["{}", " {} ", "\n\n{}\n\n"], ["   {}", "{}   "]),
        (Series(NUMBER, "</p>"), ["1</p>", "-1.5e3</p>"], ["1 </p>", " 1</p>", "</p>"]),
        (Series(NUMBER, "\n</p>"), ["1\n</p>"], ["1\n\n</p>", "1</p>"]),
        (Series(Repeat(OneOf("a", "ab", "abc")), "bd"), ["abd", "abbd", "abcabd", "bd"], ["ab"]),
        (
            Series(SPACE, Repeat(CALL, 1), "\n</calls>"),
            ["\n<call>{}\n</call>\n</calls>", " " + "\n<call>{}\n</call>" * 3 + "\n</calls>"],
            ["\n</calls>"],
        ),
        (Repeat(Series(Repeat(OBJECT), optional(";")), 1), ["", "{}{};;{}"], ["{;}"]),
        (Repeat(Series("a", OBJECT), 2, 3), ["a{}" * 2, "a{}" * 3], ["a{}", "a{}" * 4]),
        (Triggered("<c>", OBJECT), ["", "a <c", "a<c>{}"], ["a<c>", "<c>{}a", "<c>x"]),
        (
            Series(optional(Series("<t>", Until("</t>"))), Triggered("<c>", OBJECT)),
            ["<t><c>no</t>a<c>{}", "<c>{}", "<t>"],
            ["<t></t><c>no"],
        ),
        (OneOf(Series("a", OBJECT, "x"), Series("a", NUMBER, "y")), ["a{}x", "a1y"], ["a{}y", "a1x"]),
        (Triggered("<c>", OBJECT, repeats=True), ["", "a<c>{}b<c>{}<c>{}c"], ["<c>{}<c>", "<c>{}a<c>x"]),
        (Except(Regex("[a-c]+"), OneOf("a", "ab")), ["b", "abc"], ["a", "ab", "d"]),
        (
            Unquoted({"minLength": 2, "maxLength": 4, "pattern": "b"}, "</p>", "\n"),
            ["<b>\n</p>", "b</\n</p>", "b\n\n</p>"],
            ["b\n</p>", "aa\n</p>", "bbbbb\n</p>", "bb</p>"],
        ),
        (
            Series(AnyOrder(("a", Series("b", NUMBER)), ("c",), separator=","), ";"),
            ["a,b1;", "c,b1,a;"],
            ["a;", "a,b1,a;", "a,b1,;", "a,b1,c,;", ";"],
        ),
        (AnyOrder(("a",), ("b",), "x", others_wait=True), ["a", "baxx", "axb"], ["xa", "", "abb"]),
        (AnyOrder((), ("b",), "x"), ["", "xbx"], ["bxb"]),
        (Series("<", LARK, ">", GBNF), ["<1 + 23>yes", "<1>no!!"], ["<1+>yes", "<1>yes!", "<1> yes"]),
    ],
)
def test_a_constraint_accepts_exactly_its_texts(constraint, good, bad):
    assert [text for text in good + bad if accepts(constraint, text)] == good
    for seed in range(3):
        assert accepts(constraint, sample(constraint, random.Random(seed)))


def _as_regex(constraint):
    match constraint:
        case str():
            return constraint
        case Json():
            return "7"
        case Until():
            return "(?:(?!ab).)*ab"
        case Repeat(part, least, most):
            return f"(?:{_as_regex(part)}){{{least},{'' if most is None else most}}}"
        case _:
            return f"(?:{('|' if isinstance(constraint, OneOf) else '').join(map(_as_regex, constraint.parts))})"


_TREES = st.recursive(
    st.sampled_from(["", "a", "b", "ab", "ba", Json({"const": 7}), Json({"const": 7})]),
    lambda parts: st.one_of(
        st.builds(Series, parts, parts),
        st.builds(OneOf, parts, parts),
        st.builds(Repeat, parts, st.integers(0, 2), st.sampled_from([None, 2])),
    ),
    max_leaves=6,
)


@settings(max_examples=100)
@given(_TREES, st.lists(st.text("ab7", max_size=5), max_size=6), st.integers(0, 99))
def test_any_tree_matches_what_the_same_regex_does(constraint, texts, seed):
    for text in [*texts, sample(constraint, random.Random(seed))]:
        assert accepts(constraint, text) == bool(re.fullmatch(_as_regex(constraint), text))


def test_many_tools_in_a_loop_make_a_grammar_of_linear_size(checker):
    calls = [
        Series(f"<call>f{n}:", Json({"properties": {f"a{n}": {"type": "integer"}}}), "</call>") for n in range(128)
    ]
    constraint = Triggered("<calls>", Repeat(OneOf(*calls), 1))
    assert len(checker.compile(constraint, "tools").grammar) < 128 * 500
    assert accepts(constraint, 'Hi<calls><call>f1:{"a1": 1}</call><call>f127:{}</call>')
    assert not accepts(constraint, 'Hi<calls><call>f1:{"a1": "x"}</call>')


def test_many_tools_with_optional_parameters_of_both_kinds_fit(checker):
    def call(n):
        values = [Until("</p>") if m % 3 else Series(NUMBER, "</p>") for m in range(12)]
        return Series(f"<f={n}>", *(optional(Series(f"<p={n}.{m}>", v)) for m, v in enumerate(values)), "</f>")

    constraint = Series(Until("</t>"), Repeat(OneOf(*map(call, range(40))), 1), "</calls>")
    checker.compile(constraint, "tools")
    assert accepts(constraint, "hm</t><f=3><p=3.1></f></p><p=3.3>1</p></f><f=9></f><f=3><p=3.0>2</p></f></calls>")
    assert not accepts(constraint, "hm</t><f=3><p=3.3>x</p></f></calls>")


def test_a_marker_matches_its_special_token_and_its_spelling(checker, tokenizer):
    grammar = checker.compile(Series("<|im_start|>", OBJECT), "response_format").grammar
    start = start_grammar(text_tokenizer(spellings_of(tokenizer)), grammar).matcher
    whole, spelt = tokenizer.encode("<|im_start|>{}"), tokenizer.encode_plain(["<|im_start|>{}"])[0]
    assert whole != spelt
    for tokens in (whole, spelt):
        matcher = start.deep_copy()
        assert all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)
        assert matcher.is_accepting()


def test_a_sentencepiece_vocabulary_is_matched_by_its_text(tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a"]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    matcher = start_grammar(text_tokenizer(spellings_of(Tokenizer(tmp_path))), to_grammar("a aé")).matcher
    for token, allowed in [("a", {"a", "<0x61>"}), ("▁a", {"▁", "▁a", "<0x20>"}), ("<0xC3>", {"<0xC3>"})]:
        assert {pieces[n] for n, bias in enumerate(matcher.compute_logit_bias()) if bias} == allowed
        assert matcher.consume_token(pieces.index(token))


def _nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return Json(schema)


def _chain(length):
    links = {f"a{n}": {"type": "array", "items": {"$ref": f"#/$defs/a{n + 1}"}} for n in range(length)}
    return Json({"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {}}})


def test_schemas_of_any_sensible_depth_compile(checker):
    for constraint in (_nested(60), _chain(60)):
        assert checker.compile(constraint, "response_format").grammar == to_grammar(constraint)


def test_a_grammar_that_takes_too_long_is_refused_and_the_next_is_served(tokenizer, monkeypatch):
    monkeypatch.setattr("kvrelay.frontend.grammar.helper_pool.MAX_COMPILE_CPU_S", 0.3)
    checker = GrammarChecker(tokenizer)
    with pytest.raises(InvalidRequestError, match="too long"):
        checker.compile(Regex("a?" * 100_000), "regex")
    assert checker.compile(OBJECT, "response_format").grammar == to_grammar(OBJECT)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (Json({"type": "banana"}), "banana"),
        (Json({"type": "banana", "uniqueItems": True, "x-guidance": {"lenient": True}}), "banana"),
        (Checked(OBJECT, (Json({"not": {"pattern": "(a"}}),)), "not valid at /not/pattern"),
        (Checked(OBJECT, (Grammar("start: missing"),)), "missing"),
        (Json({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (Json({"$ref": "#/$defs/missing"}), "missing"),
        (Json({"const": float("nan")}), "not finite"),
        (Json({"const": "x" * 600_000}), "larger than 512 KiB"),
        (_nested(200), "too deeply"),
        (_nested(5000), "too deeply"),
        (_chain(7000), "too deeply"),
        (Grammar("start: a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(5000)) + 'a5000:"x"'), "too deeply"),
        (Regex("(a"), "unclosed group"),
        (Regex("a(?=b)"), "look-around"),
        (Series(Regex("a\\"), Regex("b")), "backslash"),
        (Regex("\ud800"), "surrogate"),
        (Regex("[a&&b]"), "no text"),
        (Grammar("start: missing"), "missing"),
        (Series(OBJECT, Grammar("start: r0")), "r0"),
        (Grammar("what is this"), "neither Lark"),
        (Repeat(Series(OBJECT, *[""] * 99), 10**9), "too many parts"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(checker, constraint, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        checker.compile(constraint, "response_format")
    assert refusal.value.param == "response_format" and len(str(refusal.value)) < 400


def test_a_clients_regex_stays_in_its_place():
    pattern = 'a/ | "b"\nstart: /c'
    grammar = to_grammar(Regex(pattern))
    assert json.loads(grammar)["grammars"][0]["lark_grammar"].count("\nstart:") == 1
    assert accepts(Regex(pattern), "a/ ") and not accepts(Regex(pattern), "b")
