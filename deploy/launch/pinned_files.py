"""A cluster's small files (config, tokenizer, template), as they were at its start.

Every process reads them from its node's own copy, which is checked against the digests before each use.
"""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.core.checkpoints.checkpoint import ADAPTER_CONFIG
from kvrelay.core.checkpoints.digests import digest_bytes
from kvrelay.core.errors import StartupError


@dataclass(frozen=True, slots=True)
class PinnedFiles:
    folder: Path  # Where they came from.
    digests: dict[str, str]  # By path within that folder.
    shipped: dict[str, bytes] = field(default_factory=dict, repr=False)  # Their content, if no node need have it.
    linked: tuple[str, ...] = ()  # What else the folder had, if its own code might read it. That is not pinned.

    @classmethod
    def of(
        cls, folder: Path, names: Iterable[str], *, link_rest: bool, never_linked: tuple[str, ...] = ()
    ) -> "PinnedFiles":
        """`never_linked` holds suffixes."""
        digests = {name: digest_bytes(_read(folder / name)) for name in sorted(names)}
        rest = {it.name for it in folder.iterdir()} - {Path(name).parts[0] for name in digests} if link_rest else ()
        # transformers would apply an adapter that it found, wherever peft happens to be installed.
        linked = tuple(name for name in rest if name != ADAPTER_CONFIG and not name.endswith(never_linked))
        return cls(folder, digests, linked=linked)

    @classmethod
    def shipping(cls, folder: Path, names: Iterable[str]) -> "PinnedFiles":
        shipped = {name: _read(folder / name) for name in sorted(names)}
        return cls(folder, {name: digest_bytes(content) for name, content in shipped.items()}, shipped)

    @property
    def digest(self) -> str:
        return digest_bytes(repr(self.digests).encode())

    def changed(self) -> list[Path]:
        """The originals that differ by now, or are gone."""
        return [self.folder / name for name in self.digests if not self._holds(self.folder, name)]

    def copy_in(self, scratch: Path) -> Path:
        return scratch / digest_bytes(f"{self.folder!r} {self.digest}".encode())

    def copy_to(self, scratch: Path, node: str) -> Path:
        """Returns the copy's folder. Processes share it, and the first makes it from the node's originals."""
        copy = self.copy_in(scratch)
        for name, digest in self.digests.items():
            if self._holds(copy, name):
                continue
            if not (self.shipped or self.folder.is_dir()):
                raise StartupError(
                    f"The node {node} has no folder {self.folder}. Put it on every node, or use a hub name."
                )
            content = self.shipped[name] if self.shipped else _read(self.folder / name, f" on {node}")
            if digest_bytes(content) != digest:
                raise StartupError(describe_change(self.folder / name, node))
            _write(copy, name, content)
        for name in self.linked:
            with suppress(FileExistsError):
                (copy / name).symlink_to(self.folder / name)
        return copy

    def _holds(self, folder: Path, name: str) -> bool:
        with suppress(OSError):
            return digest_bytes((folder / name).read_bytes()) == self.digests[name]
        return False


def describe_change(file: Path | str, node: str) -> str:
    return (
        f"{file} on {node} has changed, or never was the file that the cluster started with. "
        "Put that one back, or start the cluster again with the same files on every node."
    )


def _read(file: Path, where: str = "") -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {file}{where}: {error.strerror}.") from None


def _write(copy: Path, name: str, content: bytes) -> None:
    """No other process ever sees a part of the file."""
    partial = copy / f".{secrets.token_hex(8)}"
    try:
        copy.mkdir(mode=0o700, exist_ok=True)
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(copy / name)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StartupError(f"Cannot copy the model's {name} into {copy.parent}: {error.strerror}.") from None
