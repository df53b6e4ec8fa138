"""The controller's side of the frontends that Ray Serve runs. Serve restarts them, and they ask for the news."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from kvrelay.core.wire import FrontendMember, Membership
from kvrelay.deploy.health import POLL_S, Silence
from kvrelay.deploy.roster import Board

_HOLD_S = 2.0  # How long a call waits for a change. Each call is also a heartbeat.


class News(NamedTuple):
    version: str
    membership: Membership
    closing: bool


class Replicas:
    def __init__(self, board: Board, timeout_s: float) -> None:
        self._board = board
        self._timeout_s = timeout_s + _HOLD_S
        self._silences = {name: Silence(self._timeout_s) for name in board.roster.replicas}

    async def follow(self, member: FrontendMember, version: str) -> News:
        board, roster = self._board, self._board.roster
        self._silences[member.id] = Silence(self._timeout_s)
        if roster.replicas.get(member.id) != member:
            roster.replicas[member.id] = member
            board.publish()
        with suppress(TimeoutError):
            await asyncio.wait_for(board.changed_from(version), _HOLD_S)
        return News(board.version, roster.membership, roster.closing)

    def leave(self, name: str) -> None:
        if self._silences.pop(name, None):
            del self._board.roster.replicas[name]
            self._board.publish()

    async def expire(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            for name in [name for name, silence in self._silences.items() if silence.is_too_long()]:
                self.leave(name)
