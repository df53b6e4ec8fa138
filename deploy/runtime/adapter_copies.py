"""A node's own copies of the adapters' folders, by digest, since training goes on to overwrite the originals.

A hub's adapter needs no copy, as the files of a commit never change.
"""

import fcntl
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.adapter import read_adapter
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter

_LOCK = "lock"
_PARTIAL = "partial"


class AdapterCopies:
    """Those of one cluster. All of a node's ranks share them, and any thread may call it."""

    def __init__(self, folder: Path, node: str) -> None:
        self._folder = folder
        self._node = node
        self._downloads: dict[Adapter, Path] = {}

    def find(self, adapter: Adapter) -> Path:
        """A folder with the pinned content."""
        return self._download(adapter) if adapter.revision else self._copy(adapter)

    def make(self, adapters: Iterable[Adapter]) -> list[str]:
        """Copies those that the node lacks. Returns a sentence on each that it cannot."""
        problems = []
        for adapter in (it for it in adapters if not it.revision):
            try:
                self._copy(adapter)
            except StartupError as error:
                problems.append(str(error))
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
                        self._fill(partial, adapter)
                        partial.rename(copy)
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            problem = f"cannot be copied ({error.strerror}). Its copy goes into {self._folder}."
            raise self._error(adapter, problem) from None
        return copy

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._folder / _LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _fill(self, copy: Path, adapter: Adapter) -> None:
        """The digest is that of the copy, so a write to the original meanwhile cannot slip in."""
        if not (original := Path(adapter.source)).is_dir():
            raise self._error(adapter, "is missing. Put it on every worker's node, or use a hub name.")
        copy.mkdir()
        with suppress(StartupError, FileNotFoundError):
            for name in read_adapter(original, adapter.name).names:
                shutil.copyfile(original / name, copy / name)
            if read_adapter(copy, adapter.name).digest() == adapter.digest:
                return
        advice = "Once every node has the same files, name it again with `kvrelay apply`."
        raise self._error(adapter, f"has other content than when the adapter was named. {advice}")

    def _error(self, adapter: Adapter, problem: str) -> StartupError:
        subject = f"--lora-modules {adapter.name}: on the node {self._node}, the folder {adapter.source}"
        return StartupError(f"{subject} {problem}")


def _is_whole(copy: Path) -> bool:
    """A cleaner of temporary files may have removed a part."""
    with suppress(StartupError):
        return copy.is_dir() and bool(read_adapter(copy, copy.name))
    return False
