import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.run import simulate
from tests.simulation.scenario import speculates
from tests.support.paths import ROOT

PHASES = ["on the wire", "compiling", "queued", "prefilling", "prefilling remotely", "transferring", "confirming"]
PHASES += ["decoding", "suspended", "waiting for its grammar", "with no worker", "loading", "pulling"]
PATHS = {
    "": [
        "a cancel freed both pools in time",
        "a grammar's mask waits for the step before",
        "a step ends after its request",
        "two steps in flight",
        "a mask is late for its step",
        "a slow grammar sits out",
        "a request of the crowd",
        "a state is saved",
        "a state comes from the cache",
        "a window has let go of blocks",
        "an import fills the cache at its marks",
        "a full queue takes a flow under its share",
        "steps that flows share",
        "steps of a request that waiting has raised",
        "steps of a suspect alone",
        "steps while a preempted import's reads go on",
        "steps while a request is suspended",
        "a read ends after it was given up",
        "a request waits for a worker",
        "a step outlasts the timeout",
        "a worker ran on after it was declared lost",
        "an index needs a new snapshot",
        "preemption",
        "a block is evicted during its copy",
        "a queued request moves",
        "handed over and finished",
        "steps during a fetch",
        "seeds with no fault",
        "steps while a request waits for its prefix owner",
        "steps with both sides full",
        "tokens of an attempt that was given up",
    ],
    "cancel: ": PHASES,
    "pause: ": PHASES,
    "prefix hit: ": ["device", "host", "disk", "peer"],
    "disk: ": ["a file is a miss", "a file makes room", "a write fails", "files from an earlier run"],
    "pull: ": [
        *("confirmed", "confirmation refused", "lease expired", "connection broke", "peer silent", "read failed"),
        *("nothing to give", "taken back", "its donor dies during a read"),
    ],
    "drain: ": ["finished", "timed out"],
    "role change: ": ["to prefill", "to decode", "with requests left"],
    "restart: ": ["worker", "frontend"],
    "end: ": [
        *("finished", "cancelled", "died with its frontend", "failed by its grammar", "no worker could take over"),
        *("out of tries", "stopped as poison", "refused with 429", "refused with 503"),
    ],
    "fault: ": [
        *("lost message", "late message", "repeated message", "late read", "failed read", "late copy", "late disk"),
        *("broken frontend connection", "broken worker connection", "worker crash", "frontend crash"),
        *(f"{length} {who} freeze" for length in ("short", "long") for who in ("worker", "frontend", "controller")),
    ],
    "hand-off: ": [
        *("confirmed", "confirmation refused", "lease expired", "connection broke", "peer silent", "read failed"),
        *("offers out of order", "not greeted", "no token to bring"),
    ],
    "migrated and finished: ": ["in mid-stream", "with a grammar", "with scores", "on a prefill worker"],
}
# The seeds with a random policy reach all of these, so tuning the real one cannot lose any.
DRAFT_PATHS = {
    "": ["preemption", "handed over and finished", "migrated and finished: with a grammar"],
    "drafts: ": [
        *("all accepted", "some accepted", "none accepted", "from the runner", "in a window", "in the last free block"),
        *("behind other drafts", "behind a token in flight", "a prompt follows them", "the next step moves back"),
        *("accepted under a grammar", "a grammar stops short", "their mask is late", "their request has ended"),
        *("their request is suspended", "accepted past a stop token", "rejected in a full block", "after a migration"),
        *("they overflow", "they overflow before another step"),
    ],
    "prefix hit: ": ["device", "host", "disk", "peer"],
}
INPUT_PATHS = {
    "": ["preemption", "handed over and finished", "steps while a request waits for its inputs"],
    "adapters: ": ["several in a step", "a slot is closed", "a load fails"],
    "images: ": [
        *("a chunk ends inside one", "a chunk begins inside one that is whole"),
        *("embeddings from the cache", "an encoding fails", "an encoding is stopped"),
    ],
    "hand-off: ": ["confirmed", "no adapter", "no embeddings"],
    "migrated and finished: ": ["in mid-stream"],
    "prefix hit: ": ["device", "host", "disk", "peer"],
}
VLLM_PHASES = ["queued", "prefilling", "prefilling remotely", "transferring", "confirming", "decoding"]
VLLM_PATHS = {
    "": ["a cancel freed both pools in time", "prefix hit: device", "role change: by a restart", "seeds with no fault"],
    "cancel: ": VLLM_PHASES,
    "pause: ": VLLM_PHASES,
    "drain: ": ["finished", "timed out"],
    "end: ": ["finished", "failed by its grammar", "refused by vLLM", "stopped as poison"],
    "fault: ": ["lost Step", "lost Release", "lost Use", "vLLM crash", "vLLM freeze", "vLLM stall"],
    "hand-off: ": [
        *("confirmed", "confirmation refused", "lease expired", "connection broke", "peer silent", "load failed"),
        *("offers out of order", "not greeted", "refused by vLLM"),
    ],
    "migrated and finished: ": ["in mid-stream", "with a grammar", "with scores", "on a prefill worker"],
    "vLLM: ": [
        *("a block is cached twice", "hits are announced again", "preemption", "a worker with two ranks"),
        *("a job goes on from its grammar", "a job goes on from its output", "a stall ends its worker"),
        *("a load ends after its abort", "a load reads a block that was freed"),
        *("a suspect waits for aborts", "turns of a suspect alone"),
        *("an abort comes too late", "an abort comes too late for a lease"),
        *(f"aborts a job that is {state}" for state in ("compiling", "waiting", "loading", "running")),
    ],
}
VLLM_INPUT_PATHS = {
    "vLLM: ": [
        *("aborts a job that the front prepares", "an adapter's files are removed"),
        *("a node cannot place an adapter", "cannot load an adapter"),
    ]
}


def trace_of(seed):
    lines = []
    simulate(seed, lines.append)
    return lines


@pytest.mark.parametrize(
    ("seeds", "wanted"),
    [
        ([*range(300), 470, 731], PATHS),
        ([*filter(speculates, range(400)), 714, 733, 1173, 1198], DRAFT_PATHS),
        ([*range(2040, 2110), 2118], INPUT_PATHS),
        ([*range(780, 880), 897, 956], VLLM_PATHS),
        (range(2950, 2980), VLLM_INPUT_PATHS),
    ],
    ids=["native", "drafts", "adapters and images", "vLLM", "vLLM with adapters and images"],
)
def test_every_promise_holds_under_faults_that_reach_every_path(seeds, wanted):
    counts = sum(map(simulate, seeds), Counter())
    assert [group + path for group, paths in wanted.items() for path in paths if not counts[group + path]] == []


def test_a_seed_gives_the_same_run_again_whether_or_not_it_is_traced():
    for seed in (*range(12), 303, 304, *range(750, 754)):
        first, second = [], []
        assert simulate(seed, first.append) == simulate(seed, second.append) == simulate(seed)
        assert first == second


def test_a_seed_gives_the_same_run_in_another_process():
    seeds = [*range(12, 24), 308, 309, *range(754, 758)]
    script = f"from tests.simulation.run import simulate\nfor seed in {seeds}: simulate(seed, print)"
    environment = os.environ | {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    root = ROOT
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment, text=True)
    assert printed.splitlines() == [line for seed in seeds for line in trace_of(seed)]
