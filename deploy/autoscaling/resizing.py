"""Resizing the pools: which workers change role, leave or join, and how one drains and takes its new role.

The controller runs these rules in real time, and trace replay in virtual time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.protocol.membership import Member, Role
from kvrelay.core.protocol.wire import Status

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
    """A pool that shrinks first gives up the workers that are not ready, and then those that will drain soonest.

    A healthy worker does not leave if it can replace one that is down in the other pool.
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
        elif member.state == "ready" and down and may_switch(member, down[-1].role):  # `down` is of the other pool.
            moves.switch[member.id] = down[-1].role
            moves.leave.append(down.pop().id)
        else:
            moves.leave.append(member.id)
    return moves


def begin_switch(member: Member, role: Role) -> None:
    """Any worker can do either job, so the drain only spares its streams the other pool's long steps."""
    if member.state not in ("ready", "draining"):  # It has no streams to drain.
        member.role = role
    else:
        member.state, member.next_role = "draining", role
        if role == member.role:  # An earlier switch is called off.
            finish_switch(member)


def is_drain_over(began_at: float, now: float, timeout_s: float, *, is_idle: bool) -> bool:
    """At the timeout it ends even so: streams go on where they are after a switch, and migrate if the worker leaves."""
    return is_idle or now >= began_at + timeout_s


def finish_switch(member: Member) -> None:
    assert member.next_role is not None
    member.role, member.next_role, member.state = member.next_role, None, "ready"


def _is_down(member: Member) -> bool:
    return member.state == "lost" or (member.state == "starting" and member.restarts > 0)
