"""What the GPU check and the GPU benchmark share: a model with random weights, and a process for each step."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from kvrelay.benchmarks.load import Burst, Workload, random_prompts, run_burst
from kvrelay.benchmarks.random_model import LLAMA_8B, TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.server import Server, serve

if TYPE_CHECKING:
    from kvrelay.workers.worker import Worker

T = TypeVar("T")

_TOTAL_S, _EACH_S = 540, 240


@dataclass(frozen=True, slots=True)
class Setup:
    device: str
    dtype: str
    config: dict[str, Any]
    long_prompt_tokens: int
    folder: Path  # It holds the checkpoint, and room for others.

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def long_prompt_kv_bytes(self) -> int:
        c = self.config
        head_dim = c["hidden_size"] // c["num_attention_heads"]
        return int(self.long_prompt_tokens * c["num_hidden_layers"] * c["num_key_value_heads"] * head_dim * 2 * 2)

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        one_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        model = f"--load-format dummy --device {self.device} --dtype {self.dtype}".split()
        return serve(str(self.folder), *model, *flags, env=os.environ | one_card)

    def serve_hand_off(self) -> AbstractContextManager[Server]:
        """One step takes the whole long prompt, so no read overlaps the prefill and `transfer_ms` covers them all."""
        tokens = str(self.long_prompt_tokens)
        return self.serve("--disagg", "always", "--transfer", "nixl", "--max-num-batched-tokens", tokens)

    def bursts(self, server: Server, work: Workload, count: int) -> list[Burst]:
        rng, vocab_size = random.Random(str(work)), self.config["vocab_size"]
        prompts = (random_prompts(rng, work.streams, work.input_tokens, vocab_size) for _ in range(count))
        return [run_burst(server.url, work, fresh) for fresh in prompts]

    def start_worker(self, config_changes: dict[str, Any], **flags: Any) -> "Worker":
        """In this process, with a small pool."""
        from kvrelay.core.checkpoint import Checkpoint
        from kvrelay.core.config import ServeConfig
        from kvrelay.workers.worker import Worker

        checkpoint = Checkpoint.from_folder(write_checkpoint(self.folder / "changed", self.config | config_changes))
        flags |= {"model": "changed", "device": self.device, "load_format": "dummy", "prefill": 0}
        worker = Worker(ServeConfig.model_validate(flags), checkpoint)
        worker.load()
        worker.start(4096, "127.0.0.1", b"secret")
        return worker


class Steps:
    """Each step gets a process, so that it finds the GPU empty and a fault or a hang in one spares the others."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.failed = False
        self._deadline = time.monotonic() + _TOTAL_S

    def run(self, name: str, step: Callable[[Setup], T]) -> T | None:
        """Prints the verdict, and the result if that is text. None: it failed."""
        started, result = time.monotonic(), None
        seconds = max(0, min(_EACH_S, self._deadline - started))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            process = psutil.Process(pool.submit(os.getpid).result())
            try:
                result = pool.submit(step, self.setup).result(seconds)
                detail = f": {result}" if isinstance(result, str) else ""
            except TimeoutError:
                detail = f": it did not end within {seconds:.0f} s"
                for hung in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        hung.kill()
            except Exception as error:
                traceback.print_exception(error)
                detail = f": {error!r:.300}"
        self.failed |= result is None
        verdict = "FAILED" if result is None else "ok"
        print(f"{verdict:6} {name} ({time.monotonic() - started:.0f} s){detail}", flush=True)
        return result


@contextmanager
def command(description: str | None, names: list[str]) -> Iterator[tuple[Steps, list[str]]]:
    """Reads the command line, yields the names that it picks, and exits with 1 if a step failed."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    os.environ |= {"TRITON_INTERPRET": str(int(args.rehearse)), "HF_HUB_OFFLINE": "1"}
    if args.rehearse:
        print("A rehearsal on the CPU. No GPU is checked, and no figure says anything about one.")
    else:
        import torch

        if not torch.cuda.device_count():
            sys.exit("error: torch finds no GPU. Use --rehearse to try the script on the CPU.")
    with tempfile.TemporaryDirectory() as name:
        if args.rehearse:
            setup = Setup("cpu", "float16", TINY_LLAMA, 256, Path(name))
        else:
            setup = Setup("cuda", "bfloat16", LLAMA_8B, 4096, Path(name))
        write_checkpoint(setup.folder, setup.config)
        yield (steps := Steps(setup)), args.only
    sys.exit(int(steps.failed))
