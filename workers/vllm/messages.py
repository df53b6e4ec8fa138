"""Every message between the adapter and its child. A *job* is one of vLLM's requests, and is known by a number.

adapter ── Add, Abort ──▶ the front (child/__main__.py) ──▶ vLLM's own sockets ──▶ a scheduler
adapter ◀─ Ready, Step ── the plug-in in each data-parallel rank's scheduler (child/scheduler.py)
        ── Spellings, Release, Use ──▶
adapter ── PlaceLora, RemoveLora ──▶ each of vLLM's nodes (launch/lora_folders.py) ── Placed ──▶ adapter
"""

from typing import Any

import msgspec

from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.wire import Adapter, Drafts, Image, Record, Request, Tagged, Token
from kvrelay.workers.engine.step import Finish

ADDRESS_VARIABLE = "KVRELAY_ADAPTER_ADDRESS"
KEY_VARIABLE = "KVRELAY_ADAPTER_KEY"
CONSTRAINT_ARGUMENT = "kvrelay_constraint"  # Among vLLM's `extra_args`, from the front to the plug-in.
FRONT = b"front"  # Its name on the adapter's socket.
BEAT_S = 0.25  # A plug-in sends a `Step` at least this often, while its process runs Python.


def plugin_name(rank: int) -> bytes:
    return b"rank %d" % rank


def lora_path(digest: str) -> str:
    """Within vLLM's working folder, so that it is the same on every node."""
    return f"lora-{digest}"


# To the front.


class Add(Tagged):
    job: int
    rank: int
    tokens: list[int]
    cache_salt: str
    age_s: float  # vLLM serves the oldest first.
    sampling: dict[str, Any]  # Arguments of vLLM's `SamplingParams`.
    constraint: Request | None = None  # If it has a grammar or a token mask: the request, without its prompt.
    exports: bool = False  # Its blocks are kept for a peer, until `Release`.
    ticket: bytes = b""  # Its KV is loaded from a peer, and is not used before `Use`.
    reports_hits: bool = False  # The cached blocks that it finds are announced as stored.
    adapter: Adapter | None = None  # Its files are at `lora_path` on every node.
    images: tuple[Image, ...] = ()


class Abort(Tagged):
    job: int


# From the front.


class Started(Tagged):
    """vLLM takes requests."""

    kv_format: dict[str, str] = {}  # For `Limits`.
    takes_images: bool = False


class Refused(Tagged):
    job: int
    rank: int
    reason: str
    lacks_adapter: bool = False  # vLLM cannot load it, which is no fault of the request.


# To a plug-in.


class Spellings(Tagged):
    """Each token's bytes, for grammars. The answer to `Ready`."""

    tokens: list[bytes]


class Release(Tagged):
    """Frees the blocks of a job that exports."""

    job: int


class Use(Tagged):
    """The peer has confirmed the blocks that the job has loaded."""

    job: int


# From a plug-in.


class Ready(Tagged):
    rank: int
    limits: Limits
    num_blocks: int
    block_bytes: int  # Over the rank's devices.
    max_running: int
    device: str


class Generated(Record, gc=False):
    job: int
    tokens: list[Token]
    finish: Finish | None = None  # vLLM has ended the job.
    hits: tuple[int, int] | None = None  # With its first output: the tokens found in the cache, and those loaded.
    prompt_scores: list[Token] | None = None
    ticket: bytes = b""  # vLLM's `kv_transfer_params`, from a job that exports.


class Stored(Tagged):
    """vLLM's `BlockStored`. The hashes are its own."""

    hashes: list[bytes]
    parent: bytes | None
    tokens: list[int]
    cache_salt: str
    adapter_digest: str = ""
    images: list[Image] = []  # Those that begin in these blocks, with positions within `tokens` and with no data.


class Removed(Tagged):
    """The last copy of each of these blocks has been evicted."""

    hashes: list[bytes]


class Cleared(Tagged):
    """The whole cache has been dropped."""


KvEvent = Stored | Removed | Cleared


class Load(Record):
    running: int = 0
    free_blocks: int = 0  # With those that are only cached.
    preemptions: int = 0
    leased: list[int] = []  # The jobs that wait for `Release`.
    loaded: list[int] = []  # Those that wait for `Use`.


class Step(Tagged):
    """What one of vLLM's steps did, or with no work only a heartbeat."""

    load: Load
    seconds: float = 0.0
    decodes: int = 0
    chunks: list[tuple[int, int, int]] = []  # Of prompts: the job, and the positions from and up to.
    outputs: list[Generated] = []
    events: list[KvEvent] = []
    rank: int = 0
    number: int = 0  # Consecutive, so that a lost one shows.
    turns: int = 0  # Of vLLM's loop, which turns as long as it has a job.
    drafts: Drafts | None = None  # Those that this step verified.


# To and from a node.


class PlaceLora(Tagged):
    """Puts the adapter's files at `lora_path`."""

    adapter: Adapter


class RemoveLora(Tagged):
    digest: str


class Placed(Tagged):
    digest: str
    has_failed: bool  # That node's log has the cause.


ToFront = Add | Abort
ToPlugin = Spellings | Release | Use
FromChild = Started | Refused | Ready | Step

to_front: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)
to_plugin: msgspec.msgpack.Decoder[ToPlugin] = msgspec.msgpack.Decoder(ToPlugin)
from_child: msgspec.msgpack.Decoder[FromChild] = msgspec.msgpack.Decoder(FromChild)
