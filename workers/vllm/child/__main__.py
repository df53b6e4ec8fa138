"""The front: starts vLLM's engine from its usual arguments, and gives it the adapter's jobs.

Results do not come back this way. The plug-in sends them from each scheduler, which saves a process on every token.
"""

import asyncio
import sys
import time

import msgspec
import uvloop
import zmq.asyncio
from vllm import AsyncEngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.abilities import kv_format
from kvrelay.workers.vllm.child.link import connect


async def serve(arguments: AsyncEngineArgs) -> None:
    # The context sets vLLM's default batch sizes, and `vllm serve` gives the other nodes this one.
    engine = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)
    if "generate" not in await engine.get_supported_tasks():
        raise ValueError("This model does not generate text.")
    # The output handler gets no outputs, but ends when one of vLLM's processes dies.
    tasks = [asyncio.create_task(_take_orders(engine)), engine.output_handler]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


async def _take_orders(engine: AsyncLLM) -> None:
    link = connect(zmq.asyncio.Context().socket(zmq.DEALER), messages.FRONT)
    await link.send(msgspec.msgpack.encode(messages.Started(kv_format(engine.vllm_config))))
    while True:
        match order := messages.to_front.decode(await link.recv()):
            case messages.Abort(job):
                await engine.engine_core.abort_requests_async([str(job)])
            case messages.Add(job, rank):
                try:
                    request = _request(engine, order)
                except Exception as error:  # vLLM's checks raise several kinds, and one job's must not end the others.
                    await link.send(msgspec.msgpack.encode(messages.Refused(job, rank, str(error))))
                else:
                    await engine.engine_core.add_request_async(request)


def _request(engine: AsyncLLM, add: messages.Add) -> EngineCoreRequest:
    extra: dict[str, object] = {}
    if add.constraint:
        extra[messages.CONSTRAINT_ARGUMENT] = msgspec.msgpack.encode(add.constraint)
    if add.exports or add.ticket:
        extra["kv_transfer_params"] = msgspec.msgpack.decode(add.ticket) if add.ticket else {"do_remote_decode": True}
    if add.reports_hits:
        extra["kv_cache_report_mode"] = "full"
    params = SamplingParams(**add.sampling, ignore_eos=True, detokenize=False, extra_args=extra, skip_clone=True)
    prompt = {"type": "token", "prompt_token_ids": add.tokens, "cache_salt": add.cache_salt or None}
    request = engine.input_processor.process_inputs(
        str(add.job), prompt, params, ("generate",), time.time() - add.age_s, data_parallel_rank=add.rank
    )
    # These are what `min_tokens` holds back. vLLM adds the checkpoint's own, which the request may not stop at.
    request.sampling_params.all_stop_token_ids.intersection_update(params.stop_token_ids)
    return request


def main() -> None:
    # An abbreviation could stand for a flag that kvrelay has set, and has refused by its full name.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM", usage="", allow_abbrev=False))
    uvloop.run(serve(AsyncEngineArgs.from_cli_args(parser.parse_args())))
    sys.exit(1)


if __name__ == "__main__":
    main()
