"""The GPU's latent, recurrent and FP8 kernels in Triton's interpreter. tests/slow has the published sizes."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.kernels.cases.layer_state import LATENT_CASES, RECURRENT_CASES, run_latent_case, run_recurrent_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.cuda.recurrent import metadata
from kvrelay.workers.kernels.reference import FP8, to_pool
from kvrelay.workers.kernels.specs import AttentionSpec, KVScales, Scan
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.memory import map_pages

CPU = torch.device("cpu")
AMPERE, BLACKWELL = Card(1), Card(1, (10, 0))  # The second converts FP8 itself, and scans longer chunks.


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention_matches_the_reference(fp8):
    case = replace(LATENT_CASES["odd latent in FP8"], heads=3, fp8=fp8)
    run_latent_case(CheckedKernels(TritonKernels(BLACKWELL)), case, CPU, torch.float16, graphs=True)


@pytest.mark.parametrize(("name", "card"), [("odd delta net", BLACKWELL), ("odd Mamba", AMPERE)])
def test_a_recurrent_layer_matches_the_reference(name, card):
    run_recurrent_case(CheckedKernels(TritonKernels(card)), RECURRENT_CASES[name], CPU, torch.float16, graphs=True)


def test_the_delta_net_stays_exact_on_a_repeated_token_that_it_never_forgets():
    """Equal keys make a chunk's system as far from the identity as it can be."""
    qkv = torch.cat([randn(1, 1, 32).expand(100, 1, 32), randn(100, 1, 16)], 2).half()
    scan, gate = Scan(torch.tensor([1e-4]), torch.zeros(1), 16, 16), torch.full((100, 1), 4.0).half()
    batch = lay_out([(9, 109, [0, 0])], 0, CPU)
    CheckedKernels(TritonKernels(BLACKWELL)).delta_scan(qkv, -gate, gate, scan, randn(1, 1, 16, 16), 0, batch)


@pytest.mark.parametrize(("rows", "graph"), [((1, 1), (4, 4)), ((1, 2), (7, 4))])
def test_a_padded_step_far_into_the_pool_writes_only_its_sequences_rows(rows, graph):
    first = 2**31 // 256  # A block is 16 rows of 16.
    pool = map_pages((first + 6) * 256 * 4, torch.float32).view(-1, 1, 16, 16)
    pool[0], pool[first:] = 1.0, randn(6, 1, 16, 16)
    before = pool[first:].clone()
    tables = [first, first + 1, first + 2, first + 3], [first + 4, first + 4, first + 5, first + 5]
    batch = lay_out([(5, 5 + count, table) for count, table in zip(rows, tables, strict=True)], 0, CPU, graph)
    kernels, tokens = CheckedKernels(TritonKernels(AMPERE)), graph[0]
    mixed = kernels.convolve(randn(tokens, 1, 48), randn(1, 48, 4), None, pool, 2, batch)  # Rows 2 to 10.
    scan = Scan(torch.ones(1), torch.zeros(1), 16, 16, torch.ones(1))
    out = kernels.mamba_scan(mixed, randn(tokens, 1), scan, pool, 11, batch)  # Rows 11 to 26.

    expected = torch.zeros(6, 16, dtype=torch.bool)
    expected[[1, 4], 2:], expected[[3, 5], :11] = True, True
    assert torch.equal((pool[first:] != before).any(3)[:, 0], expected) and (pool[0] == 1).all()
    assert not mixed[sum(rows) :].any() and not out[sum(rows) :].any()


def test_more_sequences_than_the_metadata_reads_at_once_are_each_listed(monkeypatch):
    monkeypatch.setattr(metadata, "_LANES", metadata.tl.constexpr(2))
    batch = lay_out([(7, 8, [0]), (0, 70, [0]), (0, 1, [0]), (4, 6, [0]), (9, 42, [0])], 0, CPU, (110, 6))
    listed = metadata.recurrent_metadata(batch, 2, AMPERE)
    decodes, prompts, chunks = (
        it.records[1 : 1 + it.records[0, 0]].tolist() for it in (listed.decodes, listed.prompts, listed.chunks)
    )
    assert decodes == [[0, 1, 0, 7, 0], [71, 1, 2, 0, 0], *([token, 0, 0, 0, 0] for token in (107, 108, 109))]
    assert prompts == [[1, 70, 1, 0, 0], [72, 2, 3, 4, 0], [74, 33, 4, 9, 0]]
    assert [(first, start) for first, *_, start in chunks] == [(1, 0), (1, 32), (1, 64), (72, 0), (74, 0), (74, 32)]


def test_fp8_is_stored_and_read_bit_for_bit_as_torch_does():
    """Every finite float16, so ties, subnormals and overflows too. A token that sees only itself gets its value."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num(0.0).view(128, 512)
    kernels, pool, scales = TritonKernels(AMPERE), torch.zeros(128, 1, 1, 2, 1, 512, dtype=FP8), KVScales(0.5, 2.0)
    batch = lay_out([(0, 1, [block]) for block in range(128)], 1, CPU)
    kernels.rope_store(halves[:, None].repeat(1, 3, 1), pool, 0, batch, None, None, scales)
    for stored, scale in zip(pool.view(128, 2, 512).unbind(1), scales, strict=True):
        assert torch.equal(stored.view(torch.uint8), to_pool(halves, FP8, scale).view(torch.uint8))

    codes = torch.arange(256).repeat(2).byte().view(FP8).float().nan_to_num(0.0)
    pool[0, 0, 0, 1, 0] = codes.to(FP8)
    query, spec = torch.zeros(1, 1, 512).half(), AttentionSpec(1.0, kv_scales=scales)
    assert torch.equal(kernels.attend(query, pool, 0, lay_out([(0, 1, [0])], 1, CPU), spec)[0, 0].float(), 2 * codes)
