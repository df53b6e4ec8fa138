"""What an engine wants its worker to send, or to do on another thread."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from kvrelay.core.protocol.wire import Output
from kvrelay.kvtransfer.handoff import Outbox
from kvrelay.workers.engine.sequence import Sequence


@dataclass(slots=True)
class EngineOutbox(Outbox):
    outputs: defaultdict[bytes, list[Output]] = field(default_factory=lambda: defaultdict(list))
    arrived: list[str] = field(default_factory=list)  # Request ids, for the next status.
    matchers_wanted: deque[Sequence] = field(default_factory=deque)  # Each is answered with `matcher_made`.
    # Each matcher must take the token, if there is one, and compute its next mask. Answered with `matcher_advanced`.
    matchers_behind: deque[tuple[Sequence, int | None]] = field(default_factory=deque)
    matchers_unwanted: deque[Sequence] = field(default_factory=deque)  # These ended first, and need no answer.
