"""Turns vLLM's outputs and KV events into our messages."""

from collections.abc import Callable
from math import inf
from typing import Any

from kvrelay.core.protocol.wire import Drafts, Token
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
                keys = event.extra_keys[0] if event.extra_keys and event.parent_block_hash is None else None
                salt = keys[-1] if keys else ""
                self._events.append(Stored(event.block_hashes, event.parent_block_hash, event.token_ids, salt))

    def get_publisher_config(self) -> None:
        """There is no socket to describe."""

    def shutdown(self) -> None:
        """There is no socket to close."""
