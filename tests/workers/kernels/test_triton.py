"""The GPU's kernels in Triton's interpreter, which has no bfloat16."""

import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.engine.step import MOST_DRAFTS
from kvrelay.workers.kernels.cases.attention import CASES, IMAGE_CASES, check_case
from kvrelay.workers.kernels.checked import CheckedKernels, compare
from kvrelay.workers.kernels.cuda import kernels as launches
from kvrelay.workers.kernels.cuda.attention import metadata as attention_metadata
from kvrelay.workers.kernels.cuda.attention.libraries import Library
from kvrelay.workers.kernels.cuda.attention.library_choice import LibraryChoice
from kvrelay.workers.kernels.cuda.attention.metadata import build_attention_metadata
from kvrelay.workers.kernels.cuda.attention.tilings import Tiling, tilings
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AttentionSpec
from kvrelay.workers.tensors.batch import lay_out

CPU = torch.device("cpu")
H100 = Card(132, (9, 0))


# Long prefixes take the interpreter too long. The next test splits short ones instead.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.cached])
def test_the_kernels_match_the_reference(name):
    check_case(TritonKernels(Card(1)), CASES[name], CPU, torch.float16, graphs=True)


@pytest.mark.parametrize("spec", [AttentionSpec(0.2), AttentionSpec(0.2, Window(100), 3.0, torch.arange(6.0))])
def test_attention_split_into_parts_matches_the_reference_in_float32(spec, monkeypatch):
    small = Tiling(16, 32, 4, 2, resident=1, min_keys=16, waves=1)
    monkeypatch.setattr(launches, "tilings", lambda *_, **__: (small, small))
    monkeypatch.setattr(launches, "_MERGED_PARTS", 2)
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(50, 2, 1, 2, 5, 24, generator=generator)
    blocks = torch.randperm(50, generator=generator).tolist()
    batch = lay_out([(199, 200, blocks), (3, 5, blocks), (125, 131, blocks[::-1])], 5, CPU, (10, 4))
    CheckedKernels(TritonKernels(Card(14))).attend(torch.randn(10, 6, 24, generator=generator), pool, 0, batch, spec)
    ((metadata, _),) = batch.kernel_metadata.values()
    assert [parts for _, _, parts, _ in records(metadata.merges)] == [6, *[3] * 6, 0]


@pytest.mark.parametrize("name", IMAGE_CASES)
def test_an_images_tokens_see_each_other(name):
    check_case(TritonKernels(Card(1)), IMAGE_CASES[name], CPU, torch.float16)


@pytest.mark.parametrize("window", [0, 40])
def test_images_are_seen_whole_in_parts_and_in_narrow_tiles_and_only_by_layers_that_ask(window, monkeypatch):
    small = Tiling(16, 16, 4, 2, resident=1, min_keys=16, waves=1)
    monkeypatch.setattr(launches, "tilings", lambda *_, **__: (small, small))
    generator = torch.Generator().manual_seed(0)
    pool, query = torch.randn(20, 1, 1, 2, 8, 16, generator=generator), torch.randn(41, 2, 16, generator=generator)
    batch = lay_out([(70, 71, list(range(20))), (62, 66, list(range(20))), (90, 126, list(range(19, -1, -1)))], 8, CPU)
    batch.last_seen = torch.tensor([70, 62, 65, 65, 65, 90, *[124] * 34, 125], dtype=torch.int32)
    specs = (AttentionSpec(0.2, Window(window), sees_whole_images=it) for it in (True, False))
    whole, causal = (CheckedKernels(TritonKernels(Card(40))).attend(query, pool, 0, batch, it) for it in specs)
    assert (whole - causal).abs().amax((1, 2)).gt(1e-4).tolist() == (batch.last_seen > batch.positions).tolist()
    ((metadata, _),) = batch.kernel_metadata.values()
    assert len(records(metadata.merges)) == 41


def test_the_metadata_of_more_sequences_than_it_reads_at_once_lists_each_of_them(monkeypatch):
    monkeypatch.setattr(attention_metadata, "_CHUNK", attention_metadata.tl.constexpr(2))
    sequences = [(90, 1), (9_000, 1), (10, 3), (0, 200), (5_000, 40)]
    in_chunks = metadata_for(sequences, graph=(256, 5))
    monkeypatch.undo()
    at_once = metadata_for(sequences, graph=(256, 5))
    for a, b in zip(in_chunks.launches, at_once.launches, strict=True):
        assert records(a.items) == records(b.items)
    assert records(in_chunks.merges[:, :3]) == records(at_once.merges[:, :3])


def metadata_for(sequences, graph=None, verifies=False):
    """Of Llama-3.1-8B on an H100, from each sequence's (cached tokens, new tokens)."""
    batch = lay_out([(cached, cached + new, [0]) for cached, new in sequences], 2**20, CPU, graph)
    query = torch.empty(len(batch.positions), 32, 128, device="meta")
    return build_attention_metadata(batch, query, 8, 0, H100, tilings(H100, 128, 2, verifies=verifies))


def records(listed):
    assert listed[0, 0] < len(listed), "the list overflows"
    return listed[1 : 1 + listed[0, 0]].tolist()


