"""The pictures that `kvrelay chat` attaches to a message."""

import base64
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from kvrelay.core.errors import StartupError

_MAX_FILE_BYTES = 64 * 2**20  # Servers take less. This keeps a video or a device from being read to its end.


def pasted_paths(text: str) -> list[str]:
    """A file that is dropped on a terminal comes in quotes or with escaped spaces, and a typed one with neither."""
    with suppress(OSError, ValueError):
        if _is_url(text) or _local(text).exists():
            return [text]
    with suppress(OSError, ValueError):
        words = shlex.split(text)
        if len(words) == 1 or any(_local(word).exists() for word in words):
            return words
    return [text]


def image_part(source: str) -> dict[str, Any]:
    """A web URL is left for the server to fetch."""
    return {"type": "image_url", "image_url": {"url": source if _is_url(source) else _data_url(source)}}


def _is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _local(source: str) -> Path:
    path = Path(unquote(urlsplit(source).path) if source.startswith("file://") else source)
    try:
        return path.expanduser()
    except RuntimeError:  # No such user.
        return path


def _data_url(source: str) -> str:
    from kvrelay.core.images.files import ImageFileError, media_type  # Pillow would slow every chat's start.

    try:
        with _local(source).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        kind = media_type(data)
        if len(data) > _MAX_FILE_BYTES:
            raise ImageFileError(f"The file is larger than {_MAX_FILE_BYTES >> 20} MiB.")
    except OSError as error:
        raise StartupError(f"Cannot attach {source}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"Cannot attach {source}: {error}") from None
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
