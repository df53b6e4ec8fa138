"""The real scheduler and speculator in virtual time, on a device whose speed the speculator is not told."""

import random
from types import SimpleNamespace

import pytest

from kvrelay.core.protocol.wire import Token
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.engine.step import SamplerOutput, StepResult
from tests.support.rig import Rig

SETTINGS = SpeculationSettings(most_rows=64)
HOST_GAP_S = 0.0003


def memory_bound(rows):
    return 0.01 * max(1, rows / 64)


def compute_bound(rows):
    return 0.01 * rows


def cpu(rows):
    return 0.0004 * rows + max(0.01, 0.0005 * rows)


class Device:
    """Writes each request's `replies`. Its own drafts are right with the chance `agreement`."""

    pool = range(4096)

    def __init__(self, seconds_of, settings=SETTINGS):
        self.seconds_of, self.agreement, self.replies, self.steps = seconds_of, 0.0, {}, []
        self._rng, self._free_at, self.rig = random.Random(0), 0.0, Rig()
        self.node = self.rig.add("decode", self, block_size=16, step_tokens=512, seqs=64, speculation=settings)
        self.node.engine.timeout_s = 1e9

    def forward(self, step):
        self.steps.append(step)
        self._draft_s = 0.001 * max(0 if chunk.drafts else chunk.lookahead for chunk in step)
        rows = sum(chunk.num_rows for chunk in step)
        self._seconds = self.seconds_of(rows) * self._rng.lognormvariate(0, 0.05) + self._draft_s
        self._free_at = max(self._free_at, self.rig.now + HOST_GAP_S + 0.00003 * len(step)) + self._seconds

    def sample(self, step, histories):
        result = StepResult(tuple(map(self._outcome, step)), self._seconds, draft_seconds=self._draft_s)
        ends_at = self._free_at

        def wait():
            self.rig.now = ends_at
            return result

        return SimpleNamespace(wait=wait)

    def _outcome(self, chunk):
        coming, accepted = self.replies[chunk.request.id][chunk.num_output :] + [0] * 40, 0
        while accepted < chunk.lookahead and (
            chunk.drafts[accepted] == coming[accepted] if chunk.drafts else self._rng.random() < self.agreement
        ):
            accepted += 1
        return SamplerOutput(tuple(map(Token, coming[: accepted + 1])) if chunk.samples else ())

    def run(self, *replies, **params):
        """Each reply comes with its prediction. Returns the time that they took."""
        began, self.steps, names = self.rig.now, [], []
        for reply, prediction in replies:
            names.append(name := str(len(self.replies)))
            self.replies[name] = reply
            self.rig.submit(name, [1, 2], len(reply), prediction=prediction, **params)
        self.rig.run()
        assert [self.rig.tokens[name] for name in names] == [reply for reply, _ in replies]
        return self.rig.now - began

    def drafted(self, steps=slice(None), name=None):
        return sum(it.lookahead for step in self.steps[steps] for it in step if name in (None, it.request.id))


def edited(length=600, every=40):
    reply = list(range(10, 10 + length))
    return reply, [5 if index % every == every - 1 else token for index, token in enumerate(reply)]


def unguessable(seed=0, length=400):
    """From so few tokens that short matches are common."""
    return random.Random(seed).choices(range(10, 40), k=length), []


def speedup(seconds_of, *replies):
    return Device(seconds_of, None).run(*replies) / Device(seconds_of).run(*replies)


def test_an_edit_is_several_times_as_fast():
    assert speedup(memory_bound, edited()) > 8
    assert speedup(cpu, edited()) > 4


@pytest.mark.parametrize("seconds_of", [memory_bound, cpu, compute_bound])
@pytest.mark.parametrize("streams", [1, 16, 48])
def test_unguessable_text_keeps_its_speed(seconds_of, streams):
    assert speedup(seconds_of, *map(unguessable, range(streams))) > 0.97


def test_drafts_stop_where_rows_turn_out_dear_and_come_back_when_they_are_cheap():
    device = Device(compute_bound)
    first, _, third = (device.run(edited(every=10)) for _ in range(3))
    assert third < first and third < 1.03 * Device(compute_bound, None).run(edited(every=10))
    assert len(device.steps) > 450
    device.seconds_of = memory_bound
    for _ in range(12):
        device.run(edited(every=10))
    assert len(device.steps) < 250


def test_drafts_stop_in_a_full_batch_and_come_back_as_it_empties():
    device = Device(memory_bound)
    device.run(edited(), *(unguessable(seed, 100) for seed in range(63)))
    assert not device.drafted(slice(99)) and len(device.steps) < 160


def test_each_request_gets_its_own_length():
    device = Device(memory_bound)
    device.run(edited(), unguessable())
    assert device.drafted(slice(30), "0") > 10 * device.drafted(slice(30), "1")


def test_one_good_guesser_does_not_slow_a_busy_device_for_the_others():
    others = [unguessable(seed, 200) for seed in range(15)]
    assert speedup(cpu, edited(200), *others) > 0.97


def test_the_bound_holds():
    device = Device(memory_bound, SpeculationSettings.for_batch(64, 512, 3))
    device.run(edited())
    assert max(step[0].lookahead for step in device.steps) == 3


def test_a_draft_model_that_fails_is_seldom_asked_and_is_used_again_when_it_succeeds():
    device = Device(cpu, SETTINGS._replace(has_model=True))
    device.replies["a"] = list(range(10, 2010))
    device.rig.submit("a", [1, 2], 2000)
    device.rig.run(until=lambda: len(device.steps) == 500)
    assert device.drafted(slice(100, None)) < 60
    device.agreement = 0.9
    device.rig.run()
    assert len(device.steps) < 500 + 1500 / 3 and any(step[0].slack for step in device.steps)


@pytest.mark.parametrize(("seconds_of", "streams", "least"), [(compute_bound, 1, 0.97), (memory_bound, 24, 1.4)])
def test_a_wrong_first_guess_at_the_cost_of_rows_does_not_last(seconds_of, streams, least):
    """A steady acceptance would give equal steps, from which nothing is learnt."""
    device, replies = Device(seconds_of, SETTINGS._replace(has_model=True)), [(list(range(10, 610)), [])] * streams
    device.agreement = 0.75
    assert Device(seconds_of, None).run(*replies) / device.run(*replies) > least


def test_a_copy_with_no_edits_is_overlapped():
    device = Device(memory_bound)
    device.run(edited(3000, every=10**6))
    assert all(step[0].slack and step[0].lookahead for step in device.steps[-40:-2])


def test_among_other_requests_a_seeded_one_has_no_drafts_in_16_bits():
    device = Device(memory_bound, SETTINGS._replace(shape_changes_bits=True))
    device.run(edited(), edited(), is_seeded=True)
    assert not device.drafted()
    device.run(edited(), is_seeded=True)
    assert len(device.steps) < 100
