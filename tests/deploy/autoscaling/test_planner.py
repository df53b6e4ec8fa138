"""The planner, driven by the real workers' figures in replay."""

from dataclasses import astuple, replace

import pytest

from kvrelay.benchmarks.disaggregation import Mix
from kvrelay.benchmarks.records.results import Targets
from kvrelay.benchmarks.replay.controller import VirtualController
from kvrelay.benchmarks.replay.sweep import evaluate
from kvrelay.benchmarks.replay.timing import Hardware, Rates
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.wire import Sample, Status, Work
from kvrelay.deploy.autoscaling.demand import Gauge
from kvrelay.deploy.autoscaling.planner import Planner
from kvrelay.deploy.runtime.health import sum_of

TARGETS = Targets(2000, 50)
# Mean tokens in and out, and requests a second. Each of the first two keeps more than two workers busy.
PROMPTS, OUTPUTS, TRICKLE = (800, 4, 2.8), (20, 320, 2.8), (100, 10, 0.2)


def run(*phases, start_s=20, **flags):
    """A phase is a mix and its seconds."""
    trace, began_ms = [], 0
    for seed, (mix, seconds) in enumerate(phases):
        drawn = Mix(*mix, TARGETS).trace(round(2 * mix[2] * seconds), seed)
        trace += [
            replace(it, timestamp_ms=began_ms + it.timestamp_ms) for it in drawn if it.timestamp_ms < seconds * 1e3
        ]
        began_ms += seconds * 1e3
    defaults = {"prefill": 2, "decode": 2, "planner": True, "disagg": "always", "block_size": 256, "max_num_seqs": 8}
    outcome = evaluate(trace, Hardware(Rates(20, 1000), start_s), TARGETS, ServeConfig(model="m", **defaults | flags))
    assert outcome.summary.completed == len(trace)
    return outcome


def splits(outcome):
    return [(change.prefill, change.decode) for change in outcome.changes]


@pytest.mark.parametrize(("mix", "split"), [(PROMPTS, (3, 1)), (OUTPUTS, (1, 3))])
def test_a_steady_load_gets_one_change(mix, split):
    assert splits(run((mix, 150))) == [split]


def test_it_follows_a_load_that_shifts():
    changes = splits(run((PROMPTS, 50), (OUTPUTS, 70)))
    assert (changes[0], changes[-1]) == ((3, 1), (1, 3)) and changes == sorted(changes, reverse=True)


def test_a_load_that_meets_its_targets_is_left_alone():
    assert splits(run(((800, 4, 0.5), 300), prefill=2, decode=4)) == []


def test_looser_targets_ask_for_no_change():
    tight, loose = (run(((800, 4, 2.2), 100), max_num_seqs=64, ttft_target_ms=ms) for ms in (2000, 60_000))
    assert (splits(tight), splits(loose)) == ([(3, 1)], [])


def test_a_load_that_swings_faster_than_a_change_pays_is_not_followed():
    assert len(run(*[(PROMPTS, 15), (OUTPUTS, 15)] * 10).changes) <= 4


@pytest.mark.parametrize(
    ("mix", "flags", "split"),
    [
        (PROMPTS, {"prefill": 1, "decode": 3, "min_decode": 2}, (2, 2)),
        (OUTPUTS, {"prefill": 3, "decode": 1, "min_prefill": 2}, (2, 2)),
    ],
)
def test_it_keeps_each_pools_minimum(mix, flags, split):
    assert splits(run((mix, 60), **flags)) == [split]


def test_with_hand_offs_turned_off_every_worker_decodes():
    assert splits(run((OUTPUTS, 60), disagg="never")) == [(0, 4)]


def test_it_adds_devices_up_to_the_bound_and_gives_them_back_after_a_calm():
    outcome = run((PROMPTS, 100), (TRICKLE, 600), prefill=1, decode=1, max_devices=4)
    assert max(map(sum, splits(outcome))) == 4 and splits(outcome)[-1] == (1, 1)
    assert outcome.changes[-1].at_s > 400
    assert 2 < outcome.device_seconds / outcome.summary.duration_s < 4


