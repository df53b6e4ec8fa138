"""The model with random weights that a step works on, and the ways to start it."""

import os
import random
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.benchmarks.harness.load import Burst, Workload, random_prompts, run_burst
from kvrelay.benchmarks.harness.random_adapter import write_adapter
from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.random_vision import VisionModel, write_vision_checkpoint
from kvrelay.benchmarks.harness.server import NO_SPECULATION, Server, serve

if TYPE_CHECKING:
    from kvrelay.workers.startup.worker import Worker


@dataclass(frozen=True, slots=True)
class Setup:
    device: str
    dtype: str
    config: dict[str, Any]
    folder: Path  # It holds the checkpoint, and room for others.
    serve_flags: tuple[str, ...] = ()  # The user's, which come last and so win.

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def long_prompt_tokens(self) -> int:
        return 4096 if self.on_gpu else 256

    @property
    def kv_bytes_a_token(self) -> int:
        """In a 16-bit format."""
        c = self.config
        head_dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
        return int(c["num_hidden_layers"] * c["num_key_value_heads"] * head_dim * 2 * 2)

    def changed(self, changes: dict[str, Any], dtype: str | None = None) -> "Setup":
        return self.with_model(self.config | changes, dtype)

    def with_model(self, config: dict[str, Any], dtype: str | None = None) -> "Setup":
        folder = write_checkpoint(Path(tempfile.mkdtemp(dir=self.folder)), config)
        return replace(self, config=config, folder=folder, dtype=dtype or self.dtype)

    def with_vision_model(self, model: VisionModel, dtype: str | None = None) -> "Setup":
        write_vision_checkpoint(folder := Path(tempfile.mkdtemp(dir=self.folder)), model)
        return replace(self, config=model.config["text_config"], folder=folder, dtype=dtype or self.dtype)

    def write_adapters(self, ranks: Iterable[int]) -> list[Path]:
        parent = Path(tempfile.mkdtemp(dir=self.folder))
        return [write_adapter(parent / f"adapter-{seed}", self.config, rank, seed) for seed, rank in enumerate(ranks)]

    @contextmanager
    def serve(self, *flags: str, cards: int = 1, timeout_s: float = 240) -> Iterator[Server]:
        """Speculation is off unless `flags` turn it on. At the end it prints the log, if that has a complaint."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:cards]
        model = [*f"--load-format dummy --device {self.device} --dtype {self.dtype}".split(), *NO_SPECULATION]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
        with serve(str(self.folder), *model, *flags, *self.serve_flags, env=env, timeout_s=timeout_s) as server:
            yield server
            if complaint := re.search(r"^.*(Traceback|ERROR|WARNING)", log := server.log.read_text(), re.MULTILINE):
                print(f"From the server's log:\n{log[complaint.start() :][:4000]}", file=sys.stderr, flush=True)

    def serve_hand_off(self, *flags: str) -> AbstractContextManager[Server]:
        """One step takes the whole long prompt, so no read overlaps the prefill and `transfer_ms` covers them all."""
        tokens = str(self.long_prompt_tokens)
        return self.serve("--disagg", "always", "--transfer", "nixl", "--max-num-batched-tokens", tokens, *flags)

    def prompts(self, seed: str, count: int, length: int) -> list[list[int]]:
        return random_prompts(random.Random(seed), count, length, self.config["vocab_size"])

    def bursts(self, server: Server, work: Workload, count: int) -> list[Burst]:
        """Each has fresh prompts."""
        prompts = (self.prompts(f"{work} {number}", work.streams, work.input_tokens) for number in range(count))
        return [run_burst(server.url, work, fresh) for fresh in prompts]

    def hand_offs(self, server: Server, count: int) -> list[Burst]:
        """Of the long prompt, after one that connects the workers. Raises unless NIXL moved all of each."""
        bursts = self.bursts(server, Workload(1, self.long_prompt_tokens, 4), count + 1)
        for report in (burst.replies[0].report() for burst in bursts):
            assert (report["transport"], report["transferred_tokens"]) == ("nixl", self.long_prompt_tokens), report
        return bursts[1:]

    def start_worker(self, blocks: int = 4096, **flags: Any) -> "Worker":
        """In this process, with a small pool, and no host tier unless `flags` give one."""
        from kvrelay.core.checkpoints.checkpoint import Checkpoint
        from kvrelay.core.config import ServeConfig
        from kvrelay.workers.startup.worker import Worker

        flags.setdefault("kv_host_blocks", 0)
        flags |= {"model": "random", "device": self.device, "load_format": "dummy", "disagg": "never"}
        worker = Worker(ServeConfig.model_validate(flags), Checkpoint.from_folder(self.folder))
        worker.load()
        groups = worker.rank.layout.groups
        worker.start(
            blocks * len(groups.windows) + worker.rank.max_num_seqs * groups.state_blocks, "127.0.0.1", b"secret"
        )
        return worker
