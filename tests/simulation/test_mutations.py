"""With a safeguard taken out, some seed must fail, and for the reason that the safeguard is there."""

import random
from dataclasses import replace
from itertools import chain, filterfalse
from math import inf

import pytest
from msgspec import structs

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher, HashInputs
from kvrelay.kvtransfer.importer import Importer
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.fleet import Fleet
from kvrelay.router.worker_losses import Losses
from kvrelay.workers.engine import turn
from kvrelay.workers.engine.cache import handoff_blocks
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterSlots
from kvrelay.workers.engine.scheduling.admission import Admission
from kvrelay.workers.engine.scheduling.aging import Aging
from kvrelay.workers.engine.scheduling.queues import Queues
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.stream import Stream
from kvrelay.workers.engine.tiers.loads import Loads
from kvrelay.workers.engine.tiers.tier import Source
from kvrelay.workers.offload import file_format
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter import adapter
from kvrelay.workers.vllm.adapter.imports import Imports
from kvrelay.workers.vllm.adapter.jobs import Jobs
from kvrelay.workers.vllm.adapter.pool_mirror import PoolMirror
from kvrelay.workers.vllm.child.holds import Holds
from tests.simulation.run import simulate
from tests.simulation.scenario import Scenario, has_inputs, runs_vllm, speculates
from tests.simulation.workers.native import NativeWorker
from tests.simulation.world import ViolationError


def no_lease_confirmation(patch, of_pulls=False):
    read_ended = Importer.read_ended

    def trusting(self, read_id, error):
        read_ended(self, read_id, error)
        if self._outbox.to_peers and isinstance(self._outbox.to_peers[-1][1], wire.Confirm):
            peer, confirm = self._outbox.to_peers[-1]
            if (pull := self._imports.get(confirm.key)) and bool(pull.choose_targets) == of_pulls:
                self.receive(peer, wire.Confirmed(confirm.key, confirm.lease))

    patch.setattr(Importer, "read_ended", trusting)


def no_confirmation_of_a_pull(patch):
    no_lease_confirmation(patch, of_pulls=True)


def no_checksum(patch):
    patch.setattr(file_format, "is_intact", lambda *_: True)


def no_check_that_a_copied_block_was_not_evicted(patch):
    patch.setattr(Source, "is_intact", lambda *_: True)


def no_hold_on_the_targets_of_a_late_copy(patch):
    copy, ended = Loads._copy, Loads._copy_ended

    def letting_go(self):
        copy(self)
        if self._is_copying:
            for part in self._copies._open[self._copies.unsent[-1].id][0].args[0]:
                self._pool.release(part.blocks[:1])

    def holding_again(self, batch, *args):
        batch = [part for part in batch if not part.load.is_cancelled or self._free(part)]
        self._pool.retain([part.blocks[0] for part in batch])
        ended(self, batch, *args)

    patch.setattr(Loads, "_copy", letting_go)
    patch.setattr(Loads, "_copy_ended", holding_again)


def no_hold_on_timed_out_blocks(patch):
    """Only a hand-off that fails lets go early. A cancelled one still waits for its reads."""
    fail = Importer._fail

    def letting_go(self, pull, reason):
        for read_id, (owner, blocks) in self._reads.items():
            if owner is pull:
                self._pool.release(blocks)
                self._reads[read_id] = owner, []
        fail(self, pull, reason)

    patch.setattr(Importer, "_fail", letting_go)


def no_release_of_a_lease(patch):
    receive = Engine.receive
    patch.setattr(Engine, "receive", lambda self, by, it: isinstance(it, wire.Release) or receive(self, by, it))


def no_check_for_lost_tokens(patch):
    patch.setattr(Dispatcher, "_follows", lambda *_: True)


def no_new_snapshot(patch):
    patch.setattr(Fleet, "_resynchronise", lambda *_: None)


def no_bound_on_tries(patch):
    patch.setattr(Losses, "add", lambda *_: None)


def no_isolation_of_suspects(patch):
    patch.setattr("kvrelay.router.dispatch.shared_workers", lambda _: set())


def no_room_kept_for_a_large_prompt(patch):
    patch.setattr(Admission, "_left_by", lambda *_: inf)
    patch.setattr(Admission, "_choose_victims", lambda *_: [])


def no_rise_of_later_choices(patch):
    patch.setattr(Queues, "renumber_choices", lambda *_: None)


def no_rise_of_a_lower_class(patch):
    patch.setattr(Aging, "update", lambda *_: None)


def no_timeout_on_a_hand_off(patch):
    patch.setattr(Importer, "tick", lambda _: None)


def no_hold_on_blocks_in_flight(patch):
    remove = Scheduler.remove
    patch.setattr(Scheduler, "remove", lambda self, sequence: (remove(self, sequence), self.cache.free(sequence)))


def no_wait_for_the_last_token_before_a_mask(patch):
    def stale(scheduled):
        return {it.row: it.history() for it in scheduled.sequences if it.matcher}

    patch.setattr(turn, "_histories", stale)


