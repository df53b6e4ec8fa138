"""Engines with tiers, on a toy model whose tokens show any wrong block."""

import random

import pytest

from kvrelay.workers.engine.cache.groups import ALL_FULL, FULL, LayerGroups, Window
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes
from tests.support.toy_model import ToyRunner, toy_output

BLOCK = 16
MODELS = {
    "full": ALL_FULL,
    "windows": LayerGroups((FULL, Window(40), Window(56, is_chunked=True))),
    "recurrent": LayerGroups(state_blocks=5),
    "both": LayerGroups((FULL, Window(40)), state_blocks=3),
}
every_model = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def add(rig, name="decode", groups=ALL_FULL, blocks=64, host=0, disk=0, files=None):
    """`files` are another node's, as after a restart."""
    sizes = TierSizes(host, disk, 8, {key: len(blocks) for key, blocks in (files or {}).items()})
    node = rig.add(name, ToyRunner(blocks, BLOCK, groups=groups), block_size=BLOCK, step_tokens=100, tiers=sizes)
    node.files = dict(files or {})
    return node


def ask(rig, prompt, max_tokens=3, **options):
    """Checks the reply, and returns it with the sources that had some of its prompt."""
    rig.submit(name := str(len(rig.tokens)), prompt, max_tokens, **options)
    rig.run()
    assert options.get("salt") or rig.tokens[name] == toy_output(prompt, max_tokens)
    rig.assert_idle()
    return rig.tokens[name], sources(rig, name)


def sources(rig, name):
    report = rig.reports[name]
    return {source: tokens for source, tokens in report.fetched.by_source(report.cached_tokens).items() if tokens}


def empty_the_device(node):
    node.pool.release(blocks := node.pool.allocate(node.pool.num_free))
    for block in blocks:
        node.memory[block] = ["stale"] * BLOCK
