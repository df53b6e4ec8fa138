"""One model on one fake card: the worker's real start-up, the scenarios, and then the compiles."""

import tempfile
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.draft_traffic import DraftTraffic
from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.fake_card.copy_threads import CopyThreads
from kvrelay.benchmarks.gpu_dry_run.fake_card.host import CARDS_IN_A_NODE
from kvrelay.benchmarks.gpu_dry_run.fake_card.kernels import Build, Launches
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Cost, Fault, Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.ranks import other_ranks
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import fake_cuda, fake_tensors
from kvrelay.benchmarks.gpu_dry_run.fake_card.side_threads import IMAGES, side_threads
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import StoppedError
from kvrelay.benchmarks.gpu_dry_run.loading.folder import checkpoint_of
from kvrelay.benchmarks.gpu_dry_run.loading.whole import WholeModel
from kvrelay.benchmarks.gpu_dry_run.request_traffic import RequestTraffic, write_adapters
from kvrelay.benchmarks.gpu_dry_run.scenarios import FAMILY_SCENARIOS, SCENARIOS, TOP_P_256, Scenario, scenarios_for
from kvrelay.benchmarks.gpu_dry_run.tier_traffic import TierTraffic
from kvrelay.benchmarks.gpu_dry_run.traffic import StepCost, Traffic, new_engine
from kvrelay.benchmarks.harness.published.catalogue import Files, Published
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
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
_SAMPLER_VOCABULARY = 151_936  # A larger one may take more bytes, in proportion.
_MOST_MISJUDGED = 0.02  # Of the weights' size.
_SMALL_CARD_BYTES = 64 * 2**30  # With less, a published checkpoint may need twice its ranks.


@dataclass(slots=True)
class Report:
    ranks: int = 1
    layers: int = 0  # Those that ran.
    memory: dict[str, int] = field(default_factory=dict)  # In bytes, after start-up.
    steps: dict[str, StepCost] = field(default_factory=dict)  # By scenario.
    builds: list[Build] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def run_model(
    card: FakeCard,
    files: Files,
    scenarios: Sequence[Scenario] = SCENARIOS,
    *,
    ranks: int = 1,
    whole: WholeModel | None = None,
    draft: Files | None = None,
    compiles: bool = True,
    **flags: Any,
) -> Report:
    """`files` may have a few of the layers of `whole`. `flags` are fields of `ServeConfig`."""
    report, hot = Report(ranks, files.text_config["num_hidden_layers"]), set[Hashable]()
    flags["load_format"] = "auto" if files.tensors else "dummy"
    flags["speculative_model"] = "draft" if draft else None
    config = ServeConfig(model="dry run", device="cuda", disagg="never", **flags)
    with (
        fake_cuda(card) as ledger,
        (launches := Launches(card, ledger)).recording(),
        _going_on(ledger, "start-up"),
        whole.around_fewer_layers(ledger) if whole else nullcontext(),
        (threads := CopyThreads(ledger)).installed(),
        mock.patch("kvrelay.workers.startup.worker.WorkerLoop") as loop,  # So that it has no sockets.
        side_threads(ledger),
        _worker(config, files, draft, ranks, ledger) as worker,
        tempfile.TemporaryDirectory() as folder,
    ):
        room = _start(worker, config.gpu_memory_utilization * card.total_memory, ledger, report)
        idle_bytes, rank, adapters = ledger.memory.in_use, worker.rank, []
        if files.processor and not rank.vision:
            ledger.fault("refused", f"It takes no images: {rank.image_obstacle}")
        scenarios = scenarios_for(scenarios, config.lora_slots, bool(rank.vision), bool(rank.speculation))
        if bank := rank.model.adapters:
            adapters = write_adapters(Path(folder), bank, max(it.adapters for it in scenarios))
        for scenario in scenarios:
            with _going_on(ledger, scenario.name), torch.inference_mode():
                engine = new_engine(config, worker, speculates=bool(scenario.drafts))
                if scenario.adapters or scenario.pictures:
                    traffic: Traffic = RequestTraffic(engine, worker, ledger, idle_bytes, adapters)
                else:
                    traffic = (DraftTraffic if scenario.drafts else Traffic)(engine, worker, ledger, idle_bytes)
                shown, steps = traffic.play(scenario)
                report.steps[scenario.name] = shown
                hot.update(*(cost.variants for step in steps for cost in (step.forward, step.sampling)))
                if (peak := max(step.peak_bytes for step in steps)) > room:
                    ledger.fault("memory", f"'{scenario.name}' peaks at {_mib(peak)}, and {_mib(room)} is held")
                if scenario is TOP_P_256:
                    _check_sampler(shown.sampling, worker.rank.model.vocab_size, ledger)
        if (held := ledger.memory.held_by(IMAGES)) > (kept := report.memory.get("images", 0)):
            ledger.fault("memory", f"Images take {_mib(held)}, and {_mib(kept)} is kept for them")
        with _going_on(ledger, "the host tier"), torch.inference_mode():
            TierTraffic(loop.call_args.args[0], worker, ledger, threads).check()
    report.builds = launches.compile(hot) if compiles else []
    report.faults = list(ledger.faults)
    return report


