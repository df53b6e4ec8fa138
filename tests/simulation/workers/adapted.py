"""A data-parallel rank of a vLLM worker: the real `Adapter`, what `AdapterLoop` does for it, and its links to vLLM."""

import msgspec

from kvrelay.core.protocol.membership import Limits
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.output_publisher import OutputPublisher
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import Adapter
from kvrelay.workers.vllm.adapter.loras import LoraStore
from tests.simulation.scenario import VOCABULARY
from tests.simulation.workers import adapted_books
from tests.simulation.workers.toy_front import ToyFront, ToyNodes
from tests.simulation.workers.toy_vllm import ToyVllm
from tests.simulation.workers.worker import Watched, Worker
from tests.simulation.world import ViolationError

_WATCH_S = 0.2  # A worker takes up to this long to see that its vLLM has died.
_PLUGIN_LINK_S = 0.001
_KEEP_LORAS_S = 0.05  # Far too short for a real step, so that files are removed and placed again.


def start_vllm_worker(cluster, seat, name):
    count = cluster.scenario.num_ranks[seat]
    inputs, ranks = cluster.scenario.inputs, []
    loras = LoraStore(inputs.slots if inputs else 0, count, _KEEP_LORAS_S, cluster.world.clock)
    nodes = ToyNodes(cluster, loras, ranks)
    ranks += (AdaptedWorker(cluster, seat, f"{name}-{rank}", rank, count, nodes) for rank in range(count))
    for rank in ranks:
        rank.ranks = ranks
        rank.engine.join([it.engine for it in ranks])
    cluster.world.counts["vLLM: a worker with two ranks"] += count == 2
    return ranks[0]


class AdaptedWorker(Worker):
    books = adapted_books

    def __init__(self, cluster, seat, name, rank, num_ranks, nodes):
        super().__init__(cluster, seat, name)
        scenario, config = cluster.scenario, cluster.scenario.config
        limits = Limits(scenario.max_model_len, VOCABULARY, config.block_size, takes_adapters=True, takes_images=True)
        ready = messages.Ready(rank, limits, scenario.num_blocks[seat], 1024, config.max_num_seqs, "cpu")
        role, identity = scenario.roles[seat], Identity({"engine": "toy"}, b"", ready.block_bytes)
        with self._seeded_leases():
            self.engine = Adapter(
                ready, num_ranks, role, identity, b"simulation", config.worker_timeout_s, self.world.clock, nodes.loras
            )
        self.engine.class_delay_s = scenario.patience_s
        self.publisher = OutputPublisher(self.engine)
        self.vllm = ToyVllm(cluster, self, rank)
        self.nodes, self._front = nodes, ToyFront(cluster, self)
        self.pool = self.vllm.pool
        self.request_ids = {}  # By job.
        self.has_lost_steps = False
        self.importer = self.engine._imports._importer
        self.importer.events = Watched(self._note_import)
        self.engine._imports.failures = Watched(self._note_fallback)
        self.engine.jobs.orders = Watched(self._note_order)
        self._busy_until = dict.fromkeys(("front", "to plug-in", "from plug-in"), 0.0)  # Each link keeps its order.

    def freeze(self, seconds):
        """Either the adapter's process or its whole machine."""
        super().freeze(seconds)
        if self.world.rng.random() < 0.5:
            for rank in self.ranks:
                if not rank.vllm.frozen:
                    rank.vllm.freeze(seconds)

    def lose_vllm(self):
        for rank in self.ranks:
            rank.vllm.alive = False
        self._cluster.controller.open_outage(self.ranks[0])
        self.after(_WATCH_S * self.world.rng.random(), self.die)

    def stall(self):
        """The length of a step that the adapter must not wait for."""
        seconds, began = self._scenario.step_timeout_s + 0.8, self.world.now
        fault = self.world.fault("vLLM stall", self.seat, seconds)

        def check(jobs):
            is_only_fault = all(it is fault or it.seat != self.seat for it in self.world.faults_since(began))
            if is_only_fault and jobs & self.engine.jobs.by_number.keys():
                raise ViolationError(f"hang: {self.name} outlives a step that is longer than --step-timeout-s")

        self.after(seconds - 0.01, check, set(self.engine.jobs.by_number))
        return seconds

    def hear(self, step):
        if self._cluster.faults.loses(self, step):
            self.has_lost_steps = True
        else:
            self._carry("from plug-in", _PLUGIN_LINK_S, self._hear, self.engine.take_step, _copy(step))

    def refuse(self, refusal):
        self._hear(self.engine.take_refusal, refusal)

    def _hear(self, take, message):
        self._calls.append((take, (message,)))  # Its socket takes it even while the process is frozen.
        self.do(self._wake)

    def _work(self):
        adapter, orders = self.engine, self.engine.jobs.orders
        adapter.schedule()
        if adapter.stalled_s > self._scenario.step_timeout_s:
            if not any(it.seat == self.seat for it in self.world.faults_since(self.world.now - adapter.stalled_s)):
                raise ViolationError(f"no cause: {self.name} takes its vLLM to have stalled")
            self.world.reach("vLLM: a stall ends its worker", self.name)
            self.die()
            return
        while orders:
            self._pass_on(_copy(orders.popleft()))
        self.nodes.follow_orders()
        self.publisher.send(self)
        if orders:
            self.publisher.due_at = 0.0
        self.world.counts["vLLM: turns of a suspect alone"] += adapter.isolation.suspect in adapter.jobs

    def _pass_on(self, order):
        self.world.log(self.name, f"-> {type(order).__name__} {order.job} of {self.request_ids[order.job]}")
        if isinstance(order, messages.ToFront):
            self._carry("front", self._scenario.front_s, self.vllm.do, self._front.take, order)
        elif not self._cluster.faults.loses(self, order):
            self._carry("to plug-in", _PLUGIN_LINK_S, self.vllm.do, self.vllm.take, order)

    def _carry(self, link, most_s, action, *args):
        now = self.world.now
        self._busy_until[link] = max(self._busy_until[link], now + most_s * self.world.rng.random()) + 1e-7
        self.world.after(self._busy_until[link] - now, action, *args)

    def _note_order(self, order):
        if order.job == self.engine.jobs.probe:
            self.request_ids[order.job] = "a probe"
            self.world.reach("vLLM: a suspect waits for aborts", self.name)
        elif isinstance(order, messages.Add):
            request = (sequence := self.engine.jobs.by_number[order.job].sequence).request
            self.request_ids[order.job] = request.id
            if sequence.num_output > len(request.output):
                self.world.reach(
                    f"vLLM: a job goes on from its {'grammar' if order.constraint else 'output'}", self.name
                )

    def _note_fallback(self, failure):
        sequence, reason = failure
        if reason.startswith("vLLM"):  # The `Importer` has the others among its events.
            error = str(self._scenario.truths[sequence.request.id].finish.error)
            is_refused = "refuses" in error or "adapter" in error
            self._note_failure(sequence.request.key, "vLLM refuses it" if is_refused else reason)


def _copy(message):
    """Through the real codec."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))
