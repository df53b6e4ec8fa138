"""One worker's logic, with no I/O: messages and the results of steps, reads and copies in; more of those out.

The engine has no role of its own. A `Submit` from a frontend is decoded here, and a `Prefill` from a peer is computed
here and handed back. The decode side of such a hand-off is called an import, and the prefill side an export.
"""

import logging
from collections.abc import Callable, Iterator
from copy import copy
from heapq import merge

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.wire import Report, RequestKey, Token
from kvrelay.kvtransfer.exporter import Exporter
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.importer import Failed, FirstTokenArrived, Imported, Importer
from kvrelay.workers.engine.cache import handoff_blocks
from kvrelay.workers.engine.grammar_waits import GrammarWaits
from kvrelay.workers.engine.meter import Speeds
from kvrelay.workers.engine.outbox import EngineOutbox
from kvrelay.workers.engine.scheduling.queues import by_key
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings, Speculator
from kvrelay.workers.engine.step import Chunk, Finish, GrammarMatcher, SamplerOutput, Step, StepResult
from kvrelay.workers.engine.stream import Stream
from kvrelay.workers.engine.suspects import Isolation
from kvrelay.workers.engine.tiers.donor import Donor
from kvrelay.workers.engine.tiers.fetches import Fetches
from kvrelay.workers.engine.tiers.lower_tiers import LowerTiers, TierSizes

