"""What routers and the planner are told of steps that bring several tokens."""

import pytest

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.wire import Request, SamplingParams, Status, Token, Work
from kvrelay.deploy.autoscaling.demand import Gauge
from kvrelay.deploy.autoscaling.resizing import Sizes
from kvrelay.deploy.autoscaling.utilisation import pressure_of, utilisation_of
from kvrelay.workers.engine.meter import Speeds
from kvrelay.workers.engine.scheduling.scheduler import ScheduledStep
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Chunk, SamplerOutput, StepResult

REQUEST = Request("r", [1] * 100, SamplingParams(999))


def add_step(speeds, seconds, tokens, prompt=0, source="context", share=0.25):
    """A step in which each stream gets that many `tokens`."""
    chunks = [Chunk(REQUEST, 0, 100, 101, (1,), (), True, lookahead=it - 1, draft_source=source) for it in tokens]
    chunks += [Chunk(REQUEST, 0, 0, prompt, (), (), False)] if prompt else []
    outcomes = [SamplerOutput((Token(1),) * count) for count in tokens] + [SamplerOutput()] * bool(prompt)
    sequences = [Sequence(REQUEST, b"", 0.0) for _ in chunks]
    speeds.add_step(ScheduledStep(tuple(chunks), sequences), StepResult(tuple(outcomes)), seconds, share)


@pytest.fixture
def speeds():
    """It has run a step of 20 ms, with no drafts."""
    add_step(speeds := Speeds(lambda: 0.0), 0.02, [1])
    speeds.work = Work()
    return speeds


def demand_of(speeds, seconds):
    gauge, member = Gauge(), Member("w", "decode", "ready")
    for now, work in ((0, Work()), (seconds, speeds.work)):
        gauge.read(now, [(member, Status(1, 0, 100, max_running=4, work=work, shortest_step_s=speeds.shortest_step_s))])
    return gauge.demand(seconds)


def test_each_stream_counts_its_own_tokens_and_a_step_stays_a_step(speeds):
    add_step(speeds, 0.03, [1, 9, 2])
    assert (speeds.work.tokens, speeds.work.token_s) == (12, pytest.approx(0.09))
    assert (speeds.shortest_step_s, speeds.decode.seconds_each) == (0.02, pytest.approx(0.025))


def test_a_prompt_is_charged_what_it_adds_to_a_step_without_drafts(speeds):
    add_step(speeds, 0.08, [20])
    add_step(speeds, 0.05, [1], prompt=30)
    assert speeds.prefill.seconds_each == pytest.approx(0.001)


def test_a_replays_run_of_steps_counts_as_that_many(speeds):
    add_step(speeds, 0.1, [10, 10], source="")
    assert (speeds.work.steps, speeds.work.tokens, speeds.shortest_step_s) == (10, 20, pytest.approx(0.01))


def test_the_planner_does_not_take_one_fast_stream_for_a_full_worker(speeds):
    for _ in range(1500):
        add_step(speeds, 0.08, [16])
    demand, config = demand_of(speeds, 120), ServeConfig(model="m")
    assert (demand.itl_s, demand.tokens_per_s, demand.room) == pytest.approx((0.005, 200, 0.25))
    assert pressure_of(demand, config) < 0.1 and utilisation_of(demand, config, Sizes(0, 1)) < 0.3


def test_time_that_drafts_did_not_pay_for_is_demand(speeds):
    for _ in range(1500):
        add_step(speeds, 0.08, [2])
    demand = demand_of(speeds, 120)
    assert (demand.itl_s, demand.streams) == pytest.approx((0.04, 0.5))
