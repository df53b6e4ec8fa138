"""A worker's ranks. Each holds a device, and the first on each of vLLM's nodes runs vLLM for all of that node's."""

import msgspec

from kvrelay.core.protocol.wire import Tagged
from kvrelay.workers.startup.interface import WorkerSetup
from kvrelay.workers.vllm.launch.command import DRAFT_LINK, TOKENIZER_LINK, Launch, command, environment
from kvrelay.workers.vllm.launch.process import VllmProcess
from kvrelay.workers.vllm.messages import Placed, PlaceLora, RemoveLora

LOOK_EVERY_S = 1.0  # For vLLM's health.


class Join(Tagged):
    rank: int
    address: str  # Of its mailbox.
    host: str
    gpu: str


class Serving(Tagged):
    """vLLM has started on every node."""


class Failed(Tagged):
    host: str
    cause: str


Message = Join | Launch | Serving | Failed | PlaceLora | RemoveLora | Placed
decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def start_vllm(setup: WorkerSetup, launch: Launch, host: str) -> VllmProcess:
    links = {launch.model_link: setup.checkpoint.path, TOKENIZER_LINK: setup.find_tokenizer()}
    if setup.draft:
        links[DRAFT_LINK] = setup.draft.path
    return VllmProcess(command(setup, launch), environment(setup, launch, host), links, setup.config.worker_timeout_s)
