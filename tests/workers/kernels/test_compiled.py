"""The C kernels, their build, and what happens where they cannot be had."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cases.attention import CASES, Case, check_case
from kvrelay.workers.kernels.cases.moe import ACTIVATIONS
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cpu.compiled import CompiledKernels, WideningKernels, fastest_cpu_kernels
from kvrelay.workers.kernels.cpu.compiler import BuildError, load_library
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AttentionSpec
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, allocate_pool
from tests.workers.models.tiny_models import save_random

CPU = torch.device("cpu")
needs_gcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC")
choose = fastest_cpu_kernels.__wrapped__  # Without its memory of the first answer.


@pytest.fixture(scope="module")
def kernels():
    return CompiledKernels()


@pytest.fixture
def runner(kernels, tmp_path):
    loader = ModelLoader(Checkpoint.from_folder(write_checkpoint(tmp_path, TINY_LLAMA)), dummy=True)
    model = loader.load(CPU, torch.float32, kernels)
    return Runner(model, allocate_pool(model.layer_states, 16, 16, torch.float32, CPU), Capacity(8, 256, 256))


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "answer.c").write_text("int answer(void) { return 1; }")
    return path


@needs_gcc
def test_float32_gets_all_of_the_compiled_kernels_and_other_types_get_some():
    assert type(fastest_cpu_kernels(torch.float32)) is CompiledKernels
    assert type(fastest_cpu_kernels(torch.bfloat16)) is WideningKernels


@needs_gcc
@pytest.mark.parametrize("name", CASES)
def test_they_match_the_reference(kernels, name):
    check_case(kernels, CASES[name], CPU, torch.float32)


@needs_gcc
@settings(max_examples=30)
@given(
    st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 7, 19]), st.sampled_from([2, 14, 22, 32, 80, 96]),
    st.sampled_from([1, 3, 16, 40, 256]), st.sampled_from([0, 1, 16, 100]), st.booleans(),
)  # fmt: skip
def test_they_match_the_reference_at_any_geometry(kernels, kv_heads, group, dim, block_size, window, sinks):
    check_case(kernels, Case(kv_heads * group, kv_heads, dim, block_size, window, sinks=sinks), CPU, torch.float32)


@needs_gcc
def test_a_matmul_of_any_size_matches_torch(kernels):
    torch.manual_seed(0)
    for rows in [*range(1, 21), 35, 36, 47, 48, 96, 97, 200]:
        for width, depth in [(rows + 14, 33), (96, 64), (101, 1), (150, 70), (50, 4001)]:
            weight, bias = torch.randn(width, depth), torch.randn(width)
            CheckedKernels(kernels).own_matmul(weight, bias if rows % 2 else None)(torch.randn(rows, depth))


@needs_gcc
def test_weights_that_share_a_mapping_may_be_handed_over_in_and_out_of_inference_mode():
    kernels, weights = CompiledKernels(), torch.randn(2, 5, 7)
    with torch.inference_mode():
        first = kernels.own_matmul(weights[0], None)
    second = kernels.own_matmul(weights[1], None)
    assert torch.equal(torch.stack([first(torch.eye(7)), second(torch.eye(7))]), weights.mT)


@needs_gcc
def test_a_row_alone_gets_the_same_bits_as_among_others(kernels):
    torch.manual_seed(0)
    for width in range(1, 500, 13):
        matmul = kernels.own_matmul(torch.randn(width, 33), torch.randn(width) if width % 2 else None)
        x = torch.randn(111, 33)
        for rows in (1, 3, 15, 16, 50):
            assert torch.equal(matmul(x[1 : 1 + rows]), matmul(x)[1 : 1 + rows])


@needs_gcc
@pytest.mark.parametrize(("group", "dim", "block_size"), [(1, 128, 16), (3, 64, 16), (4, 32, 5), (7, 40, 32)])
def test_a_token_attends_to_the_same_bits_in_a_decode_step_as_in_a_prompt(kernels, group, dim, block_size):
    torch.manual_seed(0)
    pool = allocate_pool([AttentionState(2, dim)], 10, block_size, torch.float32, CPU).views[0].normal_()
    query, spec = torch.randn(50, 2 * group, dim), AttentionSpec(dim**-0.5)

    def attend(start, end):
        batch = lay_out([(start, end, list(range(10)))], block_size, CPU)
        return kernels.attend(query[start:end], pool, 0, batch, spec)

    assert torch.equal(torch.cat([attend(at, at + 1) for at in range(50)]), attend(0, 50))


@needs_gcc
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_an_activation_is_accurate_over_the_whole_range_and_keeps_nan(kernels, activation):
    gate = torch.cat([torch.linspace(-100, 100, 20_001), torch.tensor([-1e30, 1e30, torch.inf, torch.nan])])
    gate_up = torch.cat([gate, torch.ones_like(gate)])[None]
    expected = Kernels().activate(gate_up.double(), activation).float()
    tolerance = {"rtol": 1e-6, "atol": 1e-8 if activation.kind == "silu" else 1e-7}
    torch.testing.assert_close(kernels.activate(gate_up, activation), expected, **tolerance, equal_nan=True)


@needs_gcc
def test_neighbours_change_no_bit_of_a_sequence_even_if_their_keys_are_nan(runner):
    ours, other = made_up_sequences([50, 90], runner)
    alone = runner.forward([ours.chunk(0, 50, True)])
    runner.forward([other.chunk(0, 89, False)])
    runner.pool.views[0][other.blocks.tables[0][0], :, :, 0] = torch.nan
    spoilt, beside = runner.forward([other.chunk(89, 90, True), ours.chunk(0, 50, True)])
    assert spoilt.isnan().all() and torch.equal(beside, alone[0])


@needs_gcc
@pytest.mark.parametrize(
    "family",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("qwen3", {"head_dim": 96, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
    ids=lambda family: family[0],
)
def test_layers_in_one_call_give_the_same_bits_as_one_by_one_on_any_number_of_threads(
    kernels, family, tmp_path, monkeypatch
):
    save_random(tmp_path, *family)
    loader, before = ModelLoader(Checkpoint.from_folder(tmp_path)), torch.get_num_threads()
    steps = [[(0, 60, [0, 1, 2, 3])], [(60, 61, [0, 1, 2, 3]), (0, 20, [4, 5])], [(20, 21, [4, 5])]]

    def logits(model, threads):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        pool, batches = (
            allocate_pool(model.layer_states, 6, 16, torch.float32, CPU),
            [lay_out(s, 16, CPU) for s in steps],
        )
        for batch in batches:
            batch.token_ids.random_(model.vocab_size)
        return torch.cat([model.forward(batch, pool) for batch in batches])

    together = loader.load(CPU, torch.float32, kernels)
    assert together._early_layers
    monkeypatch.setattr(CompiledKernels, "own_layers", Kernels.own_layers)
    try:
        expected = logits(loader.load(CPU, torch.float32, kernels), 1)
        assert all(torch.equal(logits(together, threads), expected) for threads in (1, 2, 3))
    finally:
        torch.set_num_threads(before)


@needs_gcc
@pytest.mark.parametrize("width", [1, 7, 1024, 2500])
def test_a_greedy_choice_takes_the_first_of_ties_and_refuses_what_is_not_finite(kernels, width):
    torch.manual_seed(0)
    scores = torch.randn(8, width)
    scores[1] = scores[1].round().clamp(max=2)
    scores[2, -1], scores[3, -1], scores[4, 0], scores[5, width // 2] = 9, torch.nan, torch.nan, torch.inf
    scores[6] = scores[7, :-1] = -torch.inf
    arguments = scores, torch.zeros(8, 4), torch.zeros(8, 2, dtype=torch.int32)
    assert torch.equal(kernels.sample(*arguments), Kernels().sample(*arguments))


@needs_gcc
def test_they_run_on_torchs_threads(source):
    source.write_text("int threads(void) { int n = 0;\n#pragma omp parallel reduction(+ : n)\nn++; return n; }")
    library, before = load_library(source), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert library.threads() == threads
    finally:
        torch.set_num_threads(before)


@needs_gcc
def test_workers_that_build_at_once_leave_one_file_which_serves_until_the_source_changes(source, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert [library.answer() for library in pool.map(load_library, [source] * 3)] == [1, 1, 1]
    [built] = (tmp_path / "kvrelay").iterdir()
    inode = built.stat().st_ino
    assert load_library(source).answer() == 1 and built.stat().st_ino == inode
    source.write_text("int answer(void) { return 2; }")
    assert load_library(source).answer() == 2


@needs_gcc
def test_a_change_to_an_included_file_is_built_too(source):
    source.write_text('#include "answer_part.c"')
    for answer in (3, 4):
        source.with_name("answer_part.c").write_text(f"int answer(void) {{ return {answer}; }}")
        assert load_library(source).answer() == answer


@needs_gcc
def test_a_damaged_build_is_replaced(source, tmp_path):
    load_library(source)
    [built] = (tmp_path / "kvrelay").iterdir()
    built.unlink()
    built.write_text("not a library")
    assert load_library(source).answer() == 1 and built.read_bytes().startswith(b"\x7fELF")


@needs_gcc
def test_a_cache_that_others_can_write_to_is_not_used(source, tmp_path):
    (cache := tmp_path / "kvrelay").mkdir()
    cache.chmod(0o777)
    assert load_library(source).answer() == 1 and not list(cache.iterdir())


@needs_gcc
def test_a_failed_build_quotes_the_compiler(source):
    source.write_text("#error out of luck")
    with pytest.raises(BuildError, match="out of luck"):
        load_library(source)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'"])
def test_without_a_working_compiler_torch_serves_and_one_line_says_so(compiler, source, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    assert type(choose(torch.float32)) is CpuKernels
    [message] = caplog.messages
    assert "GCC" in message and "\n" not in message


@needs_gcc
def test_kernels_that_fail_their_self_check_are_not_used(monkeypatch, caplog):
    monkeypatch.setattr(CompiledKernels, "activate", lambda _, *inputs: Kernels().activate(*inputs) * 1.01)
    assert type(choose(torch.float32)) is CpuKernels
    assert "the activation differs" in caplog.text
