"""One model on one fake card: the worker's real start-up, the scenarios, and then the compiles."""

import json
import tempfile
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.kernels import Build, Launches
from kvrelay.benchmarks.gpu_dry_run.ledger import Cost, Fault, Ledger
from kvrelay.benchmarks.gpu_dry_run.runtime import fake_cuda, fake_tensors
from kvrelay.benchmarks.gpu_dry_run.scenarios import SCENARIOS, TOP_P_256, Scenario
from kvrelay.benchmarks.gpu_dry_run.tensors import StoppedError
from kvrelay.benchmarks.gpu_dry_run.traffic import StepCost, Traffic
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.workers.kernels.cases import layer_state
from kvrelay.workers.kernels.cases.attention import CASES, REAL_CASES, run_case
from kvrelay.workers.kernels.cases.moe import MOE_CASES, run_moe_case
from kvrelay.workers.kernels.cases.products import launch_products
from kvrelay.workers.kernels.cuda.all_reduce import OneShotSum
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.startup.worker import Worker
from kvrelay.workers.tensors.kv_cache import allocate_blocks

MIB = 2**20
_SAMPLER_KERNELS, _SAMPLER_BYTES, _SAMPLER_PEAK = 4, 10**9, 150 * MIB

_CONFIG = ServeConfig(model="dry run", device="cuda", load_format="dummy", disagg="never")


@dataclass(slots=True)
class Report:
    memory: dict[str, int] = field(default_factory=dict)  # In bytes, after start-up.
    kv_bytes_a_token: int = 0
    steps: dict[str, StepCost] = field(default_factory=dict)  # By scenario.
    builds: list[Build] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def run_model(
    card: FakeCard, model: dict[str, Any], scenarios: Sequence[Scenario] = SCENARIOS, *, compiles: bool = True
) -> Report:
    report, hot = Report(), set[Hashable]()
    with (
        fake_cuda(card) as ledger,
        (launches := Launches(card, ledger)).recording(),
        _going_on(ledger, "start-up"),
        _worker(model, ledger) as worker,
    ):
        room = _start(worker, card, ledger, report)
        idle_bytes = ledger.memory.in_use
        for scenario in scenarios:
            with _going_on(ledger, scenario.name), torch.inference_mode():
                shown, steps = Traffic(_CONFIG, worker, ledger, idle_bytes).play(scenario)
                report.steps[scenario.name] = shown
                hot.update(*(cost.variants for step in steps for cost in (step.forward, step.sampling)))
                if (peak := max(step.peak_bytes for step in steps)) > room:
                    ledger.fault("memory", f"'{scenario.name}' peaks at {_mib(peak)}, and {_mib(room)} is held")
                if scenario is TOP_P_256:
                    _check_sampler(shown.sampling, ledger)
    report.builds = launches.compile(hot) if compiles else []
    report.faults = list(ledger.faults)
    return report


def run_cases(card: FakeCard) -> Report:
    """Compiles each kind of layer state and of weight, odd heads, float32, and the ranks' sum."""
    published = Cost()  # What real models' shapes launch, where a spill counts.
    with fake_cuda(card) as ledger, (launches := Launches(card, ledger)).recording(), _going_on(ledger, "the cases"):
        device = torch.device("cuda", 0)
        kernels = TritonKernels.for_device(device)
        for case in REAL_CASES.values():
            run_case(kernels, case, device, torch.bfloat16)
        for latent in layer_state.REAL_LATENT_CASES.values():
            layer_state.run_latent_case(kernels, latent, device, torch.bfloat16)
        for scan in layer_state.REAL_RECURRENT_CASES.values():
            layer_state.run_recurrent_case(kernels, scan, device, torch.bfloat16)
        published.include(ledger.cost)
        for name in "odd delta net", "odd Mamba":
            layer_state.run_recurrent_case(kernels, layer_state.RECURRENT_CASES[name], device, torch.float32)
        for case in CASES.values():
            run_case(kernels, case, device, torch.bfloat16)
        run_case(kernels, CASES["odd sizes"], device, torch.float32)
        run_moe_case(kernels, MOE_CASES["odd experts"], device, torch.float32)
        OneShotSum([0] * 8, 0, device)(torch.empty(4096, dtype=torch.bfloat16, device=device))
        with ledger.measuring() as products:
            launch_products(kernels, device)
        published.include(products)
    return Report(builds=launches.compile(published.variants), faults=list(ledger.faults))


@contextmanager
def _worker(model: dict[str, Any], ledger: Ledger) -> Iterator[Worker]:
    """A real worker with no sockets. Its self-check launches the kernels, but has no values to compare."""

    def allocate(*args: Any) -> torch.Tensor:
        ledger.kv_pool = ledger.memory.allocation_of(pool := allocate_blocks(*args))
        return pool

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("kvrelay.workers.startup.worker.WorkerLoop"),
        mock.patch("kvrelay.workers.startup.warmup.CheckedKernels", lambda fast: fast),
        mock.patch("kvrelay.workers.startup.rank.allocate_blocks", allocate),
    ):
        Path(folder, "config.json").write_text(json.dumps(model))
        worker = Worker(_CONFIG, Checkpoint.from_folder(Path(folder)))
        on_model_thread = ExitStack()
        worker.rank.model_thread.submit(on_model_thread.enter_context, fake_tensors(ledger)).result()
        try:
            yield worker
        finally:
            worker.rank.model_thread.submit(on_model_thread.close).result()
            worker.close()


def _start(worker: Worker, card: FakeCard, ledger: Ledger, report: Report) -> int:
    """Starts the worker, and returns the bytes that torch's cache holds for steps."""
    memory = ledger.memory
    worker.check_room(1)
    worker.load()
    room, warm, times_emptied = memory.cached, memory.reserved, memory.times_emptied
    blocks, _ = worker.size_pool(1)
    worker.start(blocks, "127.0.0.1", b"secret")
    pool, ledger.serving = worker.runner.pool.blocks, True

    if memory.times_emptied > times_emptied:
        ledger.fault("memory", f"torch's cache is emptied after the warm-up, which releases its {_mib(room)}")
    added = memory.in_use + memory.in_graphs - pool.nbytes - (warm - room)
    if (excess := warm + pool.nbytes + added - _CONFIG.gpu_memory_utilization * card.total_memory) > 0:
        ledger.fault("memory", f"Graphs and buffers take {_mib(added)}, which is {_mib(excess)} more than was left")
    report.memory = {"the model": warm - room, "steps": room, "the pool": pool.nbytes, "graphs and buffers": added}
    report.kv_bytes_a_token = pool[0].nbytes // _CONFIG.block_size
    return room


def _check_sampler(cost: Cost, ledger: Ledger) -> None:
    for what, used, most in (
        ("launches", cost.kernels, _SAMPLER_KERNELS),
        ("bytes of operands", cost.operand_bytes, _SAMPLER_BYTES),
        ("bytes at the peak", cost.peak_bytes, _SAMPLER_PEAK),
    ):
        if used > most:
            ledger.fault("sampler", f"Top-p on 256 rows takes {used:,} {what}, and may take {most:,}")


@contextmanager
def _going_on(ledger: Ledger, name: str) -> Iterator[None]:
    """Records an exception as a fault and goes on, so that one run shows every fault."""
    try:
        yield
    except StoppedError:
        pass
    except Exception as error:
        ledger.fault("error", f"'{name}' failed:\n{''.join(traceback.format_exception(error, limit=-4))}")


def _mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"
