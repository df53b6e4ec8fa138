"""vLLM's front, which prepares and refuses jobs, and the nodes that have the adapters' files."""

from itertools import chain

from kvrelay.workers.vllm import messages
from tests.simulation import scenario
from tests.simulation.workers.inputs import BROKEN_ADAPTER, BROKEN_IMAGE
from tests.simulation.world import ViolationError


class ToyFront:
    def __init__(self, cluster, worker):
        self._world, self._scenario, self._worker = cluster.world, cluster.scenario, worker
        self._preparing = {}

    def take(self, order):
        if isinstance(order, messages.Add) and (order.adapter or order.images):
            self._preparing[order.job] = order
            seconds = self._scenario.input_rng.uniform(0, self._scenario.inputs.seconds)
            self._worker.vllm.after(seconds, self._end_preparation, order.job)
        elif isinstance(order, messages.Add):
            self._add(order)
        elif add := self._preparing.pop(order.job, None):
            self._world.reach("vLLM: aborts a job that the front prepares", self._worker.name, add.job)
            self._worker.refuse(messages.Refused(add.job, add.rank, "it was aborted"))
        else:
            self._worker.vllm.take(order)

    def _end_preparation(self, job):
        if add := self._preparing.pop(job, None):
            self._add(add)

    def _add(self, add):
        is_refused = add.cache_salt == scenario.REFUSED_SALT or add.sampling.get("min_p") == scenario.REFUSED_MIN_P
        if add.adapter and add.adapter.digest == BROKEN_ADAPTER:
            self._world.reach("vLLM: cannot load an adapter", self._worker.name, add.job)
            self._worker.refuse(messages.Refused(add.job, add.rank, "", lacks_adapter=True))
        elif is_refused or any(image.digest == BROKEN_IMAGE for image in add.images):
            self._worker.refuse(messages.Refused(add.job, add.rank, "no"))
        else:
            self._worker.vllm.take(add)


class ToyNodes:
    """One for each rank. The broken adapter fails here about half of the time, and otherwise in the front."""

    def __init__(self, cluster, loras, ranks):
        self.loras = loras
        self._world, self._scenario, self._ranks = cluster.world, cluster.scenario, ranks
        self._placed = {}  # By digest: on how many nodes.

    def follow_orders(self):
        adapters, rng = [rank.engine for rank in self._ranks], self._scenario.input_rng
        self.loras.keep_only(chain.from_iterable(adapter.wanted_loras() for adapter in adapters))
        while self.loras.orders:
            if isinstance(order := self.loras.orders.popleft(), messages.RemoveLora):
                self._world.counts["vLLM: an adapter's files are removed"] += 1
                del self._placed[order.digest]
                continue
            self._placed[digest := order.adapter.digest] = 0
            for _ in self._ranks:
                answer = messages.Placed(digest, digest == BROKEN_ADAPTER and rng.random() < 0.4)
                self._world.after(rng.uniform(0, self._scenario.inputs.seconds), self._answer, answer)
        for job in chain.from_iterable(adapter.jobs.by_number.values() for adapter in adapters):
            if (adapter := job.sequence.request.adapter) and self._placed.get(adapter.digest) != len(self._ranks):
                raise ViolationError(f"job {job.number} names an adapter whose files a node lacks")

    def _answer(self, answer):
        self._placed[answer.digest] += not answer.has_failed
        self._world.counts["vLLM: a node cannot place an adapter"] += answer.has_failed
        self._ranks[0]._hear(self.loras.take, answer)
