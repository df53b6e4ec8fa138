"""Brings a vLLM worker up: starts vLLM on its nodes, waits until every scheduler has reported, and then serves."""

import threading
import time

from kvrelay.core.errors import StartupError
from kvrelay.core.grammars import spellings_of
from kvrelay.core.process.background import start_thread
from kvrelay.core.protocol import sockets
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.startup import interface
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import TRANSPORT, Adapter
from kvrelay.workers.vllm.adapter.loras import LoraStore
from kvrelay.workers.vllm.hub import Hub
from kvrelay.workers.vllm.launch.group import LOOK_EVERY_S
from kvrelay.workers.vllm.launch.images import image_obstacle
from kvrelay.workers.vllm.launch.nodes import Nodes
from kvrelay.workers.vllm.loop import AdapterLoop
from kvrelay.workers.vllm.rank import VllmRank


class VllmWorker(VllmRank):
    """The vLLM engine's `WorkerInterface`."""

    transport: Transport | None = None
    loop: AdapterLoop

    def __init__(self, setup: interface.WorkerSetup) -> None:
        super().__init__(setup)
        self.transport_name = TRANSPORT if setup.config.may_hand_off else None
        self._nodes = Nodes(setup)
        self._context = sockets.new_context()
        self._sharers = 1
        self._has_begun = False
        self._replicas: list[messages.Ready] = []  # By data-parallel rank.
        self._closing = threading.Event()
        self._watcher: threading.Thread | None = None

    @property
    def progress(self) -> str:
        return f"vLLM is {self._nodes.stage}" if self._has_begun and not self._replicas else ""

    def open_group(self, host: str, secret: bytes) -> str:
        return self._nodes.open(secret)

    def check_room(self, sharers: int) -> None:
        """vLLM checks its own room as it loads."""
        self._sharers = sharers

    def load(self) -> None:
        setup, nodes, self._has_begun = self._setup, self._nodes, True
        try:
            self._hub = Hub(self._context, nodes.gather(), nodes.key)
            nodes.launch(self._hub.address, f"model-{interface.config_digest(setup.checkpoint)}", self._sharers)
            spellings = spellings_of(Tokenizer(setup.find_tokenizer(), setup.config.trust_remote_code))
            self._replicas = self._wait_for_vllm(messages.Spellings(spellings))
        except BaseException:
            self.close()
            raise
        nodes.mark_serving()
        self.dtype_name = self._replicas[0].limits.kv_format["dtype"]

    def size_pool(self, sharers: int, untouched: int = 0) -> tuple[int, Limits]:
        """vLLM has sized its pools already."""
        smallest = min(self._replicas, key=lambda it: (it.limits.max_model_len, it.num_blocks))
        return smallest.num_blocks, smallest.limits

    def start(
        self, num_blocks: int, host: str, secret: bytes, shared: interface.SetIdentity = interface.NO_DISK
    ) -> None:
        setup, (_, limits) = self._setup, self.size_pool(1)
        config = setup.config
        fingerprint = interface.fingerprint(config, setup.checkpoint, self) | limits.kv_format
        identity = Identity(fingerprint | {"block size": str(limits.block_size)}, b"", self._replicas[0].block_bytes)
        hub, nodes, step_timeout_s, clock = self._hub, self._nodes, config.step_timeout_s, time.monotonic
        loras = LoraStore(config.lora_slots, nodes.count, 2 * step_timeout_s, clock)
        adapters = [
            Adapter(ready, len(self._replicas), setup.role, identity, secret, config.worker_timeout_s, clock, loras)
            for ready in self._replicas
        ]
        self.loop = AdapterLoop(
            adapters, loras, hub, nodes, host, secret, limits, step_timeout_s, hands_off=config.may_hand_off
        )
        self._watcher = start_thread("vllm watch", self._watch)

    def close(self) -> None:
        self._closing.set()
        if self._watcher:
            self._watcher.join()
            self.loop.close()
        self._nodes.close()
        self._context.destroy(linger=0)

    def _wait_for_vllm(self, spellings: messages.Spellings) -> list[messages.Ready]:
        """It has no time limit, since a large model takes half an hour."""
        replicas: dict[int, messages.Ready] = {}
        started: messages.Started | None = None
        while started is None or len(replicas) < self._nodes.num_replicas:
            self._hub.socket.poll(int(LOOK_EVERY_S * 1000))
            for message in self._hub.receive():
                if isinstance(message, messages.Started):
                    started = message
                elif isinstance(message, messages.Ready):
                    if message.device != self.device_name:
                        raise StartupError(
                            f"This vLLM runs on {message.device}, and the worker was to use {self.device_name}. "
                            "Name another build with --vllm-python, or another device with --device."
                        )
                    replicas[message.rank] = message
                    self._hub.send(message.rank, spellings)
            if problem := self._nodes.problem():
                raise StartupError(f"vLLM failed to start{problem}")
        if (obstacle := image_obstacle(self._setup)) is None and not started.takes_images:
            obstacle = "vLLM runs this model without its vision tower"
        for limits in (ready.limits for ready in replicas.values()):
            limits.kv_format = started.kv_format
            limits.takes_images, limits.image_obstacle = obstacle is None, obstacle or ""
        return [replicas[rank] for rank in sorted(replicas)]

    def _watch(self) -> None:
        while not self._closing.wait(LOOK_EVERY_S / 5):
            if problem := self._nodes.problem():
                self.loop.fail(f"vLLM failed{problem}")
                return
