"""Checks by digests that every worker loads the same weights as the cluster's first. They are too large to copy."""

import os
from asyncio import gather
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.digests import Stamp, digest_files, stamp
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.pinned_files import describe_change
from kvrelay.deploy.runtime.health import LostError, Silence, race, raise_after, watch_answers

Digests = dict[str, str]  # By file.


@dataclass(frozen=True, slots=True)
class WeightFiles:
    """What one node has."""

    node: str
    folder: Path
    stamps: dict[str, Stamp | None]
    digests: Digests

    @classmethod
    def read(cls, checkpoint: Checkpoint, folder: Path, node: str) -> "WeightFiles":
        """The checkpoint's files are links into `folder`."""
        stamps = stamp_weights(checkpoint)
        try:
            return cls(node, folder, stamps, digest_files(checkpoint.path, stamps))
        except OSError as error:
            file = os.path.realpath(error.filename or folder)
            raise StartupError(f"Cannot read {file} on {node}: {error.strerror}.") from None


def stamp_weights(checkpoint: Checkpoint) -> dict[str, Stamp | None]:
    return {name: stamp(checkpoint.path / name) for name in checkpoint.weight_files()}


@asynccontextmanager
async def loading_weights(ranks: Iterable[Any], pinned: Digests) -> AsyncIterator[None]:
    """Those actors load their weights inside it. An empty `pinned` is filled in.

    The files are hashed before, once for each node. Any write from then on shows in their stamps afterwards.
    """
    readers = await _one_on_each_node(list(ranks))
    found: list[WeightFiles] = await gather(*(actor.hash_weights.remote() for actor in readers))
    expected = pinned or found[0].digests
    for files in found:
        if name := _first_difference(files.digests, expected):
            raise StartupError(
                describe_change(files.folder / name, files.node)
                if pinned
                else f"{files.folder / name} differs between the nodes {found[0].node} and {files.node}. "
                "Put the same files on every node."
            )
    yield
    for files, stamps in zip(found, await gather(*(actor.stamp_weights.remote() for actor in readers)), strict=True):
        if name := _first_difference(stamps, files.stamps):
            raise StartupError(f"{files.folder / name} on {files.node} has changed while it was being loaded.")
    pinned.update(expected)


async def are_still_on_disk(pinned: Digests, workers: Iterable[tuple[str, Any]], timeout_s: float) -> bool:
    """False if a node has other weights by now. It asks one of those (node, actor) on each.

    A node that cannot read any is no reason to give up workers that run.
    """
    verdicts: list[bool] = []

    async def compare(actor: Any) -> None:
        verdicts.append((await actor.hash_weights.remote()).digests == pinned)

    async def ask_first_alive(actors: list[Any]) -> None:
        for actor in actors:
            silence = Silence(timeout_s)
            with suppress(RayError, LostError):
                await race(compare(actor), watch_answers([actor], silence), raise_after(silence, "no answer"))
                return

    by_node: dict[str, list[Any]] = {}
    for node, actor in workers:
        by_node.setdefault(node, []).append(actor)
    await gather(*map(ask_first_alive, by_node.values()))
    return all(verdicts)


async def _one_on_each_node(actors: list[Any]) -> list[Any]:
    """By Ray's id, as containers with different files may share an address."""
    ids = await gather(*(actor.node_id.remote() for actor in actors))
    return list(dict(zip(ids, actors, strict=True)).values())


def _first_difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    return next((name for name in sorted(found | expected) if found.get(name) != expected.get(name)), None)