def test_when_new_workers_cannot_join_it_splits_those_that_it_has(monkeypatch):
    def fail(controller, member):
        controller._remove(member.id)
        controller._cluster.publish()

    monkeypatch.setattr(VirtualController, "_open", fail)
    grown, *later = splits(run(((800, 320, 2.8), 120), start_s=3, prefill=1, decode=3, max_devices=16))
    assert sum(grown) > 4 and later == [(2, 2)]


def test_between_pools_of_different_sizes_a_change_is_a_restart_within_the_devices():
    def outcome(start_s):
        return run((PROMPTS, 150), start_s=start_s, prefill=1, decode=5, prefill_tensor_parallel_size=2)

    quick, slow = outcome(1), outcome(60)
    assert splits(quick) == [(3, 1)] and quick.devices == 7
    assert slow.summary.ttft_ms.mean > quick.summary.ttft_ms.mean + 10_000
    assert slow.device_seconds <= 7 * slow.summary.duration_s + 1


def test_between_pools_of_one_size_a_change_starts_nothing():
    quick, slow = (run((PROMPTS, 60), start_s=start_s, tensor_parallel_size=2) for start_s in (1, 600))
    assert splits(quick) == [(3, 1)] and quick == slow


def test_sizes_outside_new_bounds_are_corrected_before_any_worker_has_reported():
    members = [Member(f"w{index}", "decode", "ready") for index in range(6)]
    planner = Planner(ServeConfig(model="m", planner=True, prefill=2, decode=2, min_prefill=2), lambda: 0.0)
    assert planner.observe([(member, Status()) for member in members]) == (2, 2)


def test_a_restart_does_not_disturb_the_measured_demand():
    gauge = Gauge()
    for second in range(21):
        pid, age = (1, 1000 + second) if second < 15 else (2, second - 15)
        work = Work(first_tokens=10 * age, first_token_s=3.0 * age, prompt_s=0.5 * age)
        gauge.read(second, [(Member("w0", "decode", "ready", pid=pid), Status(total_blocks=8, work=work))])
    demand = gauge.demand(20)
    assert (demand.prompts, demand.prompt_s, demand.ttft_s) == pytest.approx((0.5 * 19 / 20, 0.05, 0.3))
    assert gauge.demand(21) is None


def test_a_workers_ranks_add_up_in_traffic_and_average_in_busy_time():
    def demand(ranks):
        gauge, further = Gauge(), ["b"] * (ranks - 1)
        prefill, decode = (Member(it, it, "ready", further_addresses=further) for it in ("prefill", "decode"))
        for at in range(21):
            work = Work(10 * at, 3.0 * at, 100 * at, 2.0 * at, 0.5 * at, 40 * at, 0.8 * at, 20.0 * at)
            rank = Status(2, total_blocks=8, max_running=4, work=work, shortest_step_s=0.01)
            queued = Status(total_blocks=8, backlog_tokens=100 * at, prefill=Sample(1000, 1))
            gauge.read(at, [(prefill, sum_of([queued] * ranks)), (decode, sum_of([rank] * ranks))])
        return gauge.demand(20)

    one = demand(1)
    assert astuple(demand(2)) == pytest.approx(astuple(replace(one, tokens_per_s=200)))
    assert (one.prompts, one.streams, one.room, one.tokens_per_s) == pytest.approx((0.6, 0.4, 0.2, 100))


@pytest.mark.parametrize(("max_devices", "load_s", "waits_s"), [(4, 0, 10), (4, 600, 600), (8, 600, 10)])
def test_where_a_change_of_role_is_a_restart_no_worker_is_given_up_for_a_short_shift(max_devices, load_s, waits_s):
    config = ServeConfig(model="m", engine="vllm", planner=True, prefill=1, decode=3, max_devices=max_devices)
    members = [Member(f"w{index}", "decode" if index else "prefill", "ready") for index in range(4)]
    at = 0
    planner = Planner(config.model_copy(update={"disagg": "always"}), lambda: at)
    while True:
        work = Work(first_tokens=10 * at, first_token_s=50.0 * at, prompt_s=0.7 * at)
        if sizes := planner.observe([(member, Status(total_blocks=8, work=work)) for member in members], load_s):
            break
        at += 1
        assert at < 1000
    assert at == 40 + waits_s and sizes.prefill > 1
