"""Has vLLM try each LoRA adapter before a job names it, since a load that fails within a step ends the engine."""

import asyncio
import logging
from functools import cache
from itertools import count
from typing import Any

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from kvrelay.core.protocol.wire import Adapter
from kvrelay.workers.vllm.messages import lora_path

logger = init_logger("vllm.kvrelay")

_METHOD = "kvrelay_try_lora"
_FIRST_ID = 1024  # vLLM warms up with adapters of lower ids.
_RETRY_S = 10.0  # A trial holds up the steps.


class LoraError(Exception):
    """The log has the cause."""


def install() -> None:
    """A general plug-in, since users may have a `--worker-extension-cls` of their own."""
    setattr(WorkerBase, _METHOD, _try_lora)


class Loras:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._ids = count(_FIRST_ID)  # They have 31 bits, so ones cut from the digests could collide.
        self._trials: dict[str, asyncio.Task[LoRARequest | None]] = {}  # By digest.
        # It would advise on tokenizers, with the first job that has any adapter.
        logging.getLogger("vllm.v1.engine.input_processor").addFilter(lambda it: "LoRA tokenizer" not in str(it.msg))

    async def request(self, adapter: Adapter) -> LoRARequest:
        if adapter.digest not in self._trials:
            self._trials[adapter.digest] = asyncio.create_task(self._try(adapter))
        if (request := await asyncio.shield(self._trials[adapter.digest])) is None:
            raise LoraError
        return request

    async def _try(self, adapter: Adapter) -> LoRARequest | None:
        number = next(self._ids)
        results = await self._engine.collective_rpc(_METHOD, args=(adapter.digest, number))
        cause = next((it for it in results if isinstance(it, str)), None)
        if cause is None and any(results):
            return _request(adapter.digest, number)
        # vLLM keeps an adapter that it has loaded in part, and would serve the base model for one that fits no layer.
        await self._engine.remove_lora(number)
        cause = cause or "none of its tensors has the name of one of vLLM's layers"
        logger.error("The adapter %r could not be loaded: %s", adapter.name, cause)
        asyncio.get_running_loop().call_later(_RETRY_S, self._trials.pop, adapter.digest)
        return None


def _request(digest: str, number: int) -> LoRARequest:
    """vLLM's block hashes cover the name and the path."""
    return LoRARequest(digest, number, lora_path(digest))


def _try_lora(worker: Any, digest: str, number: int) -> int | str:
    """Returns how many of this device's layers it changes, or the error.

    It must not raise: vLLM would leave the other devices' answers unread, and take them for those of its next call.
    """
    try:
        if current_platform.is_cpu():
            _spare_base_rows()
        worker.add_lora(_request(digest, number))
        manager = worker.model_runner.lora_manager._adapter_manager
        return len(manager.get_adapter(number).loras.keys() & manager.modules.keys())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@cache
def _spare_base_rows() -> None:
    """A row of the base model has the slot -1, which vLLM 0.32's products for a CPU take for the last slot."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    shrink = lora_ops.bgmv_shrink

    def shrink_adapted_rows(inputs: Any, weights: Any, output: Any, slots: Any, *args: Any) -> None:
        shrink(inputs, weights, output, slots, *args)
        output.masked_fill_((slots < 0)[:, None], 0)

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = shrink_adapted_rows
