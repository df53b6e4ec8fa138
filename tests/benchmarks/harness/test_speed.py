"""The speed benchmarks' own arithmetic, and their refusal to count work that was not done."""

import json
from functools import partial
from xml.etree import ElementTree

import pytest

from kvrelay.benchmarks.bench.bars import bar_chart
from kvrelay.benchmarks.harness import floor as floor_module
from kvrelay.benchmarks.harness.client.stream import Recording
from kvrelay.benchmarks.harness.floor import Floor
from kvrelay.benchmarks.harness.load import Workload
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA
from kvrelay.benchmarks.interference import Samples

WHOLE = {"prompt_tokens": 8, "completion_tokens": 4}


def reply(*pieces):
    made = Recording()
    made.pieces = [(float(at), piece) for at, piece in enumerate(pieces)]
    return made


def event(**chunk):
    return f"data: {json.dumps({'choices': []} | chunk)}\n\n".encode()


def test_the_floor_times_each_matmul_that_a_step_needs_and_no_other(monkeypatch):
    done = []

    def operations(work):
        done.clear()
        work()
        return partial(sum, list(done))

    monkeypatch.setattr(floor_module.functional, "linear", lambda x, weight: done.append(2 * len(x) * weight.numel()))
    floor = Floor(TINY_LLAMA, "cpu", "bfloat16")
    monkeypatch.setattr(floor, "_timer", operations)
    qkv, rest, head = 128 * 256, 128 * 128 + 3 * 128 * 256, 128 * 512
    parts = floor.parts(Workload(streams=3, input_tokens=10, output_tokens=5), bandwidth=2)
    assert parts.prompt_matmuls == 2 * (30 * (2 * qkv + rest) + 3 * (rest + head))
    assert parts.decode_matmuls == 4 * 2 * 3 * (2 * qkv + 2 * rest + head)
    assert parts.kv_reads == 3 * (10 + 11 + 12 + 13 + 14) * (2 * 2 * 64 * 2) / 2


def test_the_floor_takes_the_better_layout_for_each_matmul(monkeypatch):
    monkeypatch.setattr(floor_module, "_best", lambda timers: [1, 9, 1, 9, 1, 9, 2, 9, 2, 9][: len(timers)])
    floor = Floor(TINY_LLAMA, "cpu", "float32")
    assert floor.step_seconds(4, 4) == (1 + 2 + 1 + 2 + 1 if floor_module.torch.backends.mkldnn.is_available() else 21)


def test_a_token_arrives_with_the_last_byte_of_its_event():
    one, two = event(choices=[{"token_ids": [7]}]), event(choices=[{"token_ids": [8, 9]}])
    assert reply(one + two[:9], b"", two[9:] + b": keep-alive\n\ndata: [DONE]\n\n").token_times() == [0, 2, 2]


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        ({"usage": {"prompt_tokens": 8, "completion_tokens": 3}}, "tokens in and out"),
        ({"usage": {"prompt_tokens": 7, "completion_tokens": 4}}, "tokens in and out"),
        ({"usage": WHOLE | {"prompt_tokens_details": {"cached_tokens": 4}}}, "cache"),
        ({"error": {"message": "lost"}}, "lost"),
        ({}, "tokens in and out"),
    ],
)
def test_a_reply_that_did_less_than_the_workload_fails_the_run(chunk, words):
    with pytest.raises(RuntimeError, match=words):
        reply(event(**chunk)).check(8, 4)


def test_a_stall_counts_even_if_it_crosses_an_edge_of_the_window():
    samples = Samples()
    samples.add_stream([0, 1, 4, 5, 20], start=2, end=10)
    assert samples.gaps_ms == [3000, 1000, 5000]


def test_bars_are_to_scale_and_names_stay_text():
    svg = ElementTree.fromstring(bar_chart("a <b>", {"panel": {"x & y": 10, "z": 40}}))
    _, short, long = (bar.get("width") for bar in svg.findall("{*}rect"))
    assert 4 * int(short) == int(long) and {"a <b>", "x & y", "40.0"} <= set(svg.itertext())
