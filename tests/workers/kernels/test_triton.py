"""The GPU's kernels in Triton's interpreter, which has no bfloat16."""

import random

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.cases.attention import CASES, check_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda import kernels as launches
from kvrelay.workers.kernels.cuda.attention import metadata as attention_metadata
from kvrelay.workers.kernels.cuda.attention.metadata import build_attention_metadata
from kvrelay.workers.kernels.cuda.attention.tilings import Tiling, tilings
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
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


def test_the_metadata_of_more_sequences_than_it_reads_at_once_lists_each_of_them(monkeypatch):
    monkeypatch.setattr(attention_metadata, "_CHUNK", attention_metadata.tl.constexpr(2))
    sequences = [(90, 1), (9_000, 1), (10, 3), (0, 200), (5_000, 40)]
    in_chunks = metadata_for(sequences, graph=(256, 5))
    monkeypatch.undo()
    at_once = metadata_for(sequences, graph=(256, 5))
    for a, b in zip(in_chunks.launches, at_once.launches, strict=True):
        assert records(a.items) == records(b.items)
    assert records(in_chunks.merges[:, :3]) == records(at_once.merges[:, :3])


def metadata_for(sequences, graph=None):
    """Of Llama-3.1-8B on an H100, from each sequence's (cached tokens, new tokens)."""
    batch = lay_out([(cached, cached + new, [0]) for cached, new in sequences], 2**20, CPU, graph)
    query = torch.empty(len(batch.positions), 32, 128, device="meta")
    return build_attention_metadata(batch, query, 8, 0, H100, tilings(H100, 128, 2))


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


@pytest.mark.parametrize("seed", range(4))
def test_a_graphs_metadata_has_each_part_once_and_fits_its_buffers(seed):
    rng = random.Random(seed)
    sequences = [(rng.choice([0, 900, 120_000]), rng.choice([1, 1, 4, 5, 33, 70])) for _ in range(7)]
    metadata = metadata_for(sequences, graph=(512, 8))
    items = [item for launch in metadata.launches for item in records(launch.items)]
    rows_of_a_tile = {tokens: 16 if tokens <= 4 else 128 for _, tokens in sequences}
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
