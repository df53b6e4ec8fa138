"""The driver rank's view of vLLM on all of a worker's nodes."""

import secrets
import time
from collections import deque

from msgspec.structs import replace

from kvrelay.core.errors import StartupError
from kvrelay.core.ports import bind
from kvrelay.core.vllm.arguments import data_parallel_size
from kvrelay.workers.parallel.mailbox import Lost, Mailbox
from kvrelay.workers.startup.interface import WorkerSetup
from kvrelay.workers.vllm.launch import group
from kvrelay.workers.vllm.launch.command import Launch
from kvrelay.workers.vllm.launch.layout import divide
from kvrelay.workers.vllm.launch.lora_folders import LoraFolders
from kvrelay.workers.vllm.launch.process import VllmProcess
from kvrelay.workers.vllm.messages import Placed, PlaceLora, RemoveLora

_JOIN_TIMEOUT_S = 60  # A follower has made its imports before it is given the address.


class Nodes:
    """Call `open`, `gather` and `launch` in turn. One thread at a time may use it, apart from `order` and `answers`."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.key = secrets.token_bytes(32)  # Of the child's connections. It does not get the cluster's secret.
        self.num_replicas = data_parallel_size(setup.config.vllm_args_of(setup.role))
        self.count = 0  # Of the nodes, once they are launched.
        self.answers: deque[Placed] = deque()  # Each node gives one to each `PlaceLora`.
        self._setup = setup
        self._ranks = {0: group.Join(0, "", setup.host, setup.gpu)}
        self._mailbox: Mailbox[group.Message] | None = None
        self._process: VllmProcess | None = None
        self._loras: LoraFolders | None = None

    @property
    def stage(self) -> str:
        return self._process.log.stage if self._process else "starting"

    def open(self, secret: bytes) -> str:
        """Only if there are followers. Returns the address for them to join."""
        self._mailbox = Mailbox(self._setup.host, secret, self._setup.config.worker_timeout_s, group.decoder)
        return self._mailbox.address

    def gather(self) -> str:
        """Waits for the followers. Returns the host on which the adapter must listen for vLLM."""
        deadline, size = time.monotonic() + _JOIN_TIMEOUT_S, self._setup.shard.size
        while self._mailbox and len(self._ranks) < size:
            if isinstance(join := self._mailbox.receive(group.LOOK_EVERY_S), group.Join):
                self._ranks[join.rank] = join
                self._mailbox.connect(join.rank, join.address)
            elif time.monotonic() > deadline:
                raise StartupError(f"Not all of the worker's {size} ranks started within {_JOIN_TIMEOUT_S} s.")
        return self._setup.host if len({it.host for it in self._ranks.values()}) > 1 else "127.0.0.1"

    def launch(self, adapter_address: str, model_link: str, sharers: int) -> None:
        setup, host = self._setup, self._setup.host
        ranks = [self._ranks[rank] for rank in range(setup.shard.size)]
        parts = divide([it.host for it in ranks], len(ranks) // self.num_replicas)
        with bind(host, 0) as first, bind(host, 0) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        self.count = len(parts)
        common = Launch(0, self.count, [], sharers, adapter_address, self.key, model_link, host, ports)
        for index, part in enumerate(parts):
            launch = replace(common, node_rank=index, gpus=[ranks[rank].gpu for rank in part])
            if self._mailbox and index:
                self._mailbox.send(launch, part[0])
            else:
                self._process = group.start_vllm(setup, launch, host)
                self._loras = LoraFolders(self._process.folder, setup.find_adapter, self.answers.append)

    def order(self, order: PlaceLora | RemoveLora) -> None:
        assert self._loras is not None
        self._loras.take(order)
        if self._mailbox:
            self._mailbox.send(order)

    def mark_serving(self) -> None:
        assert self._process is not None
        self._process.mark_serving()
        if self._mailbox:
            self._mailbox.send(group.Serving())

    def problem(self) -> str | None:
        """Why vLLM cannot serve, if that is so. It ends a sentence that begins with "vLLM failed"."""
        while self._mailbox and (message := self._mailbox.receive(0)) is not None:
            match message:
                case group.Failed(host, cause):
                    return f" on {host}: {cause}"
                case Lost(rank):
                    return f": the worker's rank {rank} was lost"
                case Placed():
                    self.answers.append(message)
        problem = self._process.problem() if self._process else None
        return problem and f": {problem}"

    def close(self) -> None:
        if self._mailbox:
            self._mailbox.close()
            self._mailbox = None
        if self._loras:
            self._loras.close()
        if self._process:
            self._process.close()
