"""Which workers change role, leave or join when the pools get new sizes. The controller and trace replay share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.protocol.wire import Member, Role, Status

ROLES: tuple[Role, Role] = ("prefill", "decode")


class Sizes(NamedTuple):
    prefill: int
    decode: int


@dataclass(slots=True)
class Moves:
    switch: dict[str, Role] = field(default_factory=dict)  # By id. It may be the role that a worker was leaving.
    leave: list[str] = field(default_factory=list)
    join: list[Role] = field(default_factory=list)


def pool_of(member: Member) -> Role | None:
    """The pool that it is in, or on its way to. None if it is leaving."""
    return member.next_role or (None if member.state == "draining" else member.role)


def choose_moves(
    workers: Sequence[tuple[Member, Status]], target: Sizes, may_switch: Callable[[Member, Role], bool]
) -> Moves:
    """A pool gives up first the workers that serve nobody in it, and then those that will drain soonest.

    No sound worker leaves if it can take the place of one that is down in the other pool.
    """

    def worth(worker: tuple[Member, Status]) -> tuple[bool, int, int]:
        member, status = worker
        return member.state == "ready", status.running + status.waiting, status.cached_blocks

    moves, spare, down = Moves(), list[Member](), list[Member]()
    for role, size in zip(ROLES, target, strict=True):
        pool = sorted((worker for worker in workers if pool_of(worker[0]) == role), key=worth, reverse=True)
        spare += [member for member, _ in reversed(pool[size:])]
        down += [member for member, _ in pool[:size] if _is_down(member)]
        moves.join += [role] * (size - len(pool))
    for member in spare:
        if moves.join and may_switch(member, moves.join[-1]):  # With one pool too large, only the other can be short.
            moves.switch[member.id] = moves.join.pop()
        elif member.state == "ready" and down and may_switch(member, down[-1].role):  # Its own pool has kept none.
            moves.switch[member.id] = down[-1].role
            moves.leave.append(down.pop().id)
        else:
            moves.leave.append(member.id)
    return moves


def _is_down(member: Member) -> bool:
    return member.state == "lost" or (member.state == "starting" and member.restarts > 0)
