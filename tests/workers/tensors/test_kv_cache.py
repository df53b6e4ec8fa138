"""How layers are grouped into equal blocks."""

import pytest
import torch

from kvrelay.workers.engine.cache.groups import FULL, LayerGroups, Window
from kvrelay.workers.tensors.kv_cache import AttentionState, PoolLayout, RecurrentState, allocate_pool
from kvrelay.workers.tensors.shard import Shard

KIB, MIB = 2**10, 2**20
GEMMA_4 = ([AttentionState(16, 256, Window(1024))] * 5 + [AttentionState(4, 512)]) * 10
QWEN_3_5 = ([RecurrentState(16, 3 * 128 + 15, 128)] * 3 + [AttentionState(4, 256)]) * 16
DEEPSEEK = [AttentionState(1, 576, is_latent=True)] * 61


def layout(layers, shard=Shard(), dtype=torch.bfloat16):  # noqa: B008
    return PoolLayout(layers, 16, dtype, shard)


def test_real_models_take_what_their_layers_need_and_no_padding():
    assert (layout(GEMMA_4).groups, layout(GEMMA_4).block_bytes) == (
        LayerGroups((FULL, *[Window(1024)] * 10)),
        1280 * KIB,
    )
    assert (layout(QWEN_3_5).groups, layout(QWEN_3_5).block_bytes) == (LayerGroups(state_blocks=150), MIB)
    assert layout(DEEPSEEK).block_bytes == layout(DEEPSEEK, Shard(3, 8)).block_bytes == 16 * 61 * 576 * 2
    assert layout(DEEPSEEK, dtype=torch.float8_e4m3fn).block_bytes == 16 * 61 * 576


@pytest.mark.parametrize("layers", [GEMMA_4, QWEN_3_5, DEEPSEEK])
def test_workers_of_any_size_group_the_layers_alike(layers):
    layouts = [layout(layers, Shard(size - 1, size)) for size in (1, 2, 8)]
    assert len({(str(it), str(it.places)) for it in layouts}) == 1
    assert str(layout(layers, dtype=torch.float16)) != str(layouts[0])


@pytest.mark.parametrize("layers", [GEMMA_4, QWEN_3_5, DEEPSEEK])
def test_kv_blocks_always_hold_that_many_blocks_of_tokens(layers):
    it = layout(layers)
    for blocks in (1, 10, 5000):
        assert it.groups.longest(it.blocks_for(blocks, 512), 16, 512, 10**6) >= 16 * blocks
    assert layout(DEEPSEEK).blocks_for(10, 512) == 10


def test_each_groups_view_stays_inside_its_block():
    layers = [AttentionState(3, 10), AttentionState(1, 12, Window(4)), RecurrentState(2, 40, 7)]
    pool = allocate_pool(layers, 3, 5, torch.float16, torch.device("cpu"))
    for view in pool.views:
        view[1] = 1
        assert pool.blocks.any(1).tolist() == [False, True, False] and view.stride(0) % view.shape[-1] == 0
