"""The plug-in's side of its connection: numbers and sends the steps, and beats while there are none."""

import threading
import time
from collections.abc import Iterator

import msgspec
import zmq

from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.link import connect


class Reporter:
    def __init__(self, ready: messages.Ready) -> None:
        self.turns = 0
        self.load = messages.Load(free_blocks=ready.num_blocks)  # The last that was sent.
        self._rank = ready.rank
        self._number = 0
        self._lock = threading.Lock()  # For the socket and the number.
        self._link = connect(zmq.Context().socket(zmq.DEALER), messages.plugin_name(ready.rank))
        self._link.send(msgspec.msgpack.encode(ready))
        answer = messages.to_plugin.decode(self._link.recv())
        assert isinstance(answer, messages.Spellings)
        self.spellings = answer.tokens
        threading.Thread(target=self._beat, name="kvrelay beat", daemon=True).start()

    def send(self, step: messages.Step | None = None) -> None:
        with self._lock:
            step = step or messages.Step(self.load)
            self._number += 1
            step.rank, step.number, step.turns, self.load = self._rank, self._number, self.turns, step.load
            self._link.send(msgspec.msgpack.encode(step))

    def orders(self) -> Iterator[messages.ToPlugin]:
        with self._lock:
            frames = []
            while self._link.poll(0):
                frames.append(self._link.recv())
        return map(messages.to_plugin.decode, frames)

    def _beat(self) -> None:
        while True:
            time.sleep(messages.BEAT_S)
            self.send()
