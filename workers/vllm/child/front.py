"""Gives the adapter's jobs to vLLM's engine. One whose LoRA adapter or images take time lets the others pass."""

import asyncio
import time
from typing import Any

import msgspec
import zmq.asyncio
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.loras import LoraError, Loras
from kvrelay.workers.vllm.child.pictures import Pictures


class Front:
    def __init__(self, engine: Any, link: zmq.asyncio.Socket, loras: Loras, pictures: Pictures) -> None:
        self._engine = engine
        self._link = link
        self._loras = loras
        self._pictures = pictures
        self._preparing: dict[int, tuple[asyncio.Task[None], messages.Add]] = {}  # By job.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                match order := messages.to_front.decode(await self._link.recv()):
                    case messages.Abort(job) if job in self._preparing:
                        task, add = self._preparing.pop(job)
                        task.cancel()
                        await self._refuse(add, "it was aborted")  # Or the adapter would wait for vLLM to turn.
                    case messages.Abort(job):
                        await self._engine.engine_core.abort_requests_async([str(job)])
                    case messages.Add(job) if order.adapter or order.images:
                        self._preparing[job] = tasks.create_task(self._add(order)), order
                    case messages.Add():
                        await self._add(order)

    async def _add(self, add: messages.Add) -> None:
        try:
            try:
                request = await self._request(add)
            finally:
                self._preparing.pop(add.job, None)
        except LoraError:
            await self._refuse(add, "", lacks_adapter=True)
        except Exception as error:  # vLLM's checks raise several kinds, and one job's must not end the others.
            await self._refuse(add, str(error))
        else:
            await self._engine.engine_core.add_request_async(request)

    async def _refuse(self, add: messages.Add, reason: str, *, lacks_adapter: bool = False) -> None:
        await self._link.send(msgspec.msgpack.encode(messages.Refused(add.job, add.rank, reason, lacks_adapter)))

    async def _request(self, add: messages.Add) -> EngineCoreRequest:
        arrived_at, params = time.time() - add.age_s, _sampling_params(add)
        lora = await self._loras.request(add.adapter) if add.adapter else None
        prompt = {"type": "token", "prompt_token_ids": add.tokens, "cache_salt": add.cache_salt or None}
        if add.images:
            prompt |= await self._pictures.prompt(add.tokens, add.images)
        request = self._engine.input_processor.process_inputs(
            str(add.job), prompt, params, ("generate",), arrived_at, lora, data_parallel_rank=add.rank
        )
        # These are what `min_tokens` holds back. vLLM adds the checkpoint's own, which the request may not stop at.
        request.sampling_params.all_stop_token_ids.intersection_update(params.stop_token_ids)
        return request


def _sampling_params(add: messages.Add) -> SamplingParams:
    extra: dict[str, object] = {}
    if add.constraint:
        extra[messages.CONSTRAINT_ARGUMENT] = msgspec.msgpack.encode(add.constraint)
    if add.exports or add.ticket:
        extra["kv_transfer_params"] = msgspec.msgpack.decode(add.ticket) if add.ticket else {"do_remote_decode": True}
    if add.reports_hits:
        extra["kv_cache_report_mode"] = "full"
    return SamplingParams(**add.sampling, ignore_eos=True, detokenize=False, extra_args=extra, skip_clone=True)
