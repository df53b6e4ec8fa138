"""One device's part of a worker: its shard of the model, its KV pool, and the transport that serves the pool."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TypeVar

import torch

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.ram import gib
from kvrelay.core.protocol.wire import Adapter
from kvrelay.kvtransfer.open_transport import open_transport
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.collectives.collectives import Collectives
from kvrelay.workers.collectives.group_store import GroupStore
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.execution.draft_model import DraftModel
from kvrelay.workers.execution.extra_inputs import ImageFormat, ImageInput
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.checked import KernelMismatchError
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.loop.preparation import LoaderThreads
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.models.model import Model
from kvrelay.workers.offload.copier import RankCopier
from kvrelay.workers.parallel.messages import Done, OpenTiers
from kvrelay.workers.startup import interface, tiers, warmup
from kvrelay.workers.startup.cores import CoreShare
from kvrelay.workers.startup.device import choose_device
from kvrelay.workers.startup.images import TEXT_ONLY_ADVICE, Vision, load_vision
from kvrelay.workers.startup.speculation import DraftLoader, obstacle_to_speculation, speculation_settings
from kvrelay.workers.startup.weights_fit import dtype_name, too_large
from kvrelay.workers.tensors import memory
from kvrelay.workers.tensors.kv_cache import KVPool, PoolLayout, allocate_blocks
from kvrelay.workers.tensors.shard import Shard
from kvrelay.workers.vision.encoder import encoder_bytes

T = TypeVar("T")


class Rank:
    """Each start-up method runs through `submit`, on every rank at once. Warm-up steps are seeded, so ranks agree."""

    model: Model
    layout: PoolLayout
    runner: Runner

    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        cores: CoreShare | None,
        shard: Shard,
        ram_share: float = 1.0,
        draft: Checkpoint | None = None,
        find_adapter: Callable[[Adapter], Path] = interface.folder_of,
    ) -> None:
        self.device = choose_device(config.device)
        on_gpu = self.device.type == "cuda"
        self.dtype_name = dtype_name(config, self.device)
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.transport: Transport | None = None
        self.copier: RankCopier | None = None
        self.speculation: SpeculationSettings | None = None  # This and the next are known once it has loaded.
        self.speculation_obstacle = ""
        self.vision: Vision | None = None  # These two are the driver rank's.
        self.image_obstacle = ""
        self.memory_advice = ""  # For the end of an error about memory.
        self.image_format: ImageFormat | None = None
        self.adapters = LoaderThreads(self._fill_slot, config.lora_slots)
        self._filling = Lock()
        self._find_adapter = find_adapter
        self._checkpoint = checkpoint
        self._draft_loader = DraftLoader(config, draft) if draft else None
        self._draft: Model | None = None
        self._config = config
        self._ram_share = ram_share
        self._shard = shard
        self._cores = None if on_gpu else cores
        self._collectives: Collectives | None = None
        self.max_step_tokens = config.max_num_batched_tokens or (8192 if on_gpu else 512)
        self.max_num_seqs = min(config.max_num_seqs or (256 if on_gpu else 64), self.max_step_tokens)
        is_dummy, lora = config.load_format == "dummy", (config.lora_slots, config.lora_rank)
        self._loader = ModelLoader(
            checkpoint, is_dummy, config.trust_remote_code, shard, config.quantization, lora=lora
        )
        self.max_model_len = interface.choose_max_model_len(config, checkpoint, self._loader.max_model_len)
        # torch keeps thread pools and cuBLAS handles per thread, so one thread does all the model's work.
        self.model_thread = ThreadPoolExecutor(1, "model")

    def submit(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            try:
                with torch.inference_mode(), self.busy():
                    return work()
            except KernelMismatchError as error:  # From `check_kernels`, or from a packed matmul's first call.
                raise StartupError(f"The GPU kernels failed their self-check: {error}.") from error
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise StartupError(
                    f"Too little memory on {self.device}. Try fewer workers, or a lower "
                    "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization." + self.memory_advice
                ) from error

        return self.model_thread.submit(run)

    def busy(self) -> AbstractContextManager[None]:
        return self._cores.step() if self._cores else nullcontext()

    def check_room(self, sharers: int) -> Done:
        needed, free = self._loader.weight_bytes(self.dtype), memory.free_bytes(self.device)
        needed += self._draft_loader.weight_bytes(self.dtype) if self._draft_loader else 0
        if self._shard.rank == 0 and (tower := encoder_bytes(self._checkpoint, self._config, self.dtype)):
            needed, self.memory_advice = needed + tower, TEXT_ONLY_ADVICE
        if needed * sharers > free:
            holders, room = f"each of {self._count(sharers)}", f"{gib(free)} is free"
            raise StartupError(f"{too_large(self._config, self.device, needed, holders, room)}{self.memory_advice}")
        return Done(self._shard.rank, device=self.device.type)

    def join(self, store: GroupStore, host: str) -> None:
        self._collectives = Collectives(store, self._shard, self.device, host)

    def load(self) -> Done:
        config, device, dtype = self._config, self.device, self.dtype
        self.model = self._loader.load(device, dtype, _choose_kernels(device, dtype), self._collectives)
        kv_dtype = FP8 if config.kv_cache_dtype == "fp8" else dtype
        lay_out = partial(PoolLayout, self.model.layer_states, config.block_size, kv_dtype, self._shard)
        self.layout = lay_out()
        self.speculation_obstacle = obstacle_to_speculation(config, self.layout.groups)
        if config.speculation != "off" and not self.speculation_obstacle:
            self.speculation = speculation_settings(config, self.max_num_seqs, self.max_step_tokens, device, dtype)
        if self._draft_loader:
            self._draft, draft_layout = self._draft_loader.load(device, dtype, kv_dtype, _choose_kernels(device, dtype))
            self.layout = lay_out(draft_layout)
        if self._shard.rank == 0:
            prompt_tokens = self.max_step_tokens - self.max_num_seqs + 1
            vision = load_vision(config, self._checkpoint, device, dtype, prompt_tokens, self._cores)
            if isinstance(vision, str):
                self.image_obstacle = vision
            else:
                self.vision, self.image_format = vision, vision.format
        return Done(self._shard.rank)

    def warm_up(self) -> Done:
        if self.device.type == "cuda":
            runner = self._make_runner(
                allocate_blocks(self.layout, warmup.SHARED_BLOCKS, self.device), self.max_step_tokens
            )
            self.model.tune(runner.pool, self.max_step_tokens, self.max_model_len)
            # torch keeps these steps' working memory, so the pool is then sized from what is really left.
            torch.cuda.empty_cache()
            warmup.run_largest_steps(runner)
            if self.vision:
                self.vision.warm_up()
        return Done(self._shard.rank)

    def size_pool(self, sharers: int, untouched: int = 0) -> Done:
        config = self._config
        block_bytes, groups = self.layout.block_bytes, self.layout.groups
        host_blocks = tiers.given_host_blocks(config, self.layout) or 0
        promised = (untouched * self._shard.size + host_blocks * sharers) * block_bytes
        explicit = config.kv_blocks is not None
        room = memory.pool_bytes(self.device, sharers, config.gpu_memory_utilization, promised, explicit=explicit)
        room = max(0, room - self.vision.cache_bytes) if self.vision else room
        if self.device.type == "cuda":  # The warm-up's block tables were only a step wide.
            entries = len(groups.windows) * -(-self._longest(room // block_bytes) // config.block_size)
            room = max(0, room - 4 * self.max_num_seqs * entries)
        blocks = self.layout.blocks_for(config.kv_blocks or 1, self.max_step_tokens)
        blocks = blocks if explicit else max(blocks, room // block_bytes)
        if blocks * block_bytes > room:
            advice = "Lower --kv-blocks" if config.kv_blocks else "Try fewer workers or a smaller model"
            if host_blocks and self.device.type == "cpu":
                advice += ", or lower --kv-host-gb or --kv-host-blocks"
            raise StartupError(
                f"Too little memory on {self.device}: {blocks} KV block(s) take {gib(blocks * block_bytes)}, "
                f"and {gib(room)} is left for each of {self._count(sharers)}. {advice}.{self.memory_advice}"
            )
        return Done(self._shard.rank, num_blocks=blocks)

    def start(self, num_blocks: int, host: str, secret: bytes) -> Done:
        config = self._config
        # The last block is for probes of the links to write to.
        blocks = allocate_blocks(self.layout, num_blocks + 1, self.device)
        self.runner = runner = self._make_runner(blocks[:num_blocks], self._longest(num_blocks))
        if self.device.type == "cuda":
            warmup.check_kernels(runner)
            if self._draft:
                warmup.check_kernels(Runner(self._draft, runner.pool.of_draft(), runner.capacity))
            if self.model.capturable:
                runner.capture_graphs()
        # NIXL's port has no authentication. It is not opened just for pulls, unless the user has named it.
        choice = "tcp" if config.transfer == "auto" and not config.may_hand_off else config.transfer
        self.transport = open_transport(choice, blocks, host, secret, config.worker_timeout_s)
        return Done(self._shard.rank, transport=self.transport.name, endpoint=self.transport.endpoint)

    def size_host_tier(self) -> Done:
        return tiers.size_host_tier(self._config, self.layout, self.runner.pool.blocks, self._ram_share)

    def open_tiers(self, order: OpenTiers) -> Done:
        self.copier, done = tiers.open_tiers(self._config, self.layout, self.runner.pool.blocks, order)
        return done

    def close(self) -> None:
        """Ends all but the model's thread and the transport."""
        self.adapters.close()
        if self.vision:
            self.vision.encoder.close()
        if self.copier:
            self.copier.close()

    def _fill_slot(self, slot: int, adapter: Adapter) -> None:
        assert self.model.adapters
        folder = self._find_adapter(adapter)
        with self._filling:
            self.model.adapters.load(slot, folder, adapter)

    def _longest(self, num_blocks: int) -> int:
        return self.layout.groups.longest(num_blocks, self._config.block_size, self.max_step_tokens, self.max_model_len)

    def _make_runner(self, blocks: torch.Tensor, longest: int) -> Runner:
        verified = self.speculation.most_rows if self.speculation else 0
        capacity = Capacity(self.max_num_seqs, self.max_step_tokens, min(self.max_model_len, longest), verified)
        pool = KVPool(self.layout, blocks)
        drafter = partial(DraftModel, self._draft, pool.of_draft(), self.model.vocab_size) if self._draft else None
        images = ImageInput(self.image_format, self.dtype) if self.image_format else None
        return Runner(self.model, pool, capacity, self._collectives, drafter, images)

    def _count(self, sharers: int) -> str:
        return f"{sharers} {'worker' if self._shard.size == 1 else 'rank'}(s)"


def _choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return fastest_cpu_kernels(dtype)
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels  # Triton exists only for Linux.

    return TritonKernels.for_device(device)
