from kvrelay.benchmarks.planner import TARGETS, TIMING, build_config, build_trace, report
from kvrelay.benchmarks.replay.sweep import evaluate, ranked, sweep


def test_on_a_shift_from_prompts_to_outputs_the_planner_beats_every_fixed_split():
    outcomes = ranked(list(sweep(build_trace("shift", seed=0), TIMING, TARGETS, build_config("auto"), None)))
    planned, *fixed = outcomes
    assert planned.planner and not planned.failures and sorted(it.prefill for it in fixed) == [0, 1, 2, 3]
    assert list(report([outcomes]))[-1].count(" +") == 2


def test_it_does_not_flap_between_splits_that_serve_a_steady_load_almost_alike():
    planned = evaluate(build_trace("steady-prompts", seed=0), TIMING, TARGETS, build_config("auto"))
    assert len(planned.changes) <= 2
