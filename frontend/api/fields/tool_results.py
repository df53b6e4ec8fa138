"""The content of a tool's result, which clients pass on in whatever shape the tool gave it."""

import json
from typing import Any

from kvrelay.frontend.api.fields.image_parts import is_image, is_image_data_url, source_in
from kvrelay.frontend.prompt.media import kind_of


def result_content(content: Any) -> Any:
    """Text or parts. Any other value is shown as JSON, unless that would show an image or audio as base64."""
    if isinstance(content, str | None) or (isinstance(content, list) and all(map(_is_typed, content))):
        return content
    items = [inner for item in (content if isinstance(content, list) else [content]) for inner in _unwrapped(item)]
    return list(map(_as_part, items)) if any(map(_is_media, items)) else json.dumps(content, ensure_ascii=False)


def _is_typed(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("type"), str)


def _unwrapped(item: Any) -> list[Any]:
    """MCP's result has its parts in `content`, beside fields such as `isError`."""
    if not (isinstance(item, dict) and isinstance(parts := item.get("content"), list)):
        return [item]
    rest = {key: value for key, value in item.items() if key != "content" and value is not None}
    return [*parts, rest] if rest else parts


def _is_media(item: Any) -> bool:
    """A tool's own record, such as `{"type": "image", "name": "nginx"}` or `{"image": "nginx"}`, is not."""
    if not (isinstance(item, dict) and (source := source_in(item))):
        return False
    if _is_typed(item):
        return is_image(item, item["type"]) or (kind_of(item["type"]) == "audio" and "data" in item)
    return is_image_data_url(source) or isinstance(item.get("image_url"), dict)


def _as_part(item: Any) -> Any:
    if _is_typed(item):
        return item
    if _is_media(item):
        return item | {"type": "image"}
    text = item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item
    return {"type": "text", "text": text if isinstance(text, str) else json.dumps(item, ensure_ascii=False)}
