"""A `WireEngine` on one of vLLM's schedulers: messages and vLLM's steps in; messages and orders for vLLM out.

vLLM schedules, caches and samples. The adapter keeps each request's tokens, so it can give it to vLLM anew at any time.
"""

import logging
from bisect import insort
from collections.abc import Callable, Iterator
from itertools import chain

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Role
from kvrelay.kvtransfer.exporter import Exporter
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.outbox import EngineOutbox
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import STOP, Finish
from kvrelay.workers.engine.stream import Stream
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.gauges import Gauges
from kvrelay.workers.vllm.adapter.imports import Import, Imports
from kvrelay.workers.vllm.adapter.jobs import Job, Jobs
from kvrelay.workers.vllm.adapter.loras import LoraSlots, LoraStore, Placement
from kvrelay.workers.vllm.adapter.places import CLASS_DELAY_S, give_place, place_of
from kvrelay.workers.vllm.adapter.pool_mirror import PoolMirror
from kvrelay.workers.vllm.adapter.suspects import Isolation

logger = logging.getLogger(__name__)

TRANSPORT = "nixl"


def _follows_gap(step: messages.Step, last: messages.Step | None) -> bool:
    if last:
        return step.number != last.number + 1
    # The beats from before the adapter began are no loss, but a turn other than this step's own may be.
    return step.number > 1 and step.turns > (1 if step.seconds else 0)


def _lacks_adapter(request: wire.Request) -> Finish:
    assert request.adapter is not None
    return Finish("error", f"The adapter {request.adapter.name!r} could not be loaded. The server's log has the cause.")


