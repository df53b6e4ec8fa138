"""The front: starts vLLM's engine from its usual arguments, and gives it the adapter's jobs.

Results do not come back this way. The plug-in sends them from each scheduler, which saves a process on every token.
"""

import asyncio
import sys

import msgspec
import uvloop
import zmq.asyncio
from vllm import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.abilities import kv_format
from kvrelay.workers.vllm.child.front import Front
from kvrelay.workers.vllm.child.link import connect
from kvrelay.workers.vllm.child.loras import Loras
from kvrelay.workers.vllm.child.pictures import Pictures


async def serve(arguments: AsyncEngineArgs) -> None:
    cache_gb, arguments.mm_processor_cache_gb = arguments.mm_processor_cache_gb, 0  # `Pictures` has the cache.
    # The context sets vLLM's default batch sizes, and `vllm serve` gives the other nodes this one.
    engine = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)
    if "generate" not in await engine.get_supported_tasks():
        raise ValueError("This model does not generate text.")
    link = connect(zmq.asyncio.Context().socket(zmq.DEALER), messages.FRONT)
    started = messages.Started(kv_format(engine.vllm_config), engine.input_processor.supports_mm_inputs)
    await link.send(msgspec.msgpack.encode(started))
    front = Front(engine, link, Loras(engine), Pictures(engine.renderer, cache_gb))
    # The output handler gets no outputs, but ends when one of vLLM's processes dies.
    tasks = [asyncio.create_task(front.run()), engine.output_handler]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main() -> None:
    # An abbreviation could stand for a flag that kvrelay has set, and has refused by its full name.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM", usage="", allow_abbrev=False))
    uvloop.run(serve(AsyncEngineArgs.from_cli_args(parser.parse_args())))
    sys.exit(1)


if __name__ == "__main__":
    main()
