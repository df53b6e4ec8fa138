"""An image part, in any API's shape. Gateways and SDKs mix them."""

from typing import Any

from kvrelay.frontend.api.fields.bodies import Replayed
from kvrelay.frontend.prompt.media import SentImage

_HOLDERS = ("image_url", "source", "image")  # Each holds the source, or an object that does.
_SOURCES = ("url", "data")
# The file's own bytes say what it is.
_IDLE = Replayed.bookkeeping | {"media_type", "mediaType", "mime_type", "mimeType", "format"}
_IGNORED = Replayed.ignored | {"detail", "uuid", "file_id"}
_MAX_FIELDS = 16
_SEND = "Send the image as base64 or as a data URL."


def read_image_part(part: dict[str, Any], kind: str, path: str, index: int = 0) -> SentImage:
    """Never raises, as a faulty part may stand in history. `path` is where such parts stand."""
    image = SentImage(path + kind, index=index)
    holder = next((name for name in _HOLDERS if part.get(name)), "")
    _note_fields(image, part, path)
    if isinstance(source := part[holder] if holder else part, dict):
        if holder:
            _note_fields(image, source, f"{path}{holder}.")
        has_file_id = source.get("file_id")
        source = next(filter(None, map(source.get, _SOURCES)), None)
    else:
        has_file_id = False
    if source and isinstance(source, str):
        image.source = source
    elif has_file_id:
        image.fault = f"file_id is not supported, as this server stores no files. {_SEND}"
    else:
        image.fault = f"The part has no URL and no data. {_SEND}"
    return image


def _note_fields(image: SentImage, fields: dict[str, Any], path: str) -> None:
    others = fields.keys() - _IDLE - {*_HOLDERS, *_SOURCES}
    for name in sorted(others)[:_MAX_FIELDS]:
        if fields[name] is not None and (name, fields[name]) != ("detail", "auto"):
            (image.ignored if name in _IGNORED else image.unknown).append(path + name)
