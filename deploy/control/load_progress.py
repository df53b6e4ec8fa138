"""Tells how far a worker has come with loading, which may take half an hour."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

_ASKING_S = 3.0  # Each new line is a line in a log, or a new membership.
_MAX_CHARS = 160


async def follow_progress(actors: dict[str, Any]) -> AsyncIterator[tuple[str, str]]:
    """Yields a worker's id and a line, whenever that changes. Remove a worker from `actors` once it has loaded.

    It follows the first of them that has anything to say. The minutes show life where the engine says nothing.
    """
    began, last = time.monotonic(), None
    while True:
        await asyncio.sleep(_ASKING_S)
        asked = dict(actors)
        texts = await asyncio.gather(*(actor.progress.remote() for actor in asked.values()))
        worker, text = _first_with_text(zip(asked, texts, strict=True))
        if minutes := int(time.monotonic() - began) // 60:
            text = f"{text or 'loading'} ({minutes} min)"
        if worker and text and (worker, text) != last:
            yield (last := (worker, text))


def _first_with_text(texts: Iterable[tuple[str, str]]) -> tuple[str, str]:
    lines = [(worker, _one_line(text)) for worker, text in texts]
    return max(lines, key=lambda it: bool(it[1]), default=("", ""))


def _one_line(text: str) -> str:
    """It comes from another program's output, and goes to a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MAX_CHARS].rstrip(".")
