"""The simulated engine, and through it how requests with grammars pass through the real engine."""

import json
import subprocess
import sys

import pytest

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.grammars import spellings_of
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.token_masks import token_mask
from kvrelay.core.protocol.wire import Request, SamplingParams, Token
from kvrelay.frontend.constraints import Grammar, Json, OneOf, Regex, Repeat, Series, Triggered, Until
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.sim.runner import SimRunner
from kvrelay.workers.sim.timing import step_seconds
from kvrelay.workers.sim.worker import SimWorker
from tests.support.grammars import accepts
from tests.support.rig import Rig

EOS = 2
STOP = {"stop_token_ids": frozenset({EOS})}
PROMPT = range(100, 110)
PORT = Json(
    {
        "type": "object",
        "properties": {
            "port": {"type": "string", "minLength": 3},
            "tides": {"type": "array", "items": {"type": "number"}, "minItems": 2},
            "day": {"type": "string", "format": "date"},
        },
        "required": ["port", "tides", "day"],
    }
)
OBJECT = Json({"type": "object"})


@pytest.fixture(scope="module")
def matchers(tokenizer):
    maker = MatcherFactory(lambda: spellings_of(tokenizer), tokenizer.size + 13)
    yield maker
    maker.close()


@pytest.fixture(scope="module")
def runner(tokenizer):
    runner = SimRunner(tokenizer, lambda step: 0)
    runner.pool = [[]] * 64  # The rig copies between pools.
    return runner


@pytest.fixture(params=[None, "prefill"], ids=["aggregated", "disaggregated"])
def via(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["overlapped", "in turn"])
def rig(runner, matchers, request):
    rig = Rig(request.param)
    for name in ("prefill", "decode"):
        rig.add(name, runner, matchers=matchers)
    yield rig
    rig.assert_idle()


@pytest.fixture
def text_of(tokenizer):
    return lambda tokens: b"".join(tokenizer.vocabulary.bytes_of(t) for t in tokens if t != EOS).decode()


@pytest.mark.parametrize("script", [[], [7], [EOS], [7, 8, 9], [7, 8, EOS]])
def test_a_script_is_generated_exactly_and_then_stops(rig, via, script, caplog):
    rig.submit("a", PROMPT, 3, via=via, sim_output=script, **STOP)
    rig.run()
    assert (rig.tokens["a"], rig.finishes["a"]) == (script, "stop")
    assert rig.reports["a"].prefill_worker == (via if script else None) and not caplog.records


def test_a_script_survives_preemption_and_migration_and_obeys_the_limit(rig, via):
    script = list(range(1000, 1120))
    for name, done, limit in [("a", 0, 200), ("b", 5, 200), ("c", 0, 100)]:
        rig.submit(name, [ord(name)] * 10, limit, via=via, sim_output=script, output=script[:done])
    rig.run()
    assert rig.nodes["decode"].scheduler.preemptions
    assert rig.tokens == {"a": script, "b": script, "c": script[:100]}
    assert rig.finishes == {"a": "stop", "b": "stop", "c": "length"}


def test_filler_is_printable_repeatable_and_avoids_stop_tokens(rig, via, text_of):
    rig.submit("a", PROMPT, 40, via=via, **STOP)
    rig.run()
    filler = rig.tokens["a"]
    rig.submit("moved", PROMPT, 40, output=filler[:9], **STOP)
    rig.submit("picky", PROMPT, 40, stop_token_ids=frozenset(filler))
    rig.run()
    assert rig.tokens["moved"] == filler and set(rig.finishes.values()) == {"length"}
    assert text_of(filler + rig.tokens["picky"]).isprintable()


@pytest.mark.parametrize(
    "constraint",
    [
        "",
        "a",
        PORT,
        Regex(r"[a-z]+@\d{3}"),
        Grammar('root ::= "(" root ")" | "x"'),
        Series(Until("</think>"), Regex(r"\s{0,2}"), PORT),
        Series(Until("</think>"), Triggered("<call>", OBJECT)),
        Series(Repeat(Series("<f>", OneOf(Until("</f>", ("<f>",)), Series(OBJECT, "</f>"))), 2), "<|im_start|>"),
    ],
)
def test_filler_meets_the_grammar_and_ends(rig, via, text_of, constraint):
    rig.submit("a", PROMPT, 200, via=via, grammar=to_grammar(constraint), **STOP)
    rig.run()
    assert rig.finishes["a"] == "stop" and accepts(constraint, text_of(rig.tokens["a"]))


