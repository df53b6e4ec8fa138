"""Brings a worker up, in stages, since workers that share a device must size their pools together."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import torch

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.grammars import spellings_of
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.core.wire import Limits
from kvrelay.kvtransfer.choice import open_transport
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers import memory, stages, trials
from kvrelay.workers.cores import CoreShare
from kvrelay.workers.graphs import DecodeGraphs
from kvrelay.workers.guides import GuideMaker
from kvrelay.workers.kernels.checked import KernelMismatchError
from kvrelay.workers.kernels.compiled import fastest_cpu_kernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kv_cache import LAYOUT, allocate_pool
from kvrelay.workers.loop import WorkerLoop
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.models.model import Model
from kvrelay.workers.runner import Runner
from kvrelay.workers.sequence import Choice, Step

T = TypeVar("T")


class Worker:
    """The `Stages` of the torch engine."""

    model: Model
    runner: Runner
    loop: WorkerLoop

    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        cores: CoreShare | None = None,
        tokenizer_folder: Path | None = None,
    ) -> None:
        self.device = _choose_device(config.device)
        self.device_name: str = self.device.type
        on_gpu = self.device.type == "cuda"
        self.dtype_name: str = config.dtype if config.dtype != "auto" else "bfloat16" if on_gpu else "float32"
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self.transport: Transport | None = None
        self._config = config
        self._checkpoint = checkpoint
        self._tokenizer_folder = tokenizer_folder or checkpoint.path
        self._guides: GuideMaker | None = None
        self._cores = None if on_gpu else cores
        self.max_step_tokens = config.max_num_batched_tokens or (8192 if on_gpu else 512)
        self.max_num_seqs = min(config.max_num_seqs or (256 if on_gpu else 64), self.max_step_tokens)
        self._loader = ModelLoader(checkpoint, config.load_format == "dummy", config.trust_remote_code)
        self._max_model_len = stages.choose_max_model_len(config, checkpoint, self._loader.max_model_len)
        # torch keeps thread pools and cuBLAS handles per thread, so one thread does all the model's work.
        self._model_thread = ThreadPoolExecutor(1, "model")

    def check_room(self, sharers: int) -> None:
        needed, free = self._loader.num_parameters * self.dtype.itemsize, memory.free_bytes(self.device)
        if needed * sharers > free:
            raise StartupError(
                f"Too little memory on {self.device}: the weights take {memory.gib(needed)} in "
                f"{self.dtype_name} for each of {sharers} worker(s), and {memory.gib(free)} is free. "
                "Try fewer workers (--prefill 0), a 16-bit --dtype, or a smaller model."
            )

    def load(self) -> None:
        self._on_model_thread(self._load)

    def plan_pool(self, sharers: int) -> tuple[int, Limits]:
        config = self._config
        block_bytes = self.model.kv_shape.block_bytes(config.block_size, self.dtype)
        room = memory.pool_bytes(
            self.device, sharers, config.gpu_memory_utilization, explicit=config.kv_blocks is not None
        )
        blocks = config.kv_blocks or max(1, room // block_bytes)
        if blocks * block_bytes > room:
            advice = "Lower --kv-blocks" if config.kv_blocks else "Try fewer workers or a smaller model"
            raise StartupError(
                f"Too little memory on {self.device}: {blocks} KV block(s) take {memory.gib(blocks * block_bytes)}, "
                f"and {memory.gib(room)} is left for each of {sharers} worker(s). {advice}."
            )
        return blocks, stages.pool_limits(config, blocks, self._max_model_len, self.model.vocab_size)

    def start(self, num_blocks: int, host: str, secret: bytes) -> None:
        config = self._config
        self._on_model_thread(lambda: self._prepare_runner(num_blocks))
        pool = self.runner.pool
        if config.may_hand_off:
            self.transport = open_transport(config.transfer, pool, host, secret, config.worker_timeout_s)
        fingerprint = stages.fingerprint(config, self._checkpoint, self)
        fingerprint["layout"] = f"{LAYOUT} {tuple(pool.shape[1:])}"
        identity = Identity(fingerprint, self.transport.endpoint if self.transport else b"", pool[0].nbytes)
        engine = stages.build_engine(config, identity, secret, num_blocks, self.max_num_seqs, self.max_step_tokens)
        self._guides = GuideMaker(self._read_spellings, self.model.vocab_size)
        self.loop = WorkerLoop(
            engine,
            self._run_step,
            self._model_thread,
            self._guides,
            self.transport,
            host,
            secret,
            stages.pool_limits(config, num_blocks, self._max_model_len, self.model.vocab_size),
            config.step_timeout_s,
        )

    def close(self) -> None:
        self._model_thread.shutdown()
        if self._guides:
            self._guides.close()
        if self.transport:
            self.transport.close()

    def _run_step(self, step: Step) -> list[Choice]:
        with self._cores.step() if self._cores else nullcontext():
            return self.runner.run(step)

    def _load(self) -> None:
        self.model = self._loader.load(self.device, self.dtype, _choose_kernels(self.device, self.dtype))
        if self.device.type == "cuda":
            # torch keeps this step's working memory, so the pool is then sized from what is really left.
            torch.cuda.empty_cache()
            runner = Runner(self.model, self._allocate(1))
            for tokens in (self.max_step_tokens, self.max_num_seqs):  # A prefill, then a decode.
                runner.run(trials.largest_step(runner, self.max_num_seqs, tokens, self._max_model_len))

    def _prepare_runner(self, num_blocks: int) -> None:
        self.runner = Runner(self.model, self._allocate(num_blocks))
        if self.device.type != "cuda":
            return
        try:
            trials.check_kernels(self.runner, self.max_num_seqs, self._max_model_len)
        except KernelMismatchError as error:
            raise StartupError(f"The GPU kernels failed their self-check: {error}.") from error
        if self.model.capturable:
            self.runner.graphs = DecodeGraphs(self.model, self.runner.pool, self.max_num_seqs, self._max_model_len)

    def _allocate(self, num_blocks: int) -> torch.Tensor:
        return allocate_pool(self.model.kv_shape, num_blocks, self._config.block_size, self.dtype, self.device)

    def _on_model_thread(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with torch.inference_mode(), self._cores.step() if self._cores else nullcontext():
                return work()

        try:
            return self._model_thread.submit(run).result()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"Too little memory on {self.device} while the worker started. Try fewer workers, or a lower "
                "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
            ) from error

    def _read_spellings(self) -> list[bytes]:
        return spellings_of(Tokenizer(self._tokenizer_folder, self._config.trust_remote_code))


def _choose_device(choice: str) -> torch.device:
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if choice == "cuda":
        raise StartupError(f"--device cuda cannot be used: torch {torch.__version__} finds no GPU.")
    return torch.device("cpu")


def _choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return fastest_cpu_kernels(dtype)
    from kvrelay.workers.kernels.cuda import TritonKernels  # Triton exists only for Linux.

    return TritonKernels(torch.cuda.get_device_properties(device).multi_processor_count)
