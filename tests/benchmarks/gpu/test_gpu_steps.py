"""One run of a GPU command shows every fault."""

from multiprocessing.connection import Connection

from kvrelay.benchmarks.gpu.steps import Steps
from kvrelay.benchmarks.gpu.workloads import Floors, SteadyDecode
from kvrelay.benchmarks.harness.load import Workload
from tests.benchmarks.gpu import gpu_faults


def test_the_parts_and_steps_after_a_failure_still_run(capfd):
    steps = Steps(None, limit_s=200)
    steps.run("start", gpu_faults.unstartable)
    steps.run("step", gpu_faults.faulty)
    assert steps.failures == ["start", "step: raises", "step: dies"]
    assert steps.results["step", "first"] != steps.results["step", "second"]
    assert "ZeroDivisionError" in capfd.readouterr().out


def test_a_part_that_hangs_is_killed_and_the_next_one_runs(monkeypatch):
    silences = iter([False, True])  # The part's name comes, and then nothing does.
    monkeypatch.setattr(Connection, "poll", lambda pipe, seconds: not next(silences, False))
    steps = Steps(None, limit_s=200)
    steps.run("step", gpu_faults.hanging)
    assert steps.failures == ["step: hangs"] and ("step", "later") in steps.results


def test_decode_is_timed_only_while_every_stream_runs():
    early, late = [0, 1, 10, 12, 14, 16], [10, 12, 14, 16, 17, 18]
    assert SteadyDecode.of([early, late]) == SteadyDecode(step_s=2, steps=3, generated=7)
    assert SteadyDecode.of([[0, 1], [2, 3]]) is None


def test_top_p_is_held_to_the_greedy_floor_and_a_step_to_its_matmuls_and_its_kv():
    floors = Floors({Workload(1, 2, 3): 5}, {(128, 128): 6}, kv_seconds_a_token=0.5)
    assert floors.of_burst(Workload(1, 2, 3, top_p=True)) == 5
    assert floors.of_step(128, 128, 100) == 56 and floors.of_step(32, 1, 100) is None
