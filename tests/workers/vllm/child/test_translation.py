"""vLLM's outputs and KV events, in the shapes of its versions 0.32 to 0.36."""

from math import inf
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay.core.protocol.wire import Drafts, Image, Token
from kvrelay.workers.vllm.child.translation import (
    KvEventCollector,
    count_drafts,
    embedded_span,
    image_identifier,
    scored_tokens,
)
from kvrelay.workers.vllm.messages import Cleared, Generated, Removed, Stored

GROUP, BLOCK_SIZE = 1, 2


class BlockStored:
    def __init__(self, hashes, tokens, parent=None, extra_keys=None, group=GROUP, lora_name=None):
        self.block_hashes, self.token_ids, self.parent_block_hash = hashes, tokens, parent
        self.extra_keys, self.group_idx, self.lora_name = extra_keys, group, lora_name


class BlockRemoved:
    def __init__(self, hashes, group=GROUP):
        self.block_hashes, self.group_idx = hashes, group


class AllBlocksCleared:
    pass


def collect(*events, cached=()):
    collector = KvEventCollector(GROUP, BLOCK_SIZE, cached.__contains__)
    for event in events:
        collector.publish(SimpleNamespace(events=[event]))
    taken = collector.take()
    assert collector.take() == []
    return taken


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_request_gets_as_many_alternatives_as_it_asked_for_and_none_that_is_masked(count):
    ids, values = [[9, 4, 9, 6], [5, 5, 0, 1]], [[-2, -1, -2, -3], [0, 0, -inf, -inf]]
    scores = SimpleNamespace(logprob_token_ids=np.array(ids), logprobs=np.array(values, np.float32))
    assert scored_tokens(scores, count) == [
        Token(9, -2.0, ((4, -1.0), (9, -2.0), (6, -3.0))[:count]),
        Token(5, 0.0, ((5, 0.0),)[:count]),
    ]


def test_drafts_are_counted_without_padding_and_without_those_of_an_aborted_job():
    verified = {"1": [5, 6, 7], "2": [5, -1, -1], "3": [5, 6]}
    step = SimpleNamespace(scheduled_spec_decode_tokens=verified, num_invalid_spec_tokens={"2": 2})
    outputs = [Generated(job, [Token(5)] * count) for job, count in [(1, 3), (2, 1), (4, 1)]]
    assert count_drafts(step, outputs) == Drafts(proposed=4, accepted=2)


def test_only_a_prompts_first_block_carries_the_salt():
    first = BlockStored([b"a", b"b"], [1, 2, 3, 4], extra_keys=[("salt",), None])
    later = BlockStored([b"c"], [5, 6], b"b", extra_keys=[("digest",)], lora_name="digest")
    unsalted = BlockStored([b"d"], [1, 2], extra_keys=[None])
    assert collect(first, later, unsalted) == [
        Stored([b"a", b"b"], None, [1, 2, 3, 4], "salt"),
        Stored([b"c"], b"b", [5, 6], "", "digest"),
        Stored([b"d"], None, [1, 2], ""),
    ]


@pytest.mark.parametrize("salt", ["", "digest", "0a-3"])
def test_a_salt_is_never_taken_for_the_adapter_or_an_image_and_an_image_counts_where_it_begins(salt):
    image = Image(b"\n", 1, 4)
    keys = [("digest", (image_identifier(image), 1), *filter(None, [salt])), ("digest", (image_identifier(image), -1))]
    event = BlockStored([b"a", b"b"], [1, 2, 3, 4], extra_keys=keys, lora_name="digest")
    assert collect(event) == [Stored([b"a", b"b"], None, [1, 2, 3, 4], salt, "digest", [image])]


def test_an_images_range_keeps_its_separators_and_loses_the_markers_around_it():
    assert embedded_span([False, False, True, False, True, False]) == slice(2, 5)
    assert embedded_span([True]) == slice(0, 1)


def test_a_block_is_removed_only_with_its_last_copy():
    assert collect(BlockRemoved([b"twice", b"once"]), cached={b"twice"}) == [Removed([b"once"])]


def test_other_groups_of_layers_are_not_followed_but_a_reset_is():
    events = BlockStored([b"a"], [1, 2], group=0), BlockRemoved([b"a"], group=0), AllBlocksCleared()
    assert collect(*events) == [Cleared()]


@pytest.mark.parametrize("tokens", [[1], [1, 2, 3, 4]], ids=["part of a block", "a sliding window"])
def test_blocks_whose_tokens_cannot_be_told_are_left_out(tokens):
    assert collect(BlockStored([b"a"], tokens)) == []
