"""References that are JSON pointers, in a schema that nothing has checked."""

from typing import Any
from urllib.parse import unquote


def path_of(reference: object) -> list[str] | None:
    """None unless it is a JSON pointer into the same schema."""
    start, *steps = unquote(reference if isinstance(reference, str) else "").split("/")
    return [step.replace("~1", "/").replace("~0", "~") for step in steps] if start == "#" else None


def follow(node: Any, path: list[str] | None) -> Any:
    """None if nothing is there."""
    if path is None:
        return None
    for step in path:
        if isinstance(node, list) and step.isdecimal() and len(step) < 9 and int(step) < len(node):
            node = node[int(step)]
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node
