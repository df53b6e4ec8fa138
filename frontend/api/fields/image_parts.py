"""An image part, in any API's shape. Gateways and SDKs mix them."""

from typing import Any

from kvrelay.frontend.api.fields.bodies import Replayed
from kvrelay.frontend.prompt.media import SentImage, kind_of

_HOLDERS = ("image_url", "source", "image", "file")  # Each holds the source, or an object that does.
_SOURCES = ("url", "data", "file_data")
_FILES = ("file", "input_file")
# The file's own bytes say what it is.
_IDLE = Replayed.bookkeeping | {"media_type", "mediaType", "mime_type", "mimeType", "format", "filename"}
_IGNORED = Replayed.ignored | {"detail", "uuid", "file_id"}
_MAX_FIELDS = 16
_SEND = "Send the image as base64 or as a data URL."


def is_image(part: dict[str, Any], kind: str) -> bool:
    return kind_of(kind) == "image" or (kind in _FILES and is_image_data_url(source_in(part)))


def is_image_data_url(source: str) -> bool:
    return source[:11].lower() == "data:image/"


def source_in(part: dict[str, Any]) -> str:
    """Its base64 or URL, or nothing."""
    if isinstance(source := _held_in(part)[1], dict):
        source = next(filter(None, map(source.get, _SOURCES)), None)
    return source if isinstance(source, str) else ""


def read_image_part(part: dict[str, Any], kind: str, path: str, index: int = 0) -> SentImage:
    """Never raises, as a faulty part may stand in history. `path` is where such parts stand."""
    image = SentImage(path + kind, source_in(part), index=index)
    holder, held = _held_in(part)
    _note_fields(image, part, path)
    if holder and isinstance(held, dict):
        _note_fields(image, held, f"{path}{holder}.")
    if not image.source and isinstance(held, dict) and held.get("file_id"):
        image.fault = f"file_id is not supported, as this server stores no files. {_SEND}"
    elif not image.source:
        image.fault = f"The part has no URL and no data. {_SEND}"
    return image


def _held_in(part: dict[str, Any]) -> tuple[str, Any]:
    """Its holder's name and value. With no holder, the part has the source itself."""
    return next(((name, part[name]) for name in _HOLDERS if part.get(name)), ("", part))


def _note_fields(image: SentImage, fields: dict[str, Any], path: str) -> None:
    others = fields.keys() - _IDLE - {*_HOLDERS, *_SOURCES}
    for name in sorted(others)[:_MAX_FIELDS]:
        if fields[name] is not None and (name, fields[name]) != ("detail", "auto"):
            (image.ignored if name in _IGNORED else image.unknown).append(path + name)
