"""Connects the adapters of a worker's data-parallel ranks to their sockets and to vLLM. One thread does it all."""

import threading
import time
from itertools import chain
from math import inf

import zmq

from kvrelay.core.protocol.membership import Limits
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.engine.output_publisher import OutputPublisher
from kvrelay.workers.loop.endpoint import LAST_WORDS_MS, Endpoint
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.adapter import Adapter
from kvrelay.workers.vllm.adapter.loras import LoraStore
from kvrelay.workers.vllm.hub import Hub
from kvrelay.workers.vllm.launch.nodes import Nodes

_SWEEP_EVERY_S = 1.0  # For adapters' files.


class AdapterLoop:
    def __init__(
        self,
        adapters: list[Adapter],
        loras: LoraStore,
        hub: Hub,
        nodes: Nodes,
        host: str,
        secret: bytes,
        limits: Limits,
        step_timeout_s: float,
        *,
        hands_off: bool,
    ) -> None:
        self._adapters = adapters
        for adapter in adapters:
            adapter.join(adapters)
        self._loras = loras
        self._sweep_at = 0.0
        self._hub = hub
        self._nodes = nodes
        self._step_timeout_s = step_timeout_s
        self._context, self._poller = hub.socket.context, zmq.Poller()
        self._poller.register(hub.socket, zmq.POLLIN)
        self._publishers = [OutputPublisher(adapter) for adapter in adapters]
        self._endpoints = [
            Endpoint(publisher, self._context, self._poller, host, secret, limits, hands_off=hands_off)
            for publisher in self._publishers
        ]
        self.addresses = [endpoint.address for endpoint in self._endpoints]
        # Other threads set these, and the loop sees them within a status's interval.
        self._stop_at = inf
        self._failure: str | None = None
        self._running = threading.Lock()

    def run(self) -> None:
        is_drained = False
        with self._running:
            try:
                while time.monotonic() < self._stop_at and not is_drained:
                    self._receive()
                    if self._failure:
                        raise GroupBrokenError(self._failure)
                    for rank, adapter in enumerate(self._adapters):
                        self._turn(rank, adapter)
                    if self._loras.num_slots:
                        self._order_loras()
                    is_drained = all(publisher.is_drained for publisher in self._publishers)
            finally:
                self._close_sockets(LAST_WORDS_MS if is_drained else 0)

    def close(self) -> None:
        """Ends `run` and waits for that. The sockets are then closed, even if it never ran."""
        self.drain(0)
        with self._running:
            self._close_sockets(0)

    def drain(self, timeout_s: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + timeout_s)

    def fail(self, cause: str) -> None:
        self._failure = cause

    def _close_sockets(self, linger_ms: int) -> None:
        for endpoint in self._endpoints:
            endpoint.close_links()
        self._context.destroy(linger=linger_ms)

    def _receive(self) -> None:
        due_at = min(publisher.due_at for publisher in self._publishers)
        ready = dict(self._poller.poll(max(0, int((due_at - time.monotonic()) * 1000) + 1)))
        for message in self._hub.receive() if self._hub.socket in ready else ():
            if isinstance(message, messages.Step):
                self._adapters[message.rank].take_step(message)
            elif isinstance(message, messages.Refused):
                self._adapters[message.rank].take_refusal(message)
        for endpoint in self._endpoints:
            endpoint.receive(ready)
        while self._nodes.answers:
            self._loras.take(self._nodes.answers.popleft())

    def _order_loras(self) -> None:
        if (now := time.monotonic()) >= self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY_S
            self._loras.keep_only(chain.from_iterable(adapter.wanted_loras() for adapter in self._adapters))
        while self._loras.orders:
            self._nodes.order(self._loras.orders.popleft())

    def _turn(self, rank: int, adapter: Adapter) -> None:
        publisher, orders = self._publishers[rank], adapter.jobs.orders
        if self._stop_at < inf and not publisher.is_draining:
            publisher.drain()
        adapter.schedule()
        if adapter.stalled_s > self._step_timeout_s:
            raise GroupBrokenError(f"vLLM has ended no step for --step-timeout-s ({self._step_timeout_s:g} s).")
        while orders:
            self._hub.send(rank, orders.popleft())
        publisher.send(self._endpoints[rank])
        if orders:  # A timeout or a closed connection has ended something.
            publisher.due_at = 0.0