def run_published(card: FakeCard, published: Published, *, compiles: bool = True, **flags: Any) -> Report:
    """Loads all the layers. A worker then runs a few of them, with the memory and the pool of all."""
    ledger, report, ranks = Ledger(), Report(), published.ranks
    with _going_on(ledger, "loading"):
        whole = WholeModel.load(card, published, ranks, flags.get("quantization"))
        if card.total_memory < _SMALL_CARD_BYTES and whole.weight_bytes > 0.7 * card.total_memory:
            whole = WholeModel.load(card, published, ranks := 2 * ranks, flags.get("quantization"))
        if abs(whole.predicted_bytes / whole.weight_bytes - 1) > _MOST_MISJUDGED:
            sizes = f"{_mib(whole.weight_bytes)}, and the config alone gave {_mib(whole.predicted_bytes)}"
            ledger.fault("memory", f"The weights take {sizes}")
        cut = published.cut()
        report = run_model(card, cut, FAMILY_SCENARIOS, ranks=ranks, whole=whole, compiles=compiles, **flags)
    report.faults[:0] = ledger.faults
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
        launch_products(kernels, device)
        published.include(ledger.cost)
        for name in "odd delta net", "odd Mamba":
            layer_state.run_recurrent_case(kernels, layer_state.RECURRENT_CASES[name], device, torch.float32)
        for case in CASES.values():
            run_case(kernels, case, device, torch.bfloat16)
        run_case(kernels, CASES["odd sizes"], device, torch.float32)
        run_moe_case(kernels, MOE_CASES["odd experts"], device, torch.float32)
        OneShotSum([0] * 8, 0, device)(torch.empty(4096, dtype=torch.bfloat16, device=device))
    return Report(builds=launches.compile(published.variants), faults=list(ledger.faults))


@contextmanager
def _worker(config: ServeConfig, files: Files, draft: Files | None, ranks: int, ledger: Ledger) -> Iterator[Worker]:
    """A real worker. Its self-check launches the kernels, but has no values to compare."""

    def allocate(*args: Any) -> torch.Tensor:
        ledger.kv_pool = ledger.memory.allocation_of(pool := allocate_blocks(*args))
        return pool

    with (
        checkpoint_of(draft) if draft else nullcontext() as draft_checkpoint,
        checkpoint_of(files) as checkpoint,
        other_ranks(ledger),
        mock.patch("kvrelay.workers.startup.warmup.CheckedKernels", lambda fast: fast),
        mock.patch("kvrelay.workers.kernels.cuda.products.matmul.compare", lambda *args: None),
        mock.patch("kvrelay.workers.startup.rank.allocate_blocks", allocate),
    ):
        worker = Worker(config, checkpoint, size=ranks, ram_share=1 / CARDS_IN_A_NODE, draft=draft_checkpoint)
        on_model_thread = ExitStack()
        try:
            if ranks > 1:
                worker.open_group("127.0.0.1", b"secret")
            worker.check_room(1)  # First, as it uses `meta` tensors that are not on the card.
            worker.rank.model_thread.submit(on_model_thread.enter_context, fake_tensors(ledger)).result()
            yield worker
        finally:
            worker.rank.model_thread.submit(on_model_thread.close).result()
            worker.close()


def _start(worker: Worker, allowed_bytes: float, ledger: Ledger, report: Report) -> int:
    """Starts the worker, and returns the bytes that torch's cache holds for steps."""
    memory = ledger.memory
    worker.load()
    room, warm, times_emptied = memory.cached, memory.reserved, memory.times_emptied
    blocks, _ = worker.size_pool(1)
    worker.start(blocks, "127.0.0.1", b"secret")
    pool, ledger.serving = worker.runner.pool.blocks, True

    if memory.times_emptied > times_emptied:
        ledger.fault("memory", f"torch's cache is emptied after the warm-up, which releases its {_mib(room)}")
    added = memory.in_use + memory.in_other_pools - pool.nbytes - (warm - room)
    embeddings = worker.rank.vision.cache_bytes if worker.rank.vision else 0
    if (excess := warm + pool.nbytes + added + embeddings - allowed_bytes) > 0:
        ledger.fault("memory", f"Graphs and buffers take {_mib(added)}, which is {_mib(excess)} more than was left")
    report.memory = {"the model": warm - room - (tower := memory.held_by(IMAGES)), "steps": room}
    report.memory |= {"images": tower + embeddings} if embeddings else {}
    report.memory |= {"the pool": pool.nbytes, "graphs and buffers": added}
    return room


def _check_sampler(cost: Cost, vocab_size: int, ledger: Ledger) -> None:
    scale = max(1, vocab_size / _SAMPLER_VOCABULARY)
    for what, used, most in (
        ("launches", cost.kernels, _SAMPLER_KERNELS),
        ("bytes of operands", cost.operand_bytes, int(scale * _SAMPLER_BYTES)),
        ("bytes at the peak", cost.peak_bytes, int(scale * _SAMPLER_PEAK)),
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
    except StartupError as error:
        ledger.fault("refused", str(error))
    except Exception as error:
        ledger.fault("error", f"'{name}' failed:\n{''.join(traceback.format_exception(error, limit=-4))}")


def _mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"
