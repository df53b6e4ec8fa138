"""A node's own copies of the adapters' folders, by digest, since training goes on to overwrite the originals.

A hub's adapter needs no copy, as the files of a commit never change.
"""

import fcntl
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.adapter import read_adapter
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter

logger = logging.getLogger(__name__)

_LOCK = "lock"
_PARTIAL = "partial"


class _CopyError(Exception):
    def __init__(self, problem: str, advice: str) -> None:
        self.problem, self.advice = problem, advice


class AdapterCopies:
    """Those of one cluster. All of a node's ranks share them, and any thread may call it."""

    def __init__(self, folder: Path, node: str) -> None:
        self._folder = folder
        self._node = node
        self._downloads: dict[Adapter, Path] = {}

    def find(self, adapter: Adapter) -> Path:
        """A folder with the pinned content. Its error is for a client, so only the log has paths."""
        try:
            return self._download(adapter) if adapter.revision else self._copy(adapter)
        except _CopyError as error:
            logger.error("%s", self._describe(adapter, error))
            problem = f"its folder {error.problem}"
        except StartupError as error:
            logger.error("--lora-modules %s: %s", adapter.name, error)
            problem = "it cannot be downloaded from the hub"
        raise StartupError(f"The adapter {adapter.name!r} cannot be loaded on a worker's node: {problem}.")

    def make(self, adapters: Iterable[Adapter]) -> list[str]:
        """Copies those that the node lacks. Returns a sentence on each that it cannot."""
        problems = []
        for adapter in (it for it in adapters if not it.revision):
            try:
                self._copy(adapter)
            except _CopyError as error:
                problems.append(self._describe(adapter, error))
        return problems

    def keep_only(self, digests: Collection[str]) -> None:
        if self._folder.is_dir():
            with suppress(OSError), self._locked():
                for copy in [it for it in self._folder.iterdir() if it.name not in (_LOCK, *digests)]:
                    shutil.rmtree(copy, ignore_errors=True)

    def _download(self, adapter: Adapter) -> Path:
        """The hub is asked once, and not at every load."""
        if not ((folder := self._downloads.get(adapter)) and _is_whole(folder)):
            folder = self._downloads[adapter] = hub.fetch_adapter(adapter.source, adapter.revision)
        return folder

    def _copy(self, adapter: Adapter) -> Path:
        if _is_whole(copy := self._folder / adapter.digest):
            return copy
        partial = self._folder / _PARTIAL
        try:
            with self._locked():
                if not _is_whole(copy):
                    for stale in partial, copy:
                        shutil.rmtree(stale, ignore_errors=True)
                    try:
                        _fill(partial, adapter)
                        partial.rename(copy)
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise _CopyError(f"cannot be copied ({error.strerror})", f"Its copy goes into {self._folder}.") from None
        return copy

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._folder / _LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _describe(self, adapter: Adapter, error: _CopyError) -> str:
        subject = f"--lora-modules {adapter.name}: on the node {self._node}, the folder {adapter.source}"
        return f"{subject} {error.problem}. {error.advice}"


def _is_whole(copy: Path) -> bool:
    """A cleaner of temporary files may have removed a part."""
    with suppress(StartupError):
        return copy.is_dir() and bool(read_adapter(copy, copy.name))
    return False


def _fill(copy: Path, adapter: Adapter) -> None:
    """The digest is that of the copy, so a write to the original meanwhile cannot slip in."""
    if not (original := Path(adapter.source)).is_dir():
        raise _CopyError("is missing", "Put it on every worker's node, or use a hub name.")
    copy.mkdir()
    with suppress(StartupError, FileNotFoundError):
        for name in read_adapter(original, adapter.name).names:
            shutil.copyfile(original / name, copy / name)
        if read_adapter(copy, adapter.name).digest() == adapter.digest:
            return
    advice = "Once every node has the same files, name it again with `kvrelay apply`."
    raise _CopyError("has other content than when the adapter was named", advice)
