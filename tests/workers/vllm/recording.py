"""The files in `recordings/`. Messages are saved by their fields' names, so a new field does not spoil them."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvrelay.core.protocol import membership, wire
from kvrelay.workers.engine.step import Finish
from kvrelay.workers.vllm import messages

RECORDINGS = Path(__file__).parent / "recordings"
VERSION = "0.32.0"  # The vLLM whose recordings the tests read.
BLOCK_SIZE = 32
TIMEOUT_S = 20
PREFILL, RANK_0, RANK_1 = "p", "d/0", "d/1"  # As a router names them.

_TYPES = vars(wire) | vars(membership) | vars(messages)
_Message = wire.Submit | wire.Cancel | messages.FromChild | messages.ToFront | messages.ToPlugin


class Entry(NamedTuple):
    """A message that an adapter took from a frontend or from vLLM, or an order that it gave vLLM."""

    scene: str
    at: float  # In seconds.
    target: str
    message: _Message


def save_traffic(folder, entries):
    rows = [json.dumps([it.scene, round(it.at, 3), it.target, _to_json(it.message)]) for it in entries]
    (folder / "traffic.jsonl").write_text("".join(f"{row}\n" for row in rows))


def load_traffic():
    rows = [json.loads(line) for line in read("traffic.jsonl").splitlines()]
    return [Entry(*row[:3], over_the_wire(_from_json(row[3]))) for row in rows]


def read(name):
    return (RECORDINGS / VERSION / name).read_text()


def over_the_wire(message):
    """A copy, with every field in its declared type."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def _to_json(value):
    match value:
        case msgspec.Struct():
            fields = [(it, getattr(value, it.name)) for it in msgspec.structs.fields(value)]
            given = {it.name: _to_json(held) for it, held in fields if it.required or held != _default_of(it)}
            return {type(value).__name__: given}
        case Finish():
            return msgspec.to_builtins(value)
        case dict():
            return {key: _to_json(it) for key, it in value.items()}
        case list() | tuple() | frozenset():
            return list(map(_to_json, value))
        case bytes():
            return {"hex": value.hex()}
        case float():
            return round(value, 4)
    return value


def _default_of(field):
    return field.default_factory() if field.default is msgspec.NODEFAULT else field.default


def _from_json(value):
    if isinstance(value, list):
        return list(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("hex", digits)]:
            return bytes.fromhex(digits)
        case [(name, dict(fields))] if name in _TYPES:
            return _TYPES[name](**{field: _from_json(it) for field, it in fields.items()})
    return {int(key) if key.isdigit() else key: _from_json(it) for key, it in value.items()}
