"""Finds out whether a worker can read an image's file, so that a bad one never reaches a worker."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

from kvrelay.core.images.files import ImageFileError, image_size, read_image
from kvrelay.core.images.layouts import ImageLayout
from kvrelay.frontend.prompt.media import refusal

_REMEMBERED_FILES = 2**14  # About 300 bytes each.

_Size = tuple[int, int]


@dataclass(slots=True, eq=False)
class ImageFile:
    """One image of a request, as far as it is known."""

    param: str
    is_new: bool  # A fault refuses the request. Otherwise the image becomes a note.
    salt: str
    url: str = ""  # If it must be fetched.
    data: bytes = b""
    digest: bytes = b""
    size: _Size = (0, 0)
    is_decoded: bool = False
    fault: str = ""

    @property
    def is_settled(self) -> bool:
        return self.is_decoded or bool(self.fault)

    def fail(self, cause: str) -> None:
        self.fault, self.data = cause, b""
        if self.is_new:
            raise refusal(self.param, cause)


class FileChecker:
    """Remembers each file's size or fault, so that an earlier turn's is not decoded again. Safe on any thread."""

    def __init__(self, layout: ImageLayout, max_pixels: int) -> None:
        self._layout = layout
        self._max_pixels = max_pixels
        self._verdicts = OrderedDict[bytes, _Size | str]()
        self._lock = threading.Lock()

    def read_header(self, file: ImageFile) -> None:
        """Settles a file that is known, or whose header is at fault. It takes no memory for pixels."""
        # With the salt, so that the time that a request takes tells nothing of another tenant's images.
        state = blake2b(blake2b(file.salt.encode()).digest(), digest_size=32)
        state.update(file.data)
        file.digest = state.digest()
        if self._recall(file):
            return
        try:
            file.size = image_size(file.data, self._max_pixels)
            self._layout.expand(*file.size)
        except ImageFileError as error:
            self._settle(file, str(error))

    def decode(self, file: ImageFile) -> None:
        if self._recall(file):  # Another request had it too.
            return
        try:
            size = read_image(file.data, self._max_pixels).size
            self._layout.expand(*size)
        except ImageFileError as error:
            self._settle(file, str(error))
        else:
            self._settle(file, size)

    def _recall(self, file: ImageFile) -> bool:
        if (verdict := self._verdicts.get(file.digest)) is not None:
            self._settle(file, verdict)
        return verdict is not None

    def _settle(self, file: ImageFile, verdict: _Size | str) -> None:
        with self._lock:
            self._verdicts[file.digest] = verdict
            self._verdicts.move_to_end(file.digest)
            if len(self._verdicts) > _REMEMBERED_FILES:
                self._verdicts.popitem(last=False)
        if isinstance(verdict, str):
            file.fail(verdict)
        else:
            file.size, file.is_decoded = verdict, True
