"""An engine and the `Ports` of its turn, with a model and a transport that take virtual time."""

from collections import deque
from copy import deepcopy

from kvrelay.kvtransfer import importer
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.turn import Turn
from tests.simulation.scenario import VOCABULARY
from tests.simulation.workers import drafting, inputs, native_books
from tests.simulation.workers.checked_kv import CheckedPool, CheckedRunner
from tests.simulation.workers.toy_tiers import ToyTiers
from tests.simulation.workers.worker import Watched, Worker
from tests.support.toy_model import make_matcher, toy_embeddings


def _describe(chunk):
    drafts = f" +{chunk.lookahead} {chunk.drafts} less {chunk.slack}" if chunk.lookahead or chunk.slack else ""
    return f"{chunk.request.key} {chunk.start}:{chunk.end}{drafts} in {chunk.tables}"


class NativeWorker(Worker):
    books = native_books

    def __init__(self, cluster, seat, name):
        super().__init__(cluster, seat, name)
        scenario = cluster.scenario
        config = scenario.config
        self._runner = CheckedRunner(scenario.num_blocks[seat], config.block_size, scenario.truths, scenario.groups)
        self.pool = CheckedPool(self._runner, scenario.contents)
        limits = config.max_num_seqs, config.max_num_batched_tokens
        extra = (scenario.inputs.slots, scenario.inputs.image_cache()) if scenario.inputs else ()
        scheduler = Scheduler(self.pool, scenario.hasher, *limits, scenario.groups, *extra)
        scheduler.cache.reply_interval = 2 * config.block_size  # Replies are short here.
        scheduler.queues.patience_s = scenario.patience_s
        block_bytes = importer._MAX_READ_BYTES // scenario.blocks_in_a_read
        identity = Identity({"transport": "toy"}, self.address.encode(), block_bytes)
        self.tiers = ToyTiers(cluster, self)
        self.copy = self.tiers.copy
        with self._seeded_leases():
            timeout_s, clock = config.worker_timeout_s, self.world.clock
            speculation = scenario.drafting and scenario.drafting.settings(config)
            self.engine = Engine(
                scheduler, identity, timeout_s, clock, tier_sizes=self.tiers.sizes, speculation=speculation
            )
        self.drafters = scenario.drafting.install(self.engine, scenario, VOCABULARY) if speculation else ()
        self.importer = self.engine._importer
        self.importer.events = Watched(self._note_import)
        self.turn = Turn(self.engine, self, async_scheduling=config.async_scheduling)
        self.publisher = self.turn.publisher
        self.scheduled_at = deque()  # Of the steps in flight.
        self._orders = deque()  # What the device has yet to finish, in order.
        self.reads = {}  # By id, those whose end the engine has not been told of.
        self._preemptions = 0

    def _work(self):
        self.turn.take()

    def _note_import(self, event):
        if event.key not in self.engine._fetches._open:
            super()._note_import(event)
        elif isinstance(event, importer.Imported):
            self.world.reach("pull: confirmed", self.name, event.key)
        else:
            self._note_failure(event.key, event.reason, "pull")

    def forget(self, endpoint):
        pass

    def load_adapter(self, load):
        """The slot is spoilt from the first moment, so that a step which reads it too early, or too late, shows."""
        self._runner.adapters[load.slot] = -1
        self.world.log(self.name, f"loads {load}")
        self.after(self._scenario.input_rng.uniform(0, self._scenario.inputs.seconds), self._end_load, load)

    def _end_load(self, load):
        if is_sound := load.adapter.digest != inputs.BROKEN_ADAPTER:
            self._runner.fill_slot(*load)
        self.world.counts["adapters: a load fails"] += not is_sound
        self._call_soon(self.engine.adapter_loaded, load.slot, None if is_sound else inputs.NOT_LOADED.error)

    def encode_image(self, image):
        self.world.counts["images: an encoding fails"] += (is_broken := image.digest == inputs.BROKEN_IMAGE)
        self._is_encoding_stopped = False
        delay = self._scenario.input_rng.uniform(0, self._scenario.inputs.seconds)
        self.after(delay, self._end_encoding, image, is_broken)

    def stop_encoding(self):
        self._is_encoding_stopped = self._scenario.input_rng.random() < 0.7  # Otherwise it is too late.

    def _end_encoding(self, image, is_broken):
        self.world.counts["images: an encoding is stopped"] += self._is_encoding_stopped
        has_failed = is_broken or self._is_encoding_stopped
        self._call_soon(self.engine.image_encoded, inputs.NOT_ENCODED if has_failed else toy_embeddings(image))

    def make_matcher(self, sequence):
        delay = self.world.rng.uniform(0, 3 * self._scenario.step_s)
        self.after(delay, self._call_soon, self.engine.matcher_made, sequence, make_matcher(sequence.request))

    def advance_matcher(self, sequence, token):
        self.world.reach("a mask is late for its step" if token is None else "a slow grammar sits out", self.name)
        delay = self.world.rng.uniform(0, 4 * self._scenario.step_s)
        self.after(delay, self._call_soon, self.engine.matcher_advanced, sequence)

    def drop_matcher(self, sequence):
        """It is always too late."""

    def forward(self, step):
        world, scheduler = self.world, self.engine.scheduler
        self.scheduled_at.append(world.now)
        if scheduler.preemptions > self._preemptions:
            self._preemptions = scheduler.preemptions
            world.reach("preemption", self.name)
        world.counts["steps while a request is suspended"] += bool(scheduler.queues.suspended)
        world.counts["steps while a preempted import's reads go on"] += bool(scheduler._admission.releasing)
        world.counts["steps that flows share"] += scheduler.shares.is_shared
        world.counts["steps of a request that waiting has raised"] += bool(scheduler._aging.turns)
        world.counts["steps of a suspect alone"] += scheduler._admission.isolated is not None
        if self.seat[0] == "p" and native_books.is_full(self):
            full = {worker.seat[0] for worker in self._cluster.live_workers() if native_books.is_full(worker)}
            world.counts["steps with both sides full"] += "d" in full
        world.counts["steps while a request waits for its prefix owner"] += any(
            it.prefix_owner for it in scheduler.waiting
        )
        for sequence in scheduler.in_flight[-1].sequences:
            world.counts["a window has let go of blocks"] += any(sequence.blocks.firsts)
            world.counts["a state is saved"] += bool(sequence.blocks.saved)
            world.counts["a state comes from the cache"] += bool(sequence.blocks.state and sequence.blocks.num_hit)
        world.counts["an import fills the cache at its marks"] += any(it.blocks.extras for it in scheduler.importing)
        world.counts["steps during a fetch"] += bool(self.engine._fetches._open)
        world.counts["two steps in flight"] += len(scheduler.in_flight) == 2
        if self._scenario.drafting:
            drafting.check_step(scheduler, self._scenario.config, world.counts)
        if self._scenario.inputs:
            inputs.check_step(scheduler, step, self._scenario.inputs, world.counts)
        if world.trace:
            world.log(self.name, "step " + "; ".join(map(_describe, step)))
        self._order(self.draw_seconds(), self._compute, step)

    def sample(self, step, histories):
        self.world.counts["a grammar's mask waits for the step before"] += any(
            chunk.row in histories and not chunk.tokens for chunk in step
        )
        self._order(self.draw_seconds(), self._conclude, step, deepcopy(histories))  # They must be right by now.

    def _order(self, seconds, action, *args):
        self._orders.append((seconds, action, args))
        if len(self._orders) == 1:
            self.after(seconds, self._carry_out)

    def _carry_out(self):
        _, action, args = self._orders.popleft()
        action(*args)
        if self._orders:
            self.after(self._orders[0][0], self._carry_out)

    def _compute(self, step):
        for chunk in step:
            if self.is_poisoned(chunk.request.id, chunk.end + chunk.lookahead):
                self.die()
                return
            self.pool.compute(chunk)

    def _conclude(self, step, histories):
        late_rows = frozenset(row for row in histories if self.world.rng.random() < 0.1)
        result = self._runner.conclude(step, histories, late_rows)
        if self._scenario.drafting:
            result = self._scenario.drafting.timed(step, drafting.with_overflows(step, result), self._scenario)
        self._call_soon(self._finish_step, result)

    def _finish_step(self, result):
        self.scheduled_at.popleft()
        sequences = self.engine.scheduler.in_flight[0].sequences
        self.world.counts["a step ends after its request"] += any(it.queue is None for it in sequences)
        if self._scenario.drafting:
            drafting.count_result(self.engine.scheduler, result, self.world.counts)
        self.engine.finish_step(result)

    def read(self, read):
        self.world.log(self.name, f"read {read.id} of {read.endpoint.decode()} {read.remote} into {read.local}")
        self.reads[read.id] = read
        pairs = list(zip(read.remote, read.local, strict=True))
        self.world.rng.shuffle(pairs)
        self._schedule_copy(read, self._cluster.workers[read.endpoint.decode()], pairs)

    def _schedule_copy(self, read, source, pairs):
        # The world's timer and not the process's: a device goes on copying into a frozen process.
        stall_s, fails = self._cluster.faults.meddle_with_copy(self)
        delay = stall_s + self._scenario.copy_s * self.world.rng.random()
        self.world.after(delay, self._copy, read, source, pairs, fails)

    def _copy(self, read, source, pairs, fails):
        if not self.alive:
            return
        if source.alive and source.frozen and self._scenario.reads_need_source:
            self.world.after(0.05, self._copy, read, source, pairs, fails)
            return
        remote, local = pairs.pop()
        is_pull = self.importer._reads[read.id][0].choose_targets is not None
        self.world.counts["pull: its donor dies during a read"] += is_pull and not source.alive
        fails = fails or not source.alive
        self.world.log(self.name, f"read {read.id} {'tears' if fails else 'fills'} block {local}")
        self.pool.overwrite(local, ["torn"] * len(self.pool.memory[local]) if fails else source.pool.memory[remote])
        if pairs and not fails:
            self._schedule_copy(read, source, pairs)
        else:
            self.do(self._call_soon, self._end_read, read, "the read failed" if fails else None)

    def _end_read(self, read, error):
        del self.reads[read.id]
        pull, _ = self.importer._reads[read.id]
        if self.importer._imports.get(pull.key) is not pull:
            self.world.reach("a read ends after it was given up", self.name, read.id)
        self.engine.read_ended(read.id, error)
