"""Writes a command's results to the terminal and to files."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.core.errors import StartupError


def plain_console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A file has no edge to wrap at.
    return console


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuses files that cannot be written, before a long run is spent on them."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise StartupError(f"Cannot write {path}: this command already reads or writes that file.")
        if path.is_dir():
            raise StartupError(f"Cannot write {path}: it is a folder.")
        if not path.parent.is_dir():
            raise StartupError(f"Cannot write {path}: there is no folder {path.parent}.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"Cannot write {path}: permission denied.")
        taken.add(path.resolve())


def write_output(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
    print(one_line(f"Wrote {path}"), file=sys.stderr)
