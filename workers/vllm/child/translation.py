"""Turns vLLM's outputs and KV events into our messages."""

from collections.abc import Callable
from math import inf
from typing import Any

from kvrelay.core.protocol.wire import Drafts, Image, Token
from kvrelay.workers.vllm.messages import Cleared, Generated, KvEvent, Removed, Stored


def scored_tokens(scores: Any, count: int) -> list[Token]:
    """Each row of vLLM's log probabilities has the token itself, and then as many others as any request wants."""
    rows = zip(scores.logprob_token_ids.tolist(), scores.logprobs.tolist(), strict=True)
    return [
        Token(ids[0], values[0], tuple(it for it in zip(ids[1:], values[1:], strict=True) if it[1] > -inf)[:count])
        for ids, values in rows
    ]


def count_drafts(scheduled: Any, outputs: list[Generated]) -> Drafts | None:
    """Of a step's tokens for a request, all but the last are drafts. `outputs` end where their replies do."""
    if not (verified := scheduled.scheduled_spec_decode_tokens):
        return None
    drafts, forbidden = Drafts(), scheduled.num_invalid_spec_tokens or {}  # By a grammar, and replaced with padding.
    for output in outputs:
        if (name := str(output.job)) in verified and output.tokens:
            drafts.proposed += len(verified[name]) - forbidden.get(name, 0)
            drafts.accepted += len(output.tokens) - 1
    return drafts


def image_identifier(image: Image) -> str:
    """Its name in vLLM's caches and block hashes. KV events tell only this and its start, so it has the length too."""
    return f"{image.digest.hex()}-{image.num_tokens}"


def embedded_span(is_embed: list[bool]) -> slice:
    """vLLM's range of an image has the markers around it, and ours runs from its first embedding to its last."""
    return slice(is_embed.index(True), len(is_embed) - is_embed[::-1].index(True))


class KvEventCollector:
    """Stands in for vLLM's publisher of KV events, whose socket would show every prompt to whoever connects."""

    def __init__(self, group: int, block_size: int, is_cached: Callable[[bytes], object]) -> None:
        self._group = group
        self._block_size = block_size
        self._is_cached = is_cached
        self._events: list[KvEvent] = []

    def take(self) -> list[KvEvent]:
        events, self._events = self._events, []
        return events

    def publish(self, batch: Any) -> None:
        for event in batch.events:
            if (kind := type(event).__name__) == "AllBlocksCleared":
                self._events.append(Cleared())
            elif getattr(event, "group_idx", None) != self._group:
                continue
            elif kind == "BlockRemoved":  # vLLM may have a block twice.
                self._events.append(Removed([it for it in event.block_hashes if not self._is_cached(it)]))
            # Otherwise it is part of a block, or a sliding window has left some of the blocks out.
            elif kind == "BlockStored" and len(event.token_ids) == len(event.block_hashes) * self._block_size:
                self._events.append(self._stored(event))

    def _stored(self, event: Any) -> Stored:
        """A block's keys are the adapter's name, a pair for each image in it, and the salt. Any may be missing."""
        stored = Stored(event.block_hashes, event.parent_block_hash, event.token_ids, "", event.lora_name or "")
        for index, keys in enumerate(event.extra_keys or ()):
            for key in (keys or ())[bool(event.lora_name) :]:
                if isinstance(key, str):
                    stored.cache_salt = key
                elif key[1] >= 0:  # The image begins in this block.
                    (digest, length), start = key[0].split("-"), index * self._block_size + key[1]
                    stored.images.append(Image(bytes.fromhex(digest), start, start + int(length)))
        return stored

    def get_publisher_config(self) -> None:
        """There is no socket to describe."""

    def shutdown(self) -> None:
        """There is no socket to close."""
