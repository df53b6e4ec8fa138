"""The controller's side of the frontends that Ray Serve runs. Serve restarts them, and they ask for updates."""

import asyncio

from kvrelay.core.protocol.membership import FrontendMember
from kvrelay.deploy.runtime.health import POLL_S, Silence
from kvrelay.deploy.runtime.roster import Board
from kvrelay.deploy.runtime.updates import FrontendStatus, Update

_HOLD_S = 2.0  # How long a call waits for a change. Each call is also a heartbeat.


class Replicas:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._silences = {name: self._new_silence() for name in board.roster.replicas}

    async def follow(self, member: FrontendMember, status: FrontendStatus, serial: int) -> Update:
        """`serial` is that of the last update that it got."""
        board, roster = self._board, self._board.roster
        self._silences[member.id] = self._new_silence()
        board.frontend_statuses[member.id, member.restarts] = status
        if roster.replicas.get(member.id) != member:
            roster.replicas[member.id] = member
            board.publish()
        await board.update_due(serial, _HOLD_S)
        return roster.update_for(status)

    def leave(self, name: str) -> None:
        if self._silences.pop(name, None):
            member = self._board.roster.replicas.pop(name)
            self._board.frontend_statuses.pop((name, member.restarts), None)
            self._board.publish()

    async def expire(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            for name in [name for name, silence in self._silences.items() if silence.is_too_long()]:
                self.leave(name)

    def _new_silence(self) -> Silence:
        return Silence(self._board.roster.config.worker_timeout_s + _HOLD_S)