@pytest.mark.parametrize("params", [{}, {"min_tokens": 20, **STOP}], ids=["ignore_eos", "min_tokens"])
@pytest.mark.parametrize("constraint", ["a", OBJECT, Until("</think>")])
def test_a_complete_grammar_stops_whatever_else_was_asked(rig, via, text_of, constraint, params):
    rig.submit("a", PROMPT, 100, via=via, grammar=to_grammar(constraint), **params)
    rig.run()
    assert rig.finishes["a"] == "stop" and accepts(constraint, text_of(rig.tokens["a"]))


def test_filler_closes_a_short_string_at_once(rig, text_of):
    rig.submit("a", PROMPT, 9, grammar=to_grammar(Json({"type": "string", "maxLength": 12})), **STOP)
    rig.run()
    assert text_of(rig.tokens["a"]) == '""'


def test_a_grammar_that_completes_at_the_limit_is_not_cut_off(rig, via):
    rig.submit("a", PROMPT, 2, via=via, grammar=to_grammar(OBJECT), **STOP)
    rig.run()
    assert (len(rig.tokens["a"]), rig.finishes["a"]) == (2, "stop")


@pytest.mark.parametrize(
    ("script", "params", "error"),
    [
        ('hm<|im_start|>{"a": 1}<|im_end|>', STOP, None),
        ('hm<|im_start|>{"a": 1}<|im_end|>', {}, None),
        ("<|im_start|>{}", STOP, None),
        ("hm<|im_start|>no", STOP, "forbids 'no' after 'hm<|im_start|>'"),
        ("<|im_start|>{} and", STOP, "forbids ' and'"),
        ("<|im_end|>", STOP, "forbids '<|im_end|>'"),
        ("<|im_start|>{", STOP, "forbids the output to end"),
        ("", STOP, "forbids the output to end"),
    ],
)
def test_a_script_is_held_to_the_grammar(rig, via, tokenizer, script, params, error):
    grammar = to_grammar(Series(Until("<|im_start|>"), OBJECT))
    rig.submit("a", PROMPT, 50, via=via, grammar=grammar, sim_output=tokenizer.encode(script), **params)
    rig.submit("neighbour", PROMPT, 20, via=via)
    rig.run()
    assert rig.finishes == {"a": "error" if error else "stop", "neighbour": "length"}
    assert error is None or error in rig.errors["a"]


def test_a_migrated_request_goes_on_from_its_place_in_the_grammar(rig, via):
    params = {"via": via, "grammar": to_grammar(PORT), **STOP}
    rig.submit("whole", PROMPT, 200, **params)
    rig.run()
    rig.submit("moved", PROMPT, 200, output=rig.tokens["whole"][:12], **params)
    rig.submit("astray", PROMPT, 200, output=[500], **params)
    rig.run()
    assert rig.tokens["moved"] == rig.tokens["whole"] and rig.finishes["astray"] == "error"


def test_a_grammar_that_fails_ends_its_request_alone(rig, via):
    rig.submit("a", PROMPT, 20, via=via, grammar="start: missing", stop_token_ids=frozenset({EOS}))
    rig.submit("neighbour", PROMPT, 20, via=via)
    rig.run()
    assert rig.finishes == {"a": "error", "neighbour": "length"} and "missing" in rig.errors["a"]


def test_a_grammar_that_leads_to_one_of_the_requests_stop_tokens_fails_there(rig, via, tokenizer):
    rig.submit("a", PROMPT, 20, via=via, grammar=to_grammar("ab~"), stop_token_ids=frozenset(tokenizer.encode("~")))
    rig.run()
    assert (tokenizer.decode(rig.tokens["a"]), rig.finishes["a"]) == ("ab", "error")


def test_a_cancel_while_the_prefill_worker_compiles_frees_both_workers(rig, matchers):
    prefill = rig.nodes["prefill"]
    prefill.matchers = None
    rig.submit("a", PROMPT, 5, via="prefill", grammar=to_grammar(OBJECT))
    rig.submit("behind", PROMPT, 5, via="prefill")
    rig.run()
    assert rig.finishes == {"behind": "length"} and prefill.engine.status().waiting == 1
    rig.cancel("a")
    rig.run()
    prefill.matchers = matchers
    rig.run()
    assert rig.tokens["a"] == []


