"""Turns the tags in a rendered prompt into each image's tokens, and finds where those stand.

A run of image tokens is tokenised as one, and repeated afterwards. That gives the same ids, since no token spans a
special one, and spares the tokenizer and its cache thousands of them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.images.layouts import ImageLayout
from kvrelay.core.protocol.wire import Image
from kvrelay.core.tokenizer import MAX_TOKENS, Tokenizer, TooManyTokensError
from kvrelay.frontend.extensions import Rendered
from kvrelay.frontend.ignored_fields import note_ignored
from kvrelay.frontend.preprocessing.images.checks import ImageFile
from kvrelay.frontend.prompt.media import CROWDED_OUT, refusal
from kvrelay.frontend.prompt.templates.image_tags import TAG, image_tag

Encode = Callable[[str], list[int]]


@dataclass(slots=True)
class _Shown:
    file: ImageFile
    listed_as: str
    text: str  # Its expansion, with one image token for each run.
    runs: list[int]
    grid: tuple[int, int]
    is_crowded_out: bool = False


class _Short(NamedTuple):
    """A prompt with one image token for each run."""

    ids: list[int]
    runs: list[int]  # The length that each of them stands for.
    images: list[tuple[_Shown, int]]  # With the index of its first run.

    @property
    def full_length(self) -> int:
        return len(self.ids) + sum(self.runs) - len(self.runs)


class PromptImages:
    """The images of one conversation."""

    def __init__(self, layout: ImageLayout, tokenizer: Tokenizer) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        [self._token] = tokenizer.spell([layout.token_id])
        self._run = re.compile(f"(?:{re.escape(self._token)})++")
        self._by_tag: dict[str, _Shown] = {}

    def __len__(self) -> int:
        return len(self._by_tag)

    def add(self, file: ImageFile, listed_as: str) -> str:
        """Returns its tag. Add the oldest first."""
        text, grid, _ = self._layout.expand(*file.size)
        runs = [len(run) // len(self._token) for run in self._run.findall(text)]
        self._by_tag[tag := image_tag(len(self))] = _Shown(file, listed_as, self._shortened(text), runs, grid)
        return tag

    def fit(self, rendered: Rendered, encode: Encode, most_tokens: int) -> tuple[list[int], tuple[Image, ...]]:
        """The prompt, in which older images have become notes if it would have more than `most_tokens`."""
        short = self._encode(rendered, encode)
        while self._crowd_out(rendered, short.full_length - most_tokens):
            short = self._encode(rendered, encode)
        if short.full_length > max(most_tokens, MAX_TOKENS):
            raise TooManyTokensError(max(most_tokens, MAX_TOKENS))
        placed = {id(shown) for shown, _ in short.images}
        for shown in (it for it in self._by_tag.values() if id(it) not in placed):
            if shown.file.is_new:
                raise refusal(shown.file.param, "The chat template leaves this image out.")
            note_ignored(shown.listed_as)
        return self._expanded(short)

    def ids_of(self, rendered: Rendered, encode: Encode) -> list[int]:
        """Of another prompt that has some of the images."""
        return self._expanded(self._encode(rendered, encode))[0]

    def _shortened(self, text: str) -> str:
        return self._run.sub(lambda _: self._token, text)

    def _written(self, shown: _Shown, rendered: Rendered) -> str:
        return rendered.image_marker.replace(self._layout.placeholder, shown.text)

    def _encode(self, rendered: Rendered, encode: Encode) -> _Short:
        pieces, runs, images = TAG.split(rendered.text), list[int](), list[tuple[_Shown, int]]()
        for at, piece in enumerate(pieces):
            if (shown := self._by_tag.get(piece) if at % 2 else None) is None:
                runs += [1] * piece.count(self._token)  # With --allow-control-tokens. It belongs to no image.
            elif shown.is_crowded_out:
                pieces[at] = CROWDED_OUT
            else:
                pieces[at] = self._written(shown, rendered)
                images.append((shown, len(runs)))
                runs += shown.runs
        ids = encode("".join(pieces))
        if ids.count(self._layout.token_id) != len(runs):
            cause = f"The images cannot be placed, as other text in the prompt is tokenised as {self._token}."
            raise InvalidRequestError(cause, param="messages")
        return _Short(ids, runs, images)

    def _crowd_out(self, rendered: Rendered, excess: int) -> bool:
        """Gives up the oldest images, to save about that many tokens. False if it gives up none."""
        wanted = excess
        for tag, shown in self._by_tag.items():
            if excess <= 0:
                break
            if shown.is_crowded_out or shown.file.is_new or tag not in rendered.text:
                continue
            own, note = (len(self._tokenizer.encode(it)) for it in (self._written(shown, rendered), CROWDED_OUT))
            if (saved := own + sum(shown.runs) - len(shown.runs) - note) > 0:
                shown.is_crowded_out, excess = True, excess - saved
        return excess < wanted

    def _expanded(self, short: _Short) -> tuple[list[int], tuple[Image, ...]]:
        token_id, ids, starts, done = self._layout.token_id, list[int](), list[int](), 0
        for run in short.runs:
            at = short.ids.index(token_id, done)
            ids += short.ids[done:at]
            starts.append(len(ids))
            ids += [token_id] * run
            done = at + 1
        ids += short.ids[done:]
        images = []
        for shown, first in short.images:
            end = starts[first + len(shown.runs) - 1] + shown.runs[-1]
            if end == len(ids):
                raise refusal(shown.file.param, "The prompt cannot end with an image. Put text after it.")
            images.append(Image(shown.file.digest, starts[first], end, shown.grid, shown.file.data))
        return ids, tuple(images)
