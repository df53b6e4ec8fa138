"""The embeddings of images, and the choice of the next image to encode.

An image is encoded only when some of its tokens must be computed, so one in a cached prefix costs nothing. One is
encoded at a time, beside the steps, and a prompt is computed up to its first image that is not ready.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from math import inf
from weakref import WeakValueDictionary

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import EncodedImage, Finish


@dataclass(slots=True)
class _Entry:
    embeddings: object
    num_tokens: int
    is_fresh: bool = True  # No prompt has been computed with it yet.


@dataclass(slots=True)
class _Encoding:
    image: wire.Image
    began_at: float
    is_abandoned: bool = False


class ImageCache:
    """It holds less than `capacity` tokens and one image more, so that an image of any size can be served."""

    def __init__(self, capacity: int, whole_tokens: int = 0) -> None:
        """If a model's image tokens all see each other, no chunk may end among them. `whole_tokens` is their most."""
        self.whole_tokens = whole_tokens
        self.wanted: deque[wire.Image] = deque()  # To be encoded. Each is answered with `end_encoding`.
        self.should_stop = False  # The encoder is to be told that nobody wants its image any more.
        self._capacity = capacity
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # By digest, the least recently used first.
        self._used = self._hits = 0
        self._encoding: _Encoding | None = None
        self._turns: dict[wire.Flow, float] = {}  # When each last had the encoder.
        self._counts = wire.Transfers()
        self._shared: WeakValueDictionary[tuple[bytes, int], wire.Image] = WeakValueDictionary()

    def share_files(self, request: wire.Request) -> None:
        """Each choice of a client's request brings a copy of its files, and one will do."""
        request.images = tuple(self._shared.setdefault((it.digest, it.start), it) for it in request.images)

    def prepare(self, sequences: list[Sequence], now: float) -> None:
        """Has the first missing image encoded, and lowers each `ready_until` to its own. The best one comes first."""
        prompts = [(it, _remaining(it)) for it in sequences]
        if not self._encoding and (image := self._choose([it for it in prompts if it[1]], now)):
            self._encoding = _Encoding(image, now)
            self.wanted.append(image)
        for sequence, images in prompts:
            is_due = self.whole_tokens and images and images[0].start <= sequence.num_scheduled
            sequence.whole_until = images[0].end if is_due else 0
            if missing := self._first_missing(images):
                sequence.ready_until = min(sequence.ready_until, missing.start)

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Where a chunk that would reach `end` may end. That can be its start."""
        end = int(min(end, sequence.ready_until))
        if self.whole_tokens:
            end = next((it.start for it in sequence.request.images if it.start < end < it.end), end)
        return max(start, end)

    def take(self, sequence: Sequence, start: int, end: int) -> tuple[EncodedImage, ...]:
        """For a chunk, which keeps them alive until its step has ended."""
        taken = []
        for image in sequence.request.images:
            if image.start < end and start < image.end:
                self._entries.move_to_end(image.digest)
                taken.append(EncodedImage(image, (entry := self._entries[image.digest]).embeddings))
                if image.end <= end:
                    self._hits, entry.is_fresh = self._hits + (not entry.is_fresh), False
        return tuple(taken)

    def keep_for(self, sequences: Iterable[Sequence]) -> None:
        """Abandons the image that is being encoded, unless one of these has it."""
        if (encoding := self._encoding) and not encoding.is_abandoned and not _needing(encoding.image, sequences):
            encoding.is_abandoned = self.should_stop = True

    def end_encoding(self, embeddings: object | Finish, running: list[Sequence], now: float) -> list[Sequence]:
        """Returns those of the `running` that cannot be served, which must be ended."""
        assert self._encoding
        encoding, self._encoding, self.should_stop = self._encoding, None, False
        image = encoding.image
        if isinstance(embeddings, Finish):
            self._counts.failed += not encoding.is_abandoned
            return [] if encoding.is_abandoned else _needing(image, running)
        self._entries[image.digest] = _Entry(embeddings, image.num_tokens)
        self._used += image.num_tokens
        self._counts.done += 1
        self._counts.bytes += len(image.data)
        self._counts.seconds += now - encoding.began_at
        return []

    def status(self, running: Iterable[Sequence] = ()) -> wire.ImageStatus:
        waiting = {image.digest for it in running for image in _remaining(it)} - self._entries.keys()
        return wire.ImageStatus(self._capacity, self._used, self._hits, copy(self._counts), len(waiting))

    def _first_missing(self, images: list[wire.Image]) -> wire.Image | None:
        return next((it for it in images if it.digest not in self._entries), None)

    def _choose(self, prompts: list[tuple[Sequence, list[wire.Image]]], now: float) -> wire.Image | None:
        """Within a class, flows take turns, and an image that holds its prompt up goes first. It makes room for it."""
        missing = [(it, image, image is own[0]) for it, own in prompts if (image := self._first_missing(own))]
        turns = self._turns = {it.flow: self._turns.get(it.flow, -inf) for it, _ in prompts}
        missing.sort(key=lambda it: (it[0].key.priority, not it[2], turns[it[0].flow]))
        for sequence, image, is_next in missing:
            room = self._capacity - image.num_tokens
            fits = self._evict(room, kept={it.digest for _, own in prompts for it in own})
            if is_next and not fits:
                self._evict(room, kept={own[0].digest for _, own in prompts})
            if fits or (is_next and self._used < self._capacity):
                turns[sequence.flow] = now
                return image
            if is_next:
                break
        return None

    def _evict(self, most: int, kept: set[bytes]) -> bool:
        """Tries to come down to so many tokens, with the entries that are not `kept`."""
        for digest in [it for it in self._entries if it not in kept] if self._used > most else ():
            self._used -= self._entries.pop(digest).num_tokens
            if self._used <= most:
                break
        return self._used <= most


def _needing(image: wire.Image, sequences: Iterable[Sequence]) -> list[Sequence]:
    return [it for it in sequences if any(own.digest == image.digest for own in _remaining(it))]


def _remaining(sequence: Sequence) -> list[wire.Image]:
    images, start = sequence.request.images, sequence.num_scheduled
    return [it for it in images if start < it.end] if images and start < images[-1].end else []