def no_fresh_start_after_a_dropped_step(patch):
    patch.setattr(CacheManager, "can_rewind", True)


def no_new_blocks_after_a_saved_state(patch):
    def same_blocks(self, sequence, _):
        self.pool.retain(sequence.blocks.state[:1])
        return sequence.blocks.state

    patch.setattr(CacheManager, "_spare_state", same_blocks)


def no_check_that_an_extra_was_offered(patch):
    cache_extras = handoff_blocks.cache_extras
    patch.setattr(handoff_blocks, "cache_extras", lambda cache, sequence, _: cache_extras(cache, sequence, ()))


def no_order_in_a_handed_off_state(patch):
    read = NativeWorker.read

    def backwards(self, it):
        read(self, replace(it, remote=it.remote[::-1]) if it.group == len(self._scenario.groups.windows) else it)

    patch.setattr(NativeWorker, "read", backwards)


def no_hold_on_a_windows_oldest_block(patch):
    slide = CacheManager._slide

    def early(self, sequence, group, window):
        slide(self, sequence, group, window._replace(size=max(1, window.size - self.block_size)))

    patch.setattr(CacheManager, "_slide", early)


def caching_of_a_rejected_draft(patch):
    """The last token's position has the KV of the draft that it replaced."""
    settle = Scheduler.settle_lookahead

    def too_far(self, sequence, chunk, accepted):
        settle(self, sequence, chunk, accepted)
        if accepted < chunk.lookahead:
            self.cache.advance(sequence, len(sequence.tokens))
            sequence.num_computed = chunk.end + accepted

    patch.setattr(Scheduler, "settle_lookahead", too_far)


def no_slack(patch):
    decode_chunk = Sequence.decode_chunk
    patch.setattr(Sequence, "decode_chunk", lambda *args: structs.replace(decode_chunk(*args), slack=0))


def no_wait_for_true_positions(patch):
    histories = turn._histories

    def hasty(scheduled):
        return histories(scheduled) if any(it.matcher for it in scheduled.sequences) else {}

    patch.setattr(turn, "_histories", hasty)


def no_end_within_accepted_drafts(patch):
    take = Stream.take

    def to_the_last(self, tokens, *args):
        for token in tokens[:-1]:
            self.sequence.append(token.id)
        output = take(self, tokens[-1:], *args)
        output.position, output.tokens = output.position - len(tokens[:-1]), [*tokens[:-1], *output.tokens]
        return output

    patch.setattr(Stream, "take", to_the_last)


def use_without_confirmation(patch):
    loaded = Imports.loaded
    patch.setattr(Imports, "loaded", lambda self, job: (loaded(self, job), self._jobs.orders.append(messages.Use(job))))


def freeing_on_the_connectors_own_lease(patch):
    settle = Holds.settle

    def expiring(self, orders, has_ended):
        expired, self.seen = getattr(self, "seen", ()), set(self.leased)
        return settle(self, [*orders, *map(messages.Release, expired)], has_ended)

    patch.setattr(Holds, "settle", expiring)


def no_freeing_of_an_aborted_load(patch):
    settle = Holds.settle
    patch.setattr(Holds, "settle", lambda self, orders, _: settle(self, orders, lambda _: False))


def no_fresh_start_after_a_gap(patch):
    patch.setattr(adapter.Adapter, "_start_afresh", lambda _: None)


def no_gap_before_the_first_step(patch):
    follows_gap = adapter._follows_gap
    patch.setattr(adapter, "_follows_gap", lambda step, last: last and follows_gap(step, last))


def no_clearing_of_the_mirror_after_a_gap(patch):
    apply = PoolMirror.apply
    patch.setattr(PoolMirror, "apply", lambda self, it: isinstance(it, messages.Cleared) or apply(self, it))


def no_release_of_strays(patch):
    patch.setattr(Jobs, "release_strays", lambda *_: None)


def no_second_use(patch):
    loaded = Imports.loaded

    def once(self, job):
        if any(pull.job == job and pull.confirmed_at is None for pull in self.open.values()):
            loaded(self, job)

    patch.setattr(Imports, "loaded", once)


def no_watch_for_a_stall(patch):
    patch.setattr(adapter.Adapter, "stalled_s", 0.0)


def no_wait_for_aborts_before_a_suspect(patch):
    patch.setattr(Jobs, "are_all_over", property(lambda self: not self.by_number))


def no_isolation_across_ranks(patch):
    patch.setattr(adapter.Adapter, "join", lambda *_: None)


def first_seed_that_fails(seeds, symptom):
    for seed in seeds:
        try:
            simulate(seed)
        except ViolationError as error:
            if str(error).startswith(symptom):
                return seed
    return None