logger = logging.getLogger(__package__)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        identity: Identity,
        timeout_s: float,
        clock: Callable[[], float],
        sequence_type: type[Sequence] = Sequence,
        tier_sizes: TierSizes | None = None,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.block_size = scheduler.block_size
        self.outbox = EngineOutbox()
        self.clock = clock
        self.timeout_s = timeout_s
        self.block_bytes = identity.block_bytes  # Summed over the worker's ranks.
        self.milestones = 0  # Counts the changes that routers should hear of at once.
        self.step_began_at = 0.0  # Of the oldest step in flight.
        self._sequence_type = sequence_type
        self._speeds = Speeds(clock)
        self._transfers = wire.Transfers()
        self._transport = identity.fingerprint.get("transport")
        self._exporter = Exporter(scheduler.pool, identity, self.outbox, timeout_s, clock)
        self._importer = Importer(scheduler.pool, identity, self.outbox, timeout_s, clock)
        self._can_pull = bool(identity.endpoint)
        self.tiers = LowerTiers(scheduler.cache, tier_sizes, identity.block_bytes, clock) if tier_sizes else None
        self._donor = Donor(scheduler.cache, self.tiers, self._exporter, timeout_s, clock)
        self._fetches = Fetches(scheduler, self.tiers, self._importer, self._donor, identity.block_bytes, clock)
        self._streams: dict[RequestKey, Stream] = {}
        self._prefills: dict[RequestKey, Sequence] = {}  # Prompts that are being computed for peers.
        self._compiling: set[Sequence] = set()  # Their grammars compile. They are not in the scheduler yet.
        self._grammar_waits = GrammarWaits(scheduler, self._speeds.decode, self.outbox.matchers_behind)
        self.isolation = Isolation(scheduler, clock)
        self.speculator = Speculator(scheduler, speculation) if speculation else None

    @property
    def is_idle(self) -> bool:
        """It has no request, and no peer is reading its blocks, or is about to."""
        return not (self._streams or self._prefills or self._exporter.has_leases or self._donor.is_awaited())

    def streams(self) -> Iterator[Sequence]:
        return (stream.sequence for stream in self._streams.values())

    def queued(self) -> Iterator[Sequence]:
        waiting = merge(self.scheduler.waiting, self.scheduler.queues.waiting_imports, key=by_key)
        return (sequence for sequence in waiting if not (sequence.has_begun or sequence.prefix_owner))

    def snapshot(self) -> wire.CacheEvents:
        return self.pool.changes.snapshot(self.pool.keys(), *(self.tiers.keys() if self.tiers else ()))

    def receive(self, sender: bytes, message: wire.Message) -> None:
        """Handles a message from a frontend, or from a worker that wants blocks."""
        match message:
            case wire.Submit(request, prefill, plan) if request.key not in self._streams:
                sequence = self._sequence_type(request, sender, self.clock(), prefill, plan)
                if prefill:  # The donor is the prefill worker's, and may be this one.
                    sequence.plan, sequence.prefill_plan = wire.FetchPlan(token_s=plan.token_s), plan
                    sequence.may_load = plan.is_decoder  # Otherwise a load would only delay the prefill.
                self._streams[request.key] = Stream(sequence, self._speeds.work, self.clock)
                self._take(sequence)
            case wire.Cancel(key) if key in self._streams:
                self._end(self._streams[key].sequence)
            case wire.HandOver(key):
                self._donor.await_pull(sender, key, self._streams[key].sequence.hashes if key in self._streams else [])
                self.receive(sender, wire.Cancel(key))
            case wire.HandedOver(key):
                self._donor.stop_awaiting(key)
            case wire.Hello():
                self._exporter.greet(sender, message)
            case wire.Prefill(request, first_block, plan) if self._exporter.open(sender, request.key, first_block):
                self._take_prefill(self._sequence_type(request, sender, self.clock(), plan=plan))
            case wire.Pull():
                self._donor.serve(sender, message)
            case wire.Renew(key):
                self._exporter.renew(key)
            case wire.Confirm(key, lease):
                self._exporter.confirm(sender, key, lease)
            case wire.Release(key):
                self._exporter.close(key)
                self._end_export(key)

    def receive_from_peer(self, peer: wire.Peer, message: wire.Message) -> None:
        """Handles a message from a worker that this one has asked for blocks."""
        self._importer.receive(peer, message)
        self._follow_imports()

    def forget(self, connection: bytes) -> None:
        """Drops whatever was being done for the frontend or the decode worker at its other end."""
        for sequence in [sequence for sequence in self.streams() if sequence.owner == connection]:
            self._end(sequence)
        for key in self._exporter.forget(connection):
            self._end_export(key)
        self._donor.forget(connection)

    def peer_probed(self, peer: wire.Peer, endpoint: bytes) -> None:
        """Records the pool that a link probe reads, so that the transport lets go of it when the peer is lost."""
        self._importer.note_endpoint(peer, endpoint)

    def peer_lost(self, peer: wire.Peer) -> None:
        """The prompts that it was computing for this worker are computed here instead."""
        self._importer.forget(peer)
        self._follow_imports()

    def read_ended(self, read_id: int, error: str | None) -> None:
        self._importer.read_ended(read_id, error)
        self.scheduler.note_released()
        self._follow_imports()

    def copy_ended(self, copy_id: int, failed: list[int]) -> None:
        """`failed` are the indices of the files that could not be read or written."""
        assert self.tiers is not None
        self.tiers.copies.ended(copy_id, failed)
        self.scheduler.note_released()
        self.tiers.end_loads()

    def matcher_made(self, sequence: Sequence, matcher: GrammarMatcher | Finish) -> None:
        if sequence not in self._compiling:
            return
        if not isinstance(matcher, Finish):
            self._compiling.remove(sequence)
            sequence.matcher = matcher
            self._queue(sequence)
        else:
            self._refuse(sequence, matcher)

    def matcher_advanced(self, sequence: Sequence) -> None:
        if token := self._grammar_waits.tokens.get(sequence):
            stream = self._streams[sequence.request.key]
            self._emit(stream, (token,), stream.report_local_prompt())
        self._grammar_waits.end(sequence)

    def adapter_loaded(self, slot: int, error: str | None) -> None:
        self.milestones += 1
        for sequence in self.scheduler.adapters.end_load(slot, self.clock(), has_failed=error is not None):
            self._refuse(sequence, Finish("error", error))

    def image_encoded(self, embeddings: object | Finish) -> None:
        assert self.scheduler.images is not None
        self.milestones += 1
        for sequence in self.scheduler.images.end_encoding(embeddings, self.scheduler.running, self.clock()):
            assert isinstance(embeddings, Finish)
            self._refuse(sequence, embeddings)

    def tick(self) -> None:
        """Sends heartbeats and applies timeouts. Call it several times per timeout."""
        self._exporter.tick()
        self._importer.tick()
        self._follow_imports()
        self._donor.tick()
        self._fetches.tick()

    def start_imports(self) -> None:
        """Reserves blocks for the waiting imports, and only then asks their prefill workers to compute them."""
        scheduler, now = self.scheduler, self.clock()
        reserved = scheduler.reserve_imports(now)
        self._follow_preemptions()
        for sequence in reserved:
            assert sequence.source is not None
            request = replace(sequence.request, order=replace(sequence.request.order, age_s=now - sequence.key.arrival))
            request.prediction = []
            order = wire.Prefill(request, sequence.num_cached_blocks, sequence.prefill_plan)
            self._importer.prefill(sequence.source, order, handoff_blocks.reserve_targets(scheduler.cache, sequence))

    def start_step(self) -> Step:
        if self.isolation.holds_steps():
            return ()
        step = self.scheduler.schedule(self.clock())
        self._follow_preemptions()
        if step and len(self.scheduler.in_flight) == 1:
            self._note_step_began()
        return step

    def finish_step(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight. Outputs for sequences that have ended are dropped."""
        scheduler, waits = self.scheduler, self._grammar_waits
        seconds = (now := self.clock()) - self.step_began_at
        self.milestones += self._speeds.add_step(scheduler.in_flight[0], result, seconds, scheduler.share_in_use())
        if result.late_rows:
            waits.begin_for_late_masks(result.late_rows)
        if self.speculator:
            self.speculator.retry_overflows(result)
        for chunk, sequence, output in zip(*(scheduled := scheduler.update()), result.outcomes, strict=True):
            if sequence.num_computed < chunk.end:
                self.milestones += not sequence.blocks
                continue
            if output.scores:
                sequence.prompt_scores += output.scores
            if self._prefills and self._is_prefill(sequence):
                self._export(sequence, chunk, output)
            elif chunk.samples:
                stream = self._streams[sequence.request.key]
                if chunk.lookahead:
                    self._emit_verified(stream, chunk, output)
                elif output.finish:
                    self._finish(stream, output.finish, stream.report_local_prompt())
                elif not (sequence.matcher and waits.begin_if_slow(sequence, output.tokens[0])):
                    self._emit(stream, output.tokens, stream.report_local_prompt())
        if scheduler.in_flight:
            self._note_step_began()
        if self.speculator:
            self.speculator.note_step(scheduled, result, now)

    def status(self) -> wire.Status:
        scheduler, pool, speeds = self.scheduler, self.scheduler.pool, self._speeds
        backlog_tokens, wanted_blocks = scheduler.backlog()
        host, disk = self.tiers.status() if self.tiers else (None, None)
        return wire.Status(
            running=len(scheduler.running),
            waiting=scheduler.num_waiting + len(self._compiling) + len(self.isolation.waiting),
            total_blocks=pool.num_blocks,
            pinned_blocks=pool.num_pinned,
            cached_blocks=pool.num_cached,
            computed_tokens=scheduler.computed_tokens,
            preemptions=scheduler.preemptions,
            max_running=scheduler.max_num_seqs,
            wanted_blocks=wanted_blocks,
            backlog_tokens=backlog_tokens,
            prefill=speeds.prefill.sample(),
            decode=speeds.decode.sample(),
            link=speeds.link.sample(),
            event_number=pool.changes.event_number,
            transfers=copy(self._transfers),
            work=copy(speeds.work),
            shortest_step_s=speeds.shortest_step_s,
            bulk=speeds.bulk.sample(),
            block_bytes=self.block_bytes,
            host=host,
            disk=disk,
            pulls=self._fetches.status() if self._can_pull else None,
            flows=scheduler.shares.counts(),
            drafts=self.speculator.status() if self.speculator else {},
            adapters=scheduler.adapters.status(),
            images=scheduler.images.status(scheduler.running) if scheduler.images else None,
        )

    def _note_step_began(self) -> None:
        now = self.step_began_at = self.clock()
        for sequence in self.scheduler.in_flight[0].sequences:
            if sequence.started_at is None:
                sequence.started_at = now

    def _take_prefill(self, sequence: Sequence) -> None:
        # After a role change, two workers could deadlock, each with a pool full of imports that the other must compute.
        if any(not it.is_fetching for it in self.scheduler.importing):
            self._exporter.revoke(sequence.request.key, "the prefill worker is waiting for hand-offs of its own")
        else:
            sequence.max_length, sequence.limit = len(sequence.tokens) + 1, len(sequence.tokens)
            self._prefills[sequence.request.key] = sequence
            self._take(sequence)

    def _take(self, sequence: Sequence) -> None:
        self.milestones += 1
        self.outbox.arrived.append(sequence.request.id)
        if sequence.request.images and self.scheduler.images:
            self.scheduler.images.share_files(sequence.request)
        if sequence.request.params.grammar is None:
            self._queue(sequence)
        else:
            self._compiling.add(sequence)
            self.outbox.matchers_wanted.append(sequence)

    def _queue(self, sequence: Sequence) -> None:
        # No hand-off if there is no token to generate, or if a slow matcher would have to take it on this thread.
        if sequence.natural_finish() or (sequence.num_output and self._grammar_waits.is_slow(sequence)):
            sequence.source = None
        if sequence.request.isolated_tokens > 0:
            self.isolation.add(sequence)
        else:
            self.scheduler.add(sequence)

    def _is_prefill(self, sequence: Sequence) -> bool:
        return self._prefills.get(sequence.request.key) is sequence

    def _export(self, sequence: Sequence, chunk: Chunk, output: SamplerOutput) -> None:
        key = sequence.request.key
        blocks = handoff_blocks.finished_blocks(self.scheduler.cache, sequence, self._exporter.first_block(key))
        if not chunk.samples:
            self._exporter.offer(key, blocks)
        elif output.finish:
            self._refuse(sequence, output.finish)
        else:
            prefill_ms = sequence.running_ms(self.clock())
            first = wire.FirstToken(output.tokens[0], sequence.cached_tokens, prefill_ms, sequence.prompt_scores)
            first.fetched = sequence.fetched
            self._exporter.offer(key, blocks, first)
            self._end_prefill(key)

    def _refuse(self, sequence: Sequence, finish: Finish) -> None:
        """For a peer's prompt, the decode worker then computes it itself, and tells the frontend how it ends."""
        if self._is_prefill(sequence):
            self._exporter.revoke(sequence.request.key, finish.error or "it has no token to generate")
            self._end_prefill(sequence.request.key)
        else:
            self._finish(self._streams[sequence.request.key], finish)

    def _follow_preemptions(self) -> None:
        while self.scheduler.preempted:
            key = (sequence := self.scheduler.preempted.popleft()).request.key
            if self._is_prefill(sequence):
                self._exporter.revoke(key, "the prefill worker preempted it")
                self._end_prefill(key)
            elif self._importer.cancel(key):
                self._streams[key].report = None

    def _follow_imports(self) -> None:
        while self._importer.events:
            event = self._importer.events.popleft()
            if self._fetches.follow_pull(event) or (stream := self._streams.get(event.key)) is None:
                continue
            sequence = stream.sequence
            match event:
                case FirstTokenArrived(_, first, peer):
                    self._emit(stream, (first.token,), stream.report_remote_prompt(first, peer, self._transport))
                case Imported(_, num_read, unfilled):
                    report = stream.report_transfer()
                    tokens, seconds = report.transferred_tokens, report.transfer_ms / 1000
                    self._speeds.link.add(tokens, seconds)
                    self._transfers.done += 1
                    unused_share = -tokens % self.block_size / self.block_size  # Of the last block.
                    self._transfers.bytes += int((num_read - unused_share) * self.block_bytes)
                    self._transfers.seconds += seconds
                    self.milestones += 1
                    handoff_blocks.cache_extras(self.scheduler.cache, sequence, unfilled)
                    self.scheduler.finish_import(sequence)
                    self.outbox.outputs[sequence.owner].append(stream.output([], report))
                case Failed(key, reason):
                    about = {"request_id": key[0]}
                    logger.warning("A hand-off failed, so its prompt is computed here: %s", reason, extra=about)
                    self._transfers.failed += 1
                    stream.report = None
                    self.scheduler.abandon_import(sequence)

    def _emit(self, stream: Stream, tokens: tuple[Token, ...], report: Report | None) -> None:
        self.outbox.outputs[stream.sequence.owner].append(output := stream.take(tokens, report))
        if output.finish:
            self._end(stream.sequence)

    def _emit_verified(self, stream: Stream, chunk: Chunk, sampled: SamplerOutput) -> None:
        sequence, output = stream.sequence, stream.take(sampled.tokens, stream.report_local_prompt(), sampled.finish)
        self.outbox.outputs[sequence.owner].append(output)
        self.scheduler.settle_lookahead(sequence, chunk, accepted := max(0, len(output.tokens) - 1))
        if self.speculator:
            self.speculator.note_verified(sequence, chunk, accepted)
        if output.finish:
            self._end(sequence)

    def _finish(self, stream: Stream, finish: Finish, report: Report | None = None) -> None:
        """Ends a stream with no further token."""
        self.outbox.outputs[stream.sequence.owner].append(stream.output([], report, finish))
        self._end(stream.sequence)

    def _end(self, sequence: Sequence) -> None:
        del self._streams[sequence.request.key]
        self._importer.cancel(sequence.request.key)
        self._drop(sequence)

    def _end_export(self, key: RequestKey) -> None:
        self._donor.cancel(key)
        self._end_prefill(key)

    def _end_prefill(self, key: RequestKey) -> None:
        if sequence := self._prefills.pop(key, None):
            self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self.milestones += 1
        if sequence in self._compiling or self._grammar_waits.end(sequence):
            self._compiling.discard(sequence)
            self.outbox.matchers_unwanted.append(sequence)
        self.isolation.discard(sequence)
        if self.speculator:
            self.speculator.forget(sequence)
        if sequence.is_fetching:
            self._fetches.cancel(sequence)
        if sequence.queue is not None:
            self.scheduler.remove(sequence)
