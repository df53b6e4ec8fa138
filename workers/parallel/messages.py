"""Every message between the ranks of one worker. Rank 0 is the driver, and each follower talks only to it."""

import msgspec
import numpy as np

from kvrelay.core.protocol.wire import Tagged
from kvrelay.kvtransfer.handoff import Read
from kvrelay.workers.collectives.group_store import Stored
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad
from kvrelay.workers.engine.tiers.copies import Copy, File
from kvrelay.workers.execution.extra_inputs import ImageFormat
from kvrelay.workers.execution.inputs import PackedStep, Shape
from kvrelay.workers.tensors.batch import Span

# Driver to follower. Each of these is work for the model's thread, and all but `Forward` are answered with `Done`.


class CheckRoom(Tagged):
    sharers: int


class Load(Tagged):
    """Join the collectives, and read the weights."""


class WarmUp(Tagged):
    """Separate from `Load`, so that no rank waits in a collective while another reads from a slow disk."""

    images: ImageFormat | None = None  # Only the driver rank has the tower, and so knows whether there are any.


class SizePool(Tagged):
    sharers: int
    untouched: int


class Start(Tagged):
    num_blocks: int


class SizeHostTier(Tagged):
    """After `Start`."""


class OpenTiers(Tagged):
    host_blocks: int
    batch_blocks: int
    store: str  # The driver rank has claimed it in `--kv-disk-dir`. Empty: there is no disk tier.
    fingerprint: str


class Forward(Tagged):
    """A step's batch. Only the driver samples, so the followers need nothing else about a request."""

    shape: Shape
    data: bytes
    table_updates: bytes
    spans: list[Span]
    takes_sampled_ids: bool
    takes_drafts: bool
    slack: bytes
    extras: dict[str, bytes]

    @classmethod
    def of(cls, packed: PackedStep) -> "Forward":
        shape, data, updates, spans, takes_sampled_ids, takes_drafts, slack, extras = packed
        rest = takes_sampled_ids, takes_drafts, slack.tobytes(), {name: it.tobytes() for name, it in extras.items()}
        return cls(shape, data.tobytes(), updates.tobytes(), spans, *rest)

    def unpack(self) -> PackedStep:
        parts = self.data, self.table_updates, self.slack
        data, updates, slack = (np.frombuffer(part, np.int32).copy() for part in parts)
        updates, slack = updates.reshape(2, len(updates) // 2), slack.reshape(4, len(slack) // 4)
        extras = {name: np.frombuffer(part, np.int32).copy() for name, part in self.extras.items()}
        rest = self.takes_sampled_ids, self.takes_drafts, slack, extras
        return PackedStep(self.shape, data, updates, self.spans, *rest)


Order = CheckRoom | Load | WarmUp | SizePool | Start | SizeHostTier | OpenTiers | Forward


# Driver to follower, during a step too.


class Pull(Tagged):
    read: Read


class CopyBlocks(Tagged):
    copy: Copy


class LoadAdapter(Tagged):
    load: AdapterLoad


class Forget(Tagged):
    endpoint: bytes


class Close(Tagged):
    """The worker has ended in good order."""


# Follower to driver.


class Join(Tagged):
    rank: int
    size: int
    address: str


class Done(Tagged):
    """The rank has carried out the last order."""

    rank: int
    device: str = ""  # For `CheckRoom`.
    num_blocks: int = 0  # The pool's for `SizePool`, the host's for `SizeHostTier`, and the disk's for `OpenTiers`.
    transport: str = ""  # This and the next, for `Start`.
    endpoint: bytes = b""
    on_disk: list[tuple[File, int]] = []  # For `OpenTiers`: the entries from earlier runs, and their sizes.


class Pulled(Tagged):
    rank: int
    read_id: int
    error: str | None


class Copied(Tagged):
    copy_id: int
    failed: list[int]


class Loaded(Tagged):
    slot: int
    error: str | None


class Failed(Tagged):
    rank: int
    reason: str


# `Stored` goes both ways.
_ToFollower = Order | Pull | CopyBlocks | LoadAdapter | Forget | Close
Message = _ToFollower | Join | Done | Pulled | Copied | Loaded | Failed | Stored

decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)
