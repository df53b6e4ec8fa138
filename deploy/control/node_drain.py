"""Moves workers off the nodes that are being removed. SIGTERM to `ray start` only marks its node as draining."""

import asyncio
import logging

from kvrelay.deploy.control.supervisor import Supervisor
from kvrelay.deploy.runtime.health import POLL_S
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.ray_internals import draining_nodes
from kvrelay.deploy.runtime.roster import Board, Roster, WorkerEntry

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)


async def follow_evictions(board: Board, launcher: Launcher, supervisor: Supervisor) -> None:
    """Each such worker's successor is asked for at once, so that an autoscaler adds its node during the drain."""
    roster = board.roster
    while not roster.closing:
        if draining := await asyncio.to_thread(draining_nodes):
            staying = (it for it in roster.workers if it.is_staying)
            if evicted := [it for it in staying if draining & launcher.places(it.worker_set).nodes_of(it)]:
                supervisor.hire([_evict(roster, entry) for entry in evicted])
        if going := [it for it in roster.workers if it.is_evicted and not it.leaving and _can_go(roster, it)]:
            for entry in going:
                entry.dismiss()
            board.publish()
        await asyncio.sleep(POLL_S)


def _evict(roster: Roster, entry: WorkerEntry) -> WorkerEntry:
    """Returns its successor."""
    successor = roster.new_worker(entry.next_role or entry.role, entry.worker_set)
    entry.is_evicted, successor.is_new = True, entry.is_new
    logger.info("The node of %s is being removed. %s takes its place.", entry.id, successor.id)
    return successor


def _can_go(roster: Roster, entry: WorkerEntry) -> bool:
    """If no other worker of its set is ready, it serves for as long as its node lasts."""
    others = roster.workers_of(entry.worker_set)
    return entry.state != "ready" or any(it.state == "ready" and it.is_staying for it in others)