def _sequence(prompt_len, output=(), **params):
    return Sequence(Request("r", [1] * prompt_len, SamplingParams(9, **params), list(output)), b"", 0)


def test_logprobs_are_given_when_asked(runner):
    step = [_sequence(1, sim_output=[7], logprobs=count).chunk(0, 1, True) for count in (None, 0, 3)]
    tokens = [outcome.tokens for outcome in runner.sample(step, {}).wait().outcomes]
    assert tokens == [(Token(7),), (Token(7, 0.0),), (Token(7, 0.0, ((7, 0.0),)),)]


def test_a_step_that_is_launched_early_begins_as_the_one_before_ends(tokenizer):
    runner, step = SimRunner(tokenizer, lambda step: 1000), [_sequence(1).chunk(0, 1, True)]
    first, second = (runner.forward(step) or runner.sample(step, {}).ends_at for _ in range(2))
    assert second == first + 1000


def test_a_step_costs_one_token_time_and_its_prompt_tokens():
    decode, prefill = _sequence(4, [1]).chunk(4, 5, True), _sequence(500).chunk(100, 300, False)
    steps = [[decode], [decode, decode], [prefill], [decode, prefill]]
    assert [step_seconds(step, 10, 1000) for step in steps] == pytest.approx([0.01, 0.01, 0.2, 0.21])
    assert step_seconds([decode, prefill], 0, 1000) == 0


def test_limits_come_from_any_config_or_none(smollm, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.workers.sim.worker.Tokenizer", lambda *_: tokenizer)

    def limits(**flags):
        checkpoint = Checkpoint.from_folder(tmp_path, needs_config=False)
        return SimWorker(ServeConfig(model="m", engine="sim", **flags), checkpoint, smollm.path).size_pool(1)[1]

    assert limits() == Limits(32768, tokenizer.size)
    assert limits(max_model_len=10**6).max_model_len == 10**6
    nested = {"max_position_embeddings": 999, "vocab_size": 60000}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {}, "text_config": nested}))
    assert limits() == Limits(999, 60000)
    with pytest.raises(StartupError, match="more than the 999"):
        limits(max_model_len=1000)


_PAIR = """
import sys, threading, zmq
from pathlib import Path
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.sim.worker import SimWorker

folder = Path(sys.argv[1])
workers = [SimWorker(ServeConfig(model="m", engine="sim"), Checkpoint.from_folder(folder), folder) for _ in range(2)]
for worker in workers:
    worker.start(64, "127.0.0.1", b"s")
    threading.Thread(target=worker.loop.run, daemon=True).start()
link = zmq.Context().socket(zmq.DEALER)
sockets.connect(link, workers[1].loop.address, b"s")
request = wire.Request("a", [5] * 40, wire.SamplingParams(9, grammar=sys.argv[2]))
link.send(wire.encode(wire.Submit(request, wire.Peer("w0", workers[0].loop.address))))
outputs = []
while not (outputs and outputs[-1].finish):
    outputs += getattr(wire.decode(link.recv()), "outputs", [])
report = [output.report for output in outputs if output.report][-1]
print(outputs[-1].finish, report.transport, report.transferred_tokens, "torch" in sys.modules)
"""


def test_two_simulated_workers_hand_off_over_sockets_without_torch(smollm):
    command = [sys.executable, "-c", _PAIR, str(smollm.path), to_grammar(OBJECT)]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["stop", "sim", "40", "False"]


def test_token_masks_hold_across_the_hand_off_and_a_migration(rig, via, tokenizer):
    def only(*tokens):
        return token_mask(tokenizer.size, frozenset(tokens), frozenset())

    masks = {"first_token_mask": only(70), "token_mask": only(80)}
    rig.submit("new", PROMPT, 3, via=via, **masks)
    rig.submit("moved", PROMPT, 3, via=via, output=[70], **masks)
    rig.submit("scripted", PROMPT, 3, via=via, sim_output=[70, 81], **masks)
    rig.run()
    assert rig.tokens == {"new": [70, 80, 80], "moved": [70, 80, 80], "scripted": [70]}
    assert "Token 1 of sim_output is suppressed" in rig.errors["scripted"]
