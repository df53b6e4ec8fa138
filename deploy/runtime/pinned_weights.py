"""Checks by digests that every worker loads the same weights as the cluster's first. They are too large to copy."""

import os
from asyncio import gather
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.digests import Stamp, digest_files, stamp
from kvrelay.core.errors import StartupError, naming_draft
from kvrelay.deploy.launch.pinned_checkpoint import PinnedCheckpoint
from kvrelay.deploy.launch.pinned_files import describe_change
from kvrelay.deploy.runtime.health import LostError, Silence, race, raise_after, watch_answers

Digests = dict[str, str]  # By file. The name of a draft model's begins with `_DRAFT`.

_DRAFT = "/draft/"  # No name within a folder begins so.


class _ChangingError(StartupError):
    """A file was written to while it was being read."""


@dataclass(frozen=True, slots=True)
class WeightFiles:
    """What one node has."""

    node: str
    folder: Path
    stamps: dict[str, Stamp | None]
    digests: Digests
    draft_folder: Path = Path()

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, folder: Path, node: str, names: list[str], draft: PinnedCheckpoint | None = None
    ) -> "WeightFiles":
        """Hashes only those files, and then stamps them all. The checkpoint's files are links into `folder`."""
        digests = _digest(checkpoint, [it for it in names if not it.startswith(_DRAFT)], folder, node)
        if draft is None:
            return cls(node, folder, stamp_weights(checkpoint), digests)
        own = [it.removeprefix(_DRAFT) for it in names if it.startswith(_DRAFT)]
        with naming_draft():
            digests |= {_DRAFT + k: it for k, it in _digest(draft.checkpoint, own, draft.files.folder, node).items()}
        return cls(node, folder, stamp_weights(checkpoint, draft.checkpoint), digests, draft.files.folder)

    def describe(self, name: str) -> str:
        if name.startswith(_DRAFT):
            return f"--speculative-model: {self.draft_folder / name.removeprefix(_DRAFT)}"
        return str(self.folder / name)


def _digest(checkpoint: Checkpoint, names: list[str], folder: Path, node: str) -> Digests:
    try:
        return digest_files(checkpoint.path, names)
    except OSError as error:
        file = os.path.realpath(error.filename or folder)
        raise StartupError(f"Cannot read {file} on {node}: {error.strerror}.") from None


def digests_of(digests: Digests, *, model: bool, draft: bool) -> Digests:
    return {name: digest for name, digest in digests.items() if (draft if name.startswith(_DRAFT) else model)}


class KnownDigests:
    """Has a file read once, however many nodes share its disk and however many workers start.

    A file is known by its name, stamp and inode. Two copies do not share those, and a write changes the stamp.
    """

    def __init__(self) -> None:
        self._digests: dict[Hashable, str] = {}

    async def read(self, actors: list[Any]) -> list[WeightFiles]:
        """What each actor's node has. Nodes that see the same files divide them up."""
        found: list[WeightFiles] = await gather(*(actor.hash_weights.remote([]) for actor in actors))
        keys = [{name: _key(name, it) for name, it in files.stamps.items()} for files in found]
        nodes_of: dict[tuple[str, Hashable], list[int]] = {}
        for at, by_name in enumerate(keys):
            for name, key in by_name.items():
                if key not in self._digests:
                    nodes_of.setdefault((name, key), []).append(at)
        shares: list[list[str]] = [[] for _ in actors]
        for (name, _), nodes in nodes_of.items():
            min((shares[at] for at in nodes), key=len).append(name)
        hashed = await gather(*(actor.hash_weights.remote(it) for actor, it in zip(actors, shares, strict=True)))
        fresh: dict[Hashable, str] = {}
        for before, after, by_name in zip(found, hashed, keys, strict=True):
            _check_unchanged(before, after.stamps)
            fresh |= {by_name[name]: digest for name, digest in after.digests.items()}
        self._digests |= {key: digest for key, digest in fresh.items() if isinstance(key, tuple)}
        known = self._digests | fresh
        return [
            replace(files, digests={name: known[key] for name, key in by_name.items()})
            for files, by_name in zip(found, keys, strict=True)
        ]


def _key(name: str, stamp: Stamp | None) -> Hashable:
    """Equal to no other if the file system keeps whole seconds, as then a write may not show."""
    return (name, stamp, stamp.inode) if stamp and stamp.ctime_ns % 10**9 else object()


def stamp_weights(checkpoint: Checkpoint, draft: Checkpoint | None = None) -> dict[str, Stamp | None]:
    stamps = {name: stamp(checkpoint.path / name) for name in checkpoint.weight_files()}
    return stamps | {_DRAFT + name: it for name, it in stamp_weights(draft).items()} if draft else stamps


@asynccontextmanager
async def loading_weights(ranks: Iterable[Any], pinned: Digests, known: KnownDigests) -> AsyncIterator[None]:
    """Those actors load their weights inside it. If `pinned` lacks the model or the draft model, it is filled in.

    The files are hashed before. Any write from then on shows in their stamps afterwards.
    """
    readers = await _one_on_each_node(list(ranks))
    found = await known.read(readers)
    _check_equal(found, pinned)
    yield
    for files, stamps in zip(found, await gather(*(actor.stamp_weights.remote() for actor in readers)), strict=True):
        _check_unchanged(files, stamps)
    _check_equal(found, pinned)  # Another worker may have filled it in meanwhile.
    pinned.update(found[0].digests)


def _check_equal(found: list[WeightFiles], pinned: Digests) -> None:
    for is_draft in (False, True):
        part = partial(digests_of, model=not is_draft, draft=is_draft)
        expected = part(pinned)
        for files in found:
            if name := _first_difference(part(files.digests), expected or part(found[0].digests)):
                raise StartupError(
                    describe_change(files.describe(name), files.node)
                    if expected
                    else f"{files.describe(name)} differs between the nodes {found[0].node} and {files.node}. "
                    "Put the same files on every node."
                )


def _check_unchanged(files: WeightFiles, stamps: dict[str, Stamp | None]) -> None:
    if name := _first_difference(stamps, files.stamps):
        raise _ChangingError(f"{files.describe(name)} on {files.node} has changed while it was being loaded.")


async def are_still_on_disk(
    pinned: Digests, workers: Iterable[tuple[str, Any]], timeout_s: float, known: KnownDigests
) -> bool:
    """False if a node has other weights by now. It asks one of those (node, actor) on each.

    A node that cannot read any is no reason to give up workers that run.
    """
    verdicts: list[bool] = []

    async def compare(actor: Any) -> None:
        try:
            verdicts.append((await known.read([actor]))[0].digests == pinned)
        except _ChangingError:
            verdicts.append(False)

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