class Adapter:
    def __init__(
        self,
        ready: messages.Ready,
        num_ranks: int,
        role: Role,
        identity: Identity,
        secret: bytes,
        timeout_s: float,
        clock: Callable[[], float],
        loras: LoraStore | None = None,
    ) -> None:
        self.outbox = EngineOutbox()
        self.clock = clock
        self.timeout_s = timeout_s
        self.block_size = ready.limits.block_size
        self.milestones = 0  # Counts the changes that routers should hear of at once.
        self.class_delay_s = CLASS_DELAY_S
        self.jobs = Jobs(ready, num_ranks, clock)
        self.isolation = Isolation(self.jobs, clock)
        self._hasher = BlockHasher(secret, self.block_size)
        self.pool = PoolMirror(ready.num_blocks, self._hasher)
        self._role = role
        self._exporter = Exporter(self.jobs, identity, self.outbox, timeout_s, clock)
        self._imports = Imports(self.jobs, identity, self.outbox, timeout_s, clock)
        self._gauges = Gauges(ready, self.jobs, self._imports, self.pool, clock)
        self._streams: dict[wire.RequestKey, Stream] = {}
        self._prefills: dict[wire.RequestKey, Sequence] = {}  # Prompts that are being computed for peers.
        self._queue: list[Sequence] = []  # Those that are with neither vLLM nor a peer yet, in order.
        self._loras = loras
        self._slots = LoraSlots(loras) if loras and loras.num_slots else None
        self._placing: dict[Sequence, Placement] = {}  # Those that join the queue once vLLM has their adapters' files.
        self._last: messages.Step | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._streams or self._prefills or self._exporter.has_leases)

    @property
    def stalled_s(self) -> float:
        """How long vLLM has had work, and has ended no step."""
        return self._gauges.stalled_s

    def join(self, ranks: "list[Adapter]") -> None:
        """Takes the adapters of all the worker's data-parallel ranks, which a request kills together."""
        self.isolation.ranks = [rank.isolation for rank in ranks]

    def streams(self) -> Iterator[Sequence]:
        return (stream.sequence for stream in self._streams.values())

    def queued(self) -> Iterator[Sequence]:
        jobs = (job.sequence for job in self.jobs.by_number.values() if job.sequence.source is None)
        return (sequence for sequence in chain(jobs, self._queue, self._placing) if sequence.started_at is None)

    def wanted_loras(self) -> Iterator[str]:
        sequences = chain(self.streams(), self._prefills.values())
        return (it.request.adapter.digest for it in sequences if it.request.adapter)

    def snapshot(self) -> wire.CacheEvents:
        return self.pool.snapshot()

    def receive(self, sender: bytes, message: wire.Message) -> None:
        """Handles a message from a frontend, or from a worker that wants a prompt computed."""
        match message:
            case wire.Submit(request, peer) if request.key not in self._streams:
                sequence = Sequence(request, sender, self.clock())
                # vLLM scores a prompt only where it computes it, and its connector loads only in a decode worker.
                if self._role == "decode" and not (sequence.unscored or request.isolated_tokens):
                    sequence.source = peer
                self._streams[request.key] = Stream(sequence, self._gauges.speeds.work, self.clock)
                self._take(sequence)
            case wire.Cancel(key) if key in self._streams:
                self._end(self._streams[key].sequence)
            case wire.Hello():
                self._exporter.greet(sender, message)
            case wire.Prefill(request, _) if self._exporter.open(sender, request.key, 0):
                self._prefills[request.key] = sequence = Sequence(request, sender, self.clock())
                self._take(sequence)
            case wire.Renew(key):
                self._exporter.renew(key)
            case wire.Confirm(key, lease):
                self._exporter.confirm(sender, key, lease)
            case wire.Release(key):
                self._end_export(key)

    def receive_from_peer(self, peer: wire.Peer, message: wire.Message) -> None:
        self._imports.receive(peer, message)
        self._follow_imports()

    def forget(self, connection: bytes) -> None:
        """Drops whatever was being done for the frontend or the decode worker at its other end."""
        for sequence in [sequence for sequence in self.streams() if sequence.owner == connection]:
            self._end(sequence)
        for key in self._exporter.forget(connection):
            self._end_export(key)

    def peer_lost(self, peer: wire.Peer) -> None:
        self._imports.peer_lost(peer)
        self._follow_imports()

    def tick(self) -> None:
        self._exporter.tick()
        self._imports.tick()
        self._follow_imports()

    def schedule(self) -> None:
        """Passes on what may begin. Call it after any event."""
        isolation, queue = self.isolation, self._queue
        if self._placing:
            self._follow_placements()
        self._gauges.skip_idle_time()
        isolation.choose(has_others=bool(queue or self.jobs.by_number or self._imports.open))
        if isolation.is_on:
            self._withdraw_all(but=isolation.suspect)
            self.jobs.confirm_aborts()
            if suspect := isolation.admit():
                self.jobs.add(suspect, exports=self._is_prefill(suspect))
            return
        if self.clock() < isolation.quiet_until:
            return
        # A local prompt may wait in vLLM's own queue, but must not pass an import or take the room that one counts on.
        while queue and (not (queue[0].source or self._imports.open) or self._gauges.has_room(queue[0])):
            if peer := (sequence := queue.pop(0)).source:
                self._imports.start(sequence, peer)
            else:
                self.jobs.add(sequence, exports=self._is_prefill(sequence))

    def take_step(self, step: messages.Step) -> None:
        last, self._last = self._last, step
        if _follows_gap(step, last):
            self._start_afresh()
        self.pool.num_free = step.load.free_blocks
        for event in step.events:
            self.pool.apply(event)
        self._gauges.take_step(step)
        self.milestones += bool(step.chunks)
        for number, _, end in step.chunks:
            if job := self.jobs.by_number.get(number):
                self._note_begun(job)
                job.sequence.num_computed = end
                if self._slots and (adapter := job.sequence.request.adapter):
                    self._slots.use(adapter.digest)
        for output in step.outputs:
            if job := self.jobs.answered(output.job):
                self._take_output(job, output)
        self.jobs.release_strays(step.load.leased)
        for number in step.load.loaded:
            self._imports.loaded(number)
        self._follow_imports()

    def take_refusal(self, refusal: messages.Refused) -> None:
        self.jobs.awaits_turn = False
        if job := self.jobs.answered(refusal.job):
            finish = Finish("error", f"vLLM refuses the request: {refusal.reason}", is_invalid=True)
            if refusal.lacks_adapter:
                finish = _lacks_adapter(job.sequence.request)
            self._take_output(job, messages.Generated(job.number, [], finish))
            self._follow_imports()

    def status(self) -> wire.Status:
        status = self._gauges.status([*self.streams(), *self._prefills.values()], [*self._queue, *self._placing])
        if self._slots:
            running = (job.sequence.request.adapter for job in self.jobs.by_number.values() if job.has_begun)
            status.adapters = self._slots.status(adapter.digest for adapter in running if adapter)
        return status

    def _take(self, sequence: Sequence) -> None:
        request = sequence.request
        self.milestones += 1
        self.outbox.arrived.append(request.id)
        hashes = self._hasher.unpack(request)
        sequence.expected_hit = self.pool.count_hits(hashes) * self.block_size
        others = (it for it in chain(self.streams(), self._prefills.values()) if it is not sequence)
        give_place(sequence, others, self._gauges.speeds.prefill.seconds_each, self.class_delay_s)
        if request.adapter:
            assert self._loras is not None
            self._placing[sequence] = self._loras.place(request.adapter)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.request.isolated_tokens > 0:
            self.isolation.waiting[sequence] = None
        else:
            insort(self._queue, sequence, key=place_of)

    def _follow_placements(self) -> None:
        for sequence, placement in list(self._placing.items()):
            if placement.state == "placed":
                del self._placing[sequence]
                self._enqueue(sequence)
            elif placement.state == "failed":
                self._fail(sequence, _lacks_adapter(sequence.request))

    def _fail(self, sequence: Sequence, finish: Finish) -> None:
        """Of one that has no job."""
        key = sequence.request.key
        if self._is_prefill(sequence):
            self._exporter.revoke(key, finish.error or "")
            del self._prefills[key]
            self._drop(sequence)
        else:
            self.outbox.outputs[sequence.owner].append(self._streams[key].output([], None, finish))
            self._end(sequence)

    def _is_prefill(self, sequence: Sequence) -> bool:
        return self._prefills.get(sequence.request.key) is sequence

    def _note_begun(self, job: Job) -> None:
        job.has_begun = True
        if job.sequence.started_at is None:
            job.sequence.started_at = self.clock() - (self._last.seconds if self._last else 0.0)

    def _take_output(self, job: Job, output: messages.Generated) -> None:
        sequence, report, finish = job.sequence, None, output.finish
        if finish:
            self.jobs.forget(job)
        if not job.has_output:
            job.has_output = True
            self._note_begun(job)
            if (pull := self._imports.open.get(sequence.request.key)) and pull.confirmed_at is None:
                self._imports.fail(sequence, "vLLM could not load the blocks" if finish else "vLLM loaded no blocks")
                return
            if output.hits and not pull:
                sequence.cached_tokens = min(sequence.cached_tokens, output.hits[0])
            if job.exports:
                self._export(job, output)
                return
            report = self._first_report(sequence, self._imports.close(sequence), output)
        stream = self._streams[sequence.request.key]
        result = stream.take(output.tokens, report)
        # A grammar that ends with the last token allowed has stopped, and only the plug-in knows of that.
        if finish and (not result.finish or (finish == STOP and len(result.tokens) == len(output.tokens))):
            result.finish, result.error, result.is_invalid = finish.reason, finish.error, finish.is_invalid
        self.outbox.outputs[sequence.owner].append(result)
        if result.finish:
            self._end(sequence)

    def _first_report(self, sequence: Sequence, pull: Import | None, output: messages.Generated) -> wire.Report | None:
        stream = self._streams[sequence.request.key]
        self.milestones += 1
        if pull is None:
            sequence.prompt_scores = output.prompt_scores or []
            return stream.report_local_prompt()
        assert pull.offer is not None and pull.confirmed_at is not None
        tokens, seconds = output.hits[1] if output.hits else 0, pull.confirmed_at - pull.offered_at
        report = stream.report_remote_prompt(pull.offer, pull.peer, TRANSPORT)
        report.transferred_tokens, report.transfer_ms, report.waited_for_kv = tokens, seconds * 1000, True
        self._gauges.add_transfer(tokens, seconds)
        return report

    def _export(self, job: Job, output: messages.Generated) -> None:
        sequence, key = job.sequence, job.sequence.request.key
        if output.ticket and output.tokens:
            prefill_ms = sequence.running_ms(self.clock())
            first = wire.FirstToken(output.tokens[0], sequence.cached_tokens, prefill_ms, ticket=output.ticket)
            self._exporter.offer(key, [job.number], first)
        else:
            self._exporter.revoke(key, (output.finish and output.finish.error) or "vLLM kept no blocks for it")
        del self._prefills[key]
        self._drop(sequence)

    def _follow_imports(self) -> None:
        while self._imports.failures:
            sequence, reason = self._imports.failures.popleft()
            about = {"request_id": sequence.request.id}
            logger.warning("A hand-off failed, so its prompt is computed here: %s", reason, extra=about)
            self._gauges.transfers.failed += 1
            self._withdraw(sequence)

    def _start_afresh(self) -> None:
        """What the lost steps held is not known: tokens, tickets, and changes to the cache."""
        logger.warning("Messages from vLLM were lost, so its requests go on from the tokens that have arrived.")
        self._withdraw_all()
        self.pool.apply(messages.Cleared())
        self.jobs.probe = None  # Its answer may have been among them.
        self.jobs.reports_hits = True  # So that the blocks which are still cached come to be known again.

    def _withdraw_all(self, but: Sequence | None = None) -> None:
        for sequence in self._imports.asked() + [job.sequence for job in self.jobs.by_number.values()]:
            if sequence is not but:
                self._withdraw(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        """It goes back to the queue, to be computed here."""
        self._imports.close(sequence)
        self.jobs.abort(sequence)
        sequence.source, sequence.num_computed = None, 0
        if sequence is not self.isolation.suspect:
            insort(self._queue, sequence, key=place_of)

    def _end(self, sequence: Sequence) -> None:
        del self._streams[sequence.request.key]
        self._imports.close(sequence)
        self._drop(sequence)

    def _end_export(self, key: wire.RequestKey) -> None:
        self._exporter.close(key)
        if sequence := self._prefills.pop(key, None):
            self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self.milestones += 1
        self.jobs.abort(sequence)
        self.isolation.discard(sequence)
        self._placing.pop(sequence, None)
        if sequence in self._queue:
            self._queue.remove(sequence)