def test_a_long_stream_among_short_ones_is_split_into_parts_that_start_first():
    (launch,) = metadata_for([(500, 1)] * 7 + [(64_000, 1)], graph=(8, 8)).launches
    lengths = [seq_len // parts for _, _, seq_len, _, _, _, parts, _ in records(launch.items)]
    assert lengths == sorted(lengths, reverse=True) and lengths[0] < 2_000


def test_a_short_turn_on_a_long_prefix_fills_the_card_once():
    (launch,) = metadata_for([(64_000, 32)]).launches
    assert 0.9 * H100.multiprocessors < 8 * len(records(launch.items)) <= H100.multiprocessors


@pytest.mark.parametrize("tokens", [5, 16, 32])
def test_drafts_on_a_short_context_are_spread_over_the_card_in_smaller_tiles(tokens):
    (drafts,), (prompt,) = (metadata_for([(2048, tokens)], verifies=it).launches for it in (True, False))
    assert drafts.tiling.rows == 64 and 8 * len(records(drafts.items)) > 0.9 * H100.multiprocessors
    assert 8 * len(records(prompt.items)) < 0.3 * H100.multiprocessors


def test_a_graph_whose_drafts_all_fit_a_narrow_tile_launches_no_other():
    assert [len(metadata_for([(900, it)], (it, 2), verifies=True).launches) for it in (4, 5)] == [1, 2]


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0)])
@pytest.mark.parametrize(("dim", "latent_heads"), [(64, 0), (128, 0), (256, 0), (512, 0), (512, 16), (512, 128)])
def test_drafts_need_no_more_room_for_partial_results_than_the_warm_ups_prompts(capability, dim, latent_heads):
    card, batch = Card(132, capability), lay_out([(0, 9, [0])], 16, CPU)
    out = torch.empty(9, latent_heads or 32, dim, device="meta")
    tiles = (tilings(card, dim, 2, latent_heads=latent_heads, verifies=it) for it in (True, False))
    drafts, prompts = (build_attention_metadata(batch, out, 1 if latent_heads else 8, 0, card, it) for it in tiles)
    assert len(drafts.partials) <= len(prompts.partials)


@pytest.mark.parametrize("spec", [AttentionSpec(0.2), AttentionSpec(0.2, Window(280))])
def test_drafts_split_into_parts_go_by_the_devices_lengths_and_not_the_hosts(spec):
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(24, 1, 1, 2, 16, 16, generator=generator).half()
    blocks = torch.randperm(24, generator=generator).tolist()
    batch = replace(lay_out([(40, 42, blocks[::-1]), (300, 320, blocks)], 16, CPU), verifies=True)
    query = torch.randn(22, 4, 16, generator=generator).half()
    expected = Kernels().attend(query, pool, 0, batch, spec)
    batch.spans = [span._replace(seq_len=span.seq_len + MOST_DRAFTS) for span in batch.spans]
    compare("attention", TritonKernels(Card(4)).attend(query, pool, 0, batch, spec), expected)
    ((metadata, _),) = batch.kernel_metadata.values()
    assert [launch.tiling.rows for launch in metadata.launches] == [16, 64]
    assert [parts for _, _, parts, _ in records(metadata.merges)] == [2] * 20


def test_no_library_is_given_a_row_with_drafts_or_a_step_whose_images_are_seen_whole():
    fast, pool = Library("fast", "torch", attend=None), torch.empty(1, 1, 1, 2, 16, 16)
    room = torch.empty(2, 8192, 0, 0)
    choice = LibraryChoice((*pool.shape[1:], *pool.stride()), 4, 0.2, {fast: {1024: 100.0}}, room)
    batch = lay_out([(900, 901 + MOST_DRAFTS, [0]), (0, 1024, [0])], 2**20, CPU)
    assert choice.choose(batch, pool, 4, AttentionSpec(0.2)) == {1: fast}
    assert not choice.choose(replace(batch, last_seen=batch.positions), pool, 4, AttentionSpec(0.2))


@pytest.mark.parametrize(("seed", "verifies"), [(0, False), (1, False), (2, False), (3, False), (4, True), (5, True)])
def test_a_graphs_metadata_has_each_part_once_and_fits_its_buffers(seed, verifies):
    rng = random.Random(seed)
    rows = [1, 4, 5, 17, 32] if verifies else [1, 1, 4, 5, 33, 70]
    sequences = [(rng.choice([0, 900, 120_000]), rng.choice(rows)) for _ in range(7)]
    metadata = metadata_for(sequences, (512, 8), verifies)
    items = [item for launch in metadata.launches for item in records(launch.items)]
    rows_of_a_tile = {tokens: 16 if tokens <= 4 else 64 if verifies else 128 for _, tokens in sequences}
    assert sorted((first, tile, part) for first, _, _, _, tile, part, _, _ in items) == [
        (first, tile, part)
        for first, tokens, parts in sorted({(item[0], item[1], item[6]) for item in items})
        for tile in range(-(-4 * tokens // rows_of_a_tile[tokens]))
        for part in range(parts)
    ]
    merges = records(metadata.merges)
    whole = {first + token for first, tokens, *_, parts, _ in items if parts == 1 for token in range(tokens)}
    assert sorted([*whole, *(token for token, *_ in merges)]) == list(range(512))
    partials = [first + part for _, first, parts, _ in merges for part in range(parts)]
    assert len(set(partials)) == len(partials) and max(partials) < len(metadata.partials)