@pytest.mark.parametrize(
    ("mutate", "symptom"),
    [
        (no_lease_confirmation, "wrong KV"),
        (no_confirmation_of_a_pull, "wrong"),
        (no_checksum, "wrong"),
        (no_check_that_a_copied_block_was_not_evicted, "wrong"),
        (no_hold_on_the_targets_of_a_late_copy, "wrong"),
        (no_hold_on_timed_out_blocks, "wrong KV"),
        (no_hold_on_blocks_in_flight, "wrong KV"),
        (no_wait_for_the_last_token_before_a_mask, "wrong"),
        (no_fresh_start_after_a_dropped_step, "wrong state"),
        (no_new_blocks_after_a_saved_state, "wrong state"),
        (no_order_in_a_handed_off_state, "wrong state"),
        (no_check_that_an_extra_was_offered, "wrong"),
        (no_hold_on_a_windows_oldest_block, "wrong KV"),
        (no_release_of_a_lease, "slow cancel"),
        (no_check_for_lost_tokens, "wrong tokens"),
        (no_new_snapshot, "books"),
        (no_bound_on_tries, "poison"),
        (no_isolation_of_suspects, "innocent"),
        (no_room_kept_for_a_large_prompt, "starved"),
        (no_rise_of_later_choices, "starved"),
        (no_rise_of_a_lower_class, "starved"),
        (no_timeout_on_a_hand_off, "hang"),
    ],
)
def test_the_simulation_fails_with(mutate, symptom):
    seeds = filterfalse(runs_vllm, range(2000))
    if mutate is no_lease_confirmation:  # The others seldom show it, and take time.
        seeds = (seed for seed in seeds if Scenario(random.Random(seed)).is_about_leases)
    elif mutate in (no_confirmation_of_a_pull, no_checksum, no_hold_on_the_targets_of_a_late_copy):
        seeds = chain([556], (seed for seed in seeds if Scenario(random.Random(seed)).is_about_caches))
    elif symptom == "starved":
        seeds = (seed for seed in seeds if (it := Scenario(random.Random(seed))).crowd and it.step_s > 0.01)
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        seed = first_seed_that_fails(seeds, symptom)
    assert seed is not None
    simulate(seed)  # With the safeguard back, it passes.


@pytest.mark.parametrize(
    ("mutate", "symptom"),
    [
        (caching_of_a_rejected_draft, "wrong KV"),
        (no_slack, "wrong KV"),
        (no_wait_for_true_positions, "wrong"),
        (no_end_within_accepted_drafts, "wrong"),
    ],
)
def test_the_simulation_of_drafts_fails_with(mutate, symptom):
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        seed = first_seed_that_fails(filter(speculates, range(2000)), symptom)
    assert seed is not None
    simulate(seed)


def no_images_in_the_hashes(patch):
    chain = BlockHasher.chain

    def blind(self, parent, tokens, inputs, position):
        return chain(self, parent, tokens, HashInputs(inputs.cache_salt, inputs.adapter), position)

    patch.setattr(BlockHasher, "chain", blind)


def no_adapter_in_the_hashes(patch):
    root = BlockHasher._root
    patch.setattr(BlockHasher, "_root", lambda self, inputs: root(self, HashInputs(inputs.cache_salt)))


def no_wait_for_an_adapters_load(patch):
    patch.setattr(AdapterSlots, "is_loaded", lambda *_: True)


def no_hold_on_the_slot_of_a_step_in_flight(patch):
    idle = AdapterSlots._idle
    patch.setattr(AdapterSlots, "_idle", lambda self, users: (setattr(self, "_in_flight", ()), idle(self, users))[1])


@pytest.mark.parametrize(
    "mutate",
    [
        no_images_in_the_hashes,
        no_adapter_in_the_hashes,
        no_wait_for_an_adapters_load,
        no_hold_on_the_slot_of_a_step_in_flight,
    ],
)
def test_the_simulation_of_adapters_and_images_fails_with(mutate):
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        seed = first_seed_that_fails(filter(has_inputs, range(2400)), "wrong KV")
    assert seed is not None
    simulate(seed)


@pytest.mark.parametrize(
    ("mutate", "symptom", "likely_seed"),
    [
        (use_without_confirmation, "wrong KV", 801),
        (freeing_on_the_connectors_own_lease, "wrong KV", 757),
        (no_freeing_of_an_aborted_load, "slow cancel", 889),
        (no_fresh_start_after_a_gap, "wrong tokens", 750),
        (no_gap_before_the_first_step, "wrong tokens", 882),
        (no_clearing_of_the_mirror_after_a_gap, "books", 751),
        (no_release_of_strays, "books", 750),
        (no_second_use, "hang", 754),
        (no_watch_for_a_stall, "hang", 833),
        (no_wait_for_aborts_before_a_suspect, "innocent", 6909),
        (no_isolation_across_ranks, "innocent", 2755),
    ],
)
def test_the_simulation_of_vllm_fails_with(mutate, symptom, likely_seed):
    """`likely_seed` only saves the search."""
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        seed = first_seed_that_fails(chain([likely_seed], filter(runs_vllm, range(10_000))), symptom)
    assert seed is not None
    simulate(seed)
