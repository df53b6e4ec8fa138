"""The dry run's fake card notices each kind of fault, and lets the right way to do the same thing pass."""

import sys

import pytest
import torch

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import CARDS
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import fake_cuda
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import StoppedError

MIB = 2**20


@pytest.fixture
def ledger():
    with fake_cuda(CARDS[90]) as ledger, torch.inference_mode():
        yield ledger


def kinds(ledger):
    return [fault.kind for fault in ledger.faults]


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(torch.cuda.graph_pool_handle())
        work()
        graph.capture_end()
    return graph


WAITS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(8).to("cuda"),
    "unpinned upload": lambda x: x.copy_(torch.ones(8), non_blocking=True),
    "unpinned download": lambda x: torch.ones(8).copy_(x, non_blocking=True),
    "from a list": lambda x: torch.tensor([1, 2], device=x.device),
    "list index": lambda x: x[[1, 2]],
    "host index": lambda x: x[torch.tensor([1, 2])],
    "synchronize": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.Event().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_a_fault_only_inside_a_step(ledger, name):
    x = torch.zeros(8, device="cuda")
    WAITS[name](x)
    assert not ledger.faults
    with ledger.measuring():
        WAITS[name](x)
    (fault,) = ledger.faults
    assert fault.kind == "wait" and "test_fake_gpu.py" in fault.text


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        ("wait", lambda x: x[x > 0]),
        ("wait", lambda x: x.nonzero()),
        ("devices", lambda x: x + torch.ones(8)),
        ("devices", lambda x: torch.cat([torch.ones(8), x])),
        ("devices", lambda x: x.index_select(0, torch.tensor([1]))),
        ("devices", lambda x: torch.nn.functional.linear(x[None], torch.ones(2, 8))),
    ],
)
def test_a_result_sized_by_data_or_a_mix_of_devices_stops_the_step(ledger, kind, work):
    with pytest.raises(StoppedError), ledger.measuring():
        work(torch.zeros(8, device="cuda"))
    assert kinds(ledger) == [kind]


def test_pinned_copies_pass_and_launches_and_bytes_are_counted(ledger):
    weight, staged = torch.zeros(1024, 256, device="cuda"), torch.zeros(4, 256, pin_memory=True)
    staged.numpy()[:] = 1
    for _ in range(2):  # The second time, the shapes are remembered.
        with ledger.measuring() as cost:
            x = staged[:2].to("cuda", non_blocking=True)
            y = torch.nn.functional.linear(x, weight).view(-1).mul_(torch.tensor(2.0))
            assert y.is_cuda and y.device == torch.device("cuda", 0)
            assert y.to("cpu", non_blocking=True).tolist() == [0] * 2048
            del x, y
        assert (cost.calls, cost.kernels, cost.copies, cost.peak_bytes) == (4, 2, 2, 2048 + 8192)
        assert cost.operand_bytes == MIB + 2 * 2048 + 3 * 8192
    assert not ledger.faults


def test_the_cache_keeps_freed_room_until_it_is_emptied(ledger):
    kept = torch.empty(3 * MIB, dtype=torch.uint8, device="cuda")[:5]
    kept.new_empty(10 * MIB)
    free, total = torch.cuda.mem_get_info()
    assert (total - free, ledger.memory.cached) == (13 * MIB, 10 * MIB)
    capture(lambda: kept.new_zeros(MIB))
    assert (ledger.memory.cached, ledger.memory.in_other_pools) == (10 * MIB, MIB)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
    assert ledger.memory.cached == 0


def test_a_replay_costs_its_capture_and_needs_the_tensors_that_it_captured(ledger):
    inputs = [torch.zeros(8, device="cuda")]
    graph = capture(lambda: (inputs[0] + 1).exp())
    with ledger.measuring() as cost:
        graph.replay()
    assert (cost.calls, cost.kernels, kinds(ledger)) == (1, 2, [])
    inputs.clear()
    graph.replay()
    assert kinds(ledger) == ["graph"]


def test_a_capture_may_not_wait_even_at_start_up(ledger):
    capture(lambda: torch.zeros(8, device="cuda").tolist())
    assert kinds(ledger) == ["wait"]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
class TestKernels:
    @pytest.fixture
    def launches(self, ledger):
        from kvrelay.benchmarks.gpu_dry_run.fake_card.kernels import Launches

        launches = Launches(CARDS[89], ledger)
        with launches.recording():
            yield launches

    @pytest.fixture
    def kernels(self):
        from tests.benchmarks.gpu_dry_run import faulty_kernels

        return faulty_kernels

    @pytest.mark.parametrize(("offset", "count"), [(1, 32), (0, 33), (0, 1)])
    def test_an_alignment_or_a_count_that_start_up_never_saw_is_a_late_compile(
        self, ledger, launches, kernels, offset, count
    ):
        x = torch.zeros(64, device="cuda")
        kernels.fill[(1,)](x, 16, 64)
        ledger.serving = True
        kernels.fill[(1,)](x[4:], 48, 64)
        assert not ledger.faults
        kernels.fill[(1,)](x[offset:], count, 64)
        assert kinds(ledger) == ["late compile"]

    def test_a_tensor_on_the_host_and_too_tall_a_grid(self, ledger, launches, kernels):
        kernels.fill[(1,)](torch.zeros(64), 16, 64)
        kernels.fill[1, 65536](torch.zeros(64, device="cuda"), 16, 64)
        assert kinds(ledger) == ["devices", "fit"]

    def test_every_kernel_that_does_not_compile_or_fit_is_reported(self, ledger, launches, kernels):
        x = torch.zeros(64, dtype=torch.float16, device="cuda")
        kernels.fill[(1,)](x, 16, 63)
        for stages in (2, 16):
            kernels.matmul[(1,)](x, 1024, 64, num_stages=stages)
        small, large = launches.compile(ledger.cost.variants)
        assert kinds(ledger) == ["compile", "fit"] and small.shared_bytes < 99 * 1024 < large.shared_bytes

    @pytest.mark.parametrize(("place", "is_inside"), [(0, False), (2, True), (4, False), (6, False)])
    def test_only_a_branch_backwards_puts_a_spill_in_a_loop(self, place, is_inside):
        from kvrelay.benchmarks.gpu_dry_run.fake_card.kernels import uses_stack_in_a_loop

        lines = ["@!P5 BRA `(.L_x_0) ;", ".L_x_1:", "HGMMA R24 ;", "@P5 BRA `(.L_x_1) ;", ".L_x_0:", "EXIT ;"]
        lines.insert(place, "LDL.LU R2, [R1] ;")
        assert uses_stack_in_a_loop("\n".join(lines)) == is_inside

    def test_a_spill_is_a_fault_in_a_hot_kernel_and_a_sines_stack_is_none(self, ledger, launches, kernels):
        x = torch.zeros(64, dtype=torch.float16, device="cuda")
        kernels.sine[(1,)](x)
        hot = set(ledger.cost.variants)
        kernels.matmul[(1,)](x, 1024, 64, num_stages=1, maxnreg=32)
        assert [bool(build.spilled_bytes) for build in launches.compile(hot)] == [False, True] and not ledger.faults
        launches.compile(ledger.cost.variants)
        assert kinds(ledger) == ["spill"]
