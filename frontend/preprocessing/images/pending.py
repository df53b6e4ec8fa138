"""Lets preprocessing stop at images that must be fetched or decoded, and start again once they are.

Neither may hold one of its threads, since every request needs those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from kvrelay.frontend.preprocessing.images.checks import FileChecker, ImageFile

Files = dict[int, ImageFile]  # A request's, by their order among those that may be shown.

_files: ContextVar[Files] = ContextVar("image_files")


class NeedsThreadError(Exception):
    """The request has images. Start again off the event loop, inside `keeping`."""


@dataclass(frozen=True, slots=True)
class PendingImages:
    files: list[ImageFile]  # The oldest first.
    checker: FileChecker
    domains: list[str]
    max_fetched_bytes: int


class ImagesPendingError(Exception):
    """Settle each of the files, and then start again."""

    def __init__(self, pending: PendingImages) -> None:
        self.pending = pending


@contextmanager
def keeping(files: Files) -> Iterator[None]:
    """What is learnt inside stays in `files` for the next start."""
    token = _files.set(files)
    try:
        yield
    finally:
        _files.reset(token)


def kept_files() -> Files:
    if (files := _files.get(None)) is None:
        raise NeedsThreadError
    return files
