"""Brings a simulated worker up, through the same interface as a real one."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.context_length import context_length
from kvrelay.core.config import ServeConfig
from kvrelay.core.grammars import spellings_of
from kvrelay.core.images.layouts import layout_or_obstacle
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.kvtransfer.handoff import Identity, Read
from kvrelay.kvtransfer.transport import ReadEnded, Transport
from kvrelay.workers.engine.cache.groups import ALL_FULL
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.engine.tiers.copies import Copy, CopyEnded
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes
from kvrelay.workers.loop.preparation import EncoderThread, LoaderThreads
from kvrelay.workers.loop.worker_loop import WorkerLoop
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.sim.runner import ScriptedSequence, SimRunner
from kvrelay.workers.sim.timing import step_seconds
from kvrelay.workers.startup import interface

_DEFAULT_MODEL_LEN = 32768
_DEFAULT_POOL_TOKENS = 2**19
_BATCH_BLOCKS = 128


class SimTransport:
    """There is no KV, so a read ends at once."""

    name = "sim"
    endpoint = b"sim"

    def read(self, read: Read, ended: ReadEnded) -> None:
        ended(None)

    def forget(self, endpoint: bytes) -> None:
        """Nothing is connected."""

    def close(self) -> None:
        """No read is ever open."""


class SimCopier:
    def copy(self, copy: Copy, ended: CopyEnded) -> None:
        ended([])


class SimWorker:
    """The `WorkerInterface` of the simulated engine."""

    device_name = "sim"
    dtype_name = "no weights"
    kernels_name = progress = ""
    loop: WorkerLoop

    def __init__(self, config: ServeConfig, checkpoint: Checkpoint, tokenizer_folder: Path) -> None:
        self.transport: Transport | None = SimTransport()
        self._config = config
        self._checkpoint = checkpoint
        most = context_length(checkpoint.text_config) or config.max_model_len or _DEFAULT_MODEL_LEN
        self._max_model_len = interface.choose_max_model_len(config, checkpoint, most)
        tokenizer = Tokenizer(tokenizer_folder, config.trust_remote_code)
        self._vocab_size = max(_vocab_size(checkpoint), tokenizer.size)
        timing = partial(
            step_seconds, token_ms=config.sim_token_ms, prefill_tokens_per_s=config.sim_prefill_tokens_per_s
        )
        self._runner = SimRunner(tokenizer, timing)
        drafts = config.speculation != "off"
        self._matchers = MatcherFactory(partial(spellings_of, tokenizer), self._vocab_size, drafts=drafts)
        self._model_thread = ThreadPoolExecutor(1, "model")
        layout = layout_or_obstacle(checkpoint, config.max_images)
        self._takes_images, self._image_obstacle = (False, layout) if isinstance(layout, str) else (True, "")
        # With no weights, an adapter and an image only change a prompt's hashes.
        self._adapters, self._images = LoaderThreads(lambda *_: None, 1), EncoderThread(lambda *_: None)

    @classmethod
    def create(cls, setup: interface.WorkerSetup) -> Self:
        return cls(setup.config, setup.checkpoint, setup.find_tokenizer())

    @property
    def transport_name(self) -> str | None:
        return SimTransport.name if self._config.may_hand_off else None

    def open_group(self, host: str, secret: bytes) -> str:
        raise AssertionError("A simulated worker has no further ranks.")

    def check_room(self, sharers: int) -> None:
        """There are no weights to make room for."""

    def load(self) -> None:
        """There are no weights to load."""

    def size_pool(self, sharers: int, untouched: int = 0) -> tuple[int, Limits]:
        config = self._config
        blocks = config.kv_blocks or default_blocks(config, self._max_model_len)
        return blocks, self._limits(blocks)

    def start(
        self, num_blocks: int, host: str, secret: bytes, shared: interface.SetIdentity = interface.NO_DISK
    ) -> None:
        config = self._config
        identity = Identity(interface.fingerprint(config, self._checkpoint, self), SimTransport.endpoint, block_bytes=1)
        sizes, tiers = (num_blocks, *step_limits(config)), TierSizes(config.kv_host_blocks or 0, 0, _BATCH_BLOCKS)
        images = ImageCache(config.image_cache_tokens) if self._takes_images else None
        engine = interface.build_engine(
            config, identity, secret, *sizes, ScriptedSequence, ALL_FULL, tiers, self._speculation(), images
        )
        self.loop = WorkerLoop(
            engine,
            self._runner,
            self._model_thread,
            self._matchers,
            self.transport,
            host,
            secret,
            self._limits(num_blocks),
            config.step_timeout_s,
            config.async_scheduling,
            SimCopier(),
            self._adapters,
            self._images,
        )

    def close(self) -> None:
        if hasattr(self, "loop"):
            self.loop.close()
        self._model_thread.shutdown()
        for threads in (self._matchers, self._adapters, self._images):
            threads.close()

    def _limits(self, num_blocks: int) -> Limits:
        limits = interface.pool_limits(self._config, num_blocks, self._max_model_len, self._vocab_size)
        limits.takes_images, limits.image_obstacle = self._takes_images, self._image_obstacle
        method = self._config.speculation
        return replace(limits, speculation=method, takes_predictions=method != "off")

    def _speculation(self) -> SpeculationSettings | None:
        if (config := self._config).speculation == "off":
            return None
        return SpeculationSettings.for_batch(*step_limits(config), config.num_speculative_tokens)


def default_blocks(config: ServeConfig, max_model_len: int) -> int:
    return -(-max(_DEFAULT_POOL_TOKENS, max_model_len) // config.block_size)


def step_limits(config: ServeConfig) -> tuple[int, int]:
    """The most requests and the most tokens in a step. They default to a GPU's."""
    return config.max_num_seqs or 256, config.max_num_batched_tokens or 8192


def _vocab_size(checkpoint: Checkpoint) -> int:
    """0 if the config has no usable value. It may describe any architecture, or be absent."""
    value = checkpoint.text_config.get("vocab_size")
    return value if isinstance(value, int) and value > 1 else 0
