"""A checkpoint's tokenizer.

It runs the checkpoint's own tokenizer.json. `AutoTokenizer` would import torch, and for some
families it rebuilds the pipeline and splits text differently from the publisher's.
"""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kvrelay.core.cancellation import declare_large, stop_if_cancelled
from kvrelay.core.checkpoint import read_json
from kvrelay.core.errors import ContextLengthError, StartupError
from kvrelay.core.token_cache import TokenCache, safe_markers
from kvrelay.core.vocabulary import Vocabulary
from kvrelay.core.word_cache import WordCache, safe_cuts, slices, splits_into_words

MAX_TOKENS = 2**20  # In one text, unless the caller says otherwise.

_UNCHECKED_CHARS = 2**16
# Runs of spaces are few tokens, and as slow as any text. Prose and code have about four characters to a token.
_MAX_CHARS_PER_TOKEN = 8
_ALLOWED_CHARS = 2**22  # Whatever the limit.
_PIECE_CHARS = 2**15
_BATCH_CHARS = 2**16  # Between two batches the work can be cancelled.
_LARGE_TOKENS = 2**18
# A text's tokens are estimated from one window in each stretch of it.
_WINDOW_CHARS = 128
_STRETCH_CHARS = 4096
_MAX_WINDOWS = 128

_plain_limit = ContextVar("plain_limit", default=MAX_TOKENS)


class TooManyTokensError(ContextLengthError):
    def __init__(self, limit: int, unit: str = "tokens") -> None:
        super().__init__(f"The prompt is too long: it has more than {limit} {unit}. Shorten it.")
        self.unit = unit


@contextmanager
def plain_token_limit(limit: int) -> Iterator[None]:
    """Inside, `encode_plain` gives up on texts that are sure to pass it. A family's renderer does not know it."""
    previous = _plain_limit.set(limit)
    try:
        yield
    finally:
        _plain_limit.reset(previous)


def check_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> None:
    """Refuses, without loading anything, a folder that `Tokenizer` could not load."""
    if (folder / "tokenizer.json").is_file() or (trust_remote_code and _class_in_code(folder)):
        return
    if _class_in_code(folder):
        raise StartupError(f"The tokenizer of {name} is Python code, which runs only with --trust-remote-code.")
    raise StartupError(f"{name} has no tokenizer.json. Name a model that has one with --tokenizer.")


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        check_tokenizer(folder, str(folder), trust_remote_code)
        self.folder = folder
        reference = _class_in_code(folder) if trust_remote_code else None
        try:
            self.wrapped: Any = _load(folder, reference)  # transformers' object.
        except Exception as error:  # `tokenizers` raises bare exceptions, and a checkpoint's code anything.
            raise StartupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self._backend = None if reference else self.wrapped.backend_tokenizer
        self.is_fast = self._backend is not None
        self._lock = threading.Lock()  # For a tokenizer in Python, which promises nothing about threads.
        ids: dict[str, int] = self.wrapped.get_vocab()
        self.size = max(ids.values()) + 1
        self.max_token_chars = max(map(len, ids))
        self.eos_token_id: int | None = self.wrapped.eos_token_id

        added = self.wrapped.added_tokens_decoder
        special_ids = {i for i, token in added.items() if token.special} | set(self.wrapped.all_special_ids)
        if self._backend:
            self._backend.no_truncation()  # A saved setting would silently cut prompts.
            self._backend.no_padding()
            token_of, decoder = self._backend.id_to_token, self._backend.decoder
            join = decoder.decode if decoder else " ".join
        else:
            token_of, join = {i: token for token, i in ids.items()}.get, self.wrapped.convert_tokens_to_string
        self._token_of = token_of
        self.vocabulary = Vocabulary(token_of, join, {i: token.content for i, token in added.items()}, special_ids)
        markers: frozenset[str] = frozenset()
        if self._backend and not self._backend.encode_special_tokens:
            markers = safe_markers(self._backend.get_added_tokens_decoder().values())
        by_word = self._backend and splits_into_words(self._backend)
        contents = self.vocabulary.added.values()
        self._words = WordCache(self._encode_each, self.vocabulary.bytes_of, contents) if by_word else None
        self._cuts = safe_cuts(self._backend) if by_word else None
        self._chats = TokenCache(self._encode_pieces, markers)

    @property
    def special_tokens(self) -> dict[str, Any]:
        """`bos_token` and its like, which templates read."""
        return dict(self.wrapped.special_tokens_map)

    def encode(self, text: str, *, add_special_tokens: bool = False, limit: int = MAX_TOKENS) -> list[int]:
        """A special token's text becomes that token. Gives up on a long text that is sure to pass `limit`."""
        _check_characters(len(text), limit)
        self._check_tokens(limit, [text])
        if len(text) <= _BATCH_CHARS or not (self._backend and self._cuts):
            return self._encode(text, add_special_tokens)
        first = next(slices(text, self._cuts))
        [framed] = self._backend.encode_batch_fast([first], add_special_tokens=add_special_tokens)
        ids: list[int] = framed.ids
        end = len(bytes(framed.special_tokens_mask).rstrip(b"\1"))  # Before those that are added after a text.
        ids[end:end] = self._encode_each([text[len(first) :]])[0]
        return ids

    def encode_chat(self, text: str, cache_salt: str, limit: int = MAX_TOKENS) -> list[int]:
        """As `encode`, but quicker for a text that begins like an earlier one with the same salt."""
        _check_characters(len(text), limit)
        return self._chats.encode(text, cache_salt, partial(self._check_tokens, limit))

    def decode(self, ids: list[int]) -> str:
        """Special tokens included."""
        if self._backend:
            return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])
        with self._lock:
            return str(self.wrapped.decode(ids, skip_special_tokens=False))

    def spell(self, ids: list[int]) -> list[str]:
        """Each token as the vocabulary writes it."""
        return [self._token_of(i) or "" for i in ids]

    def _check_tokens(self, limit: int, texts: list[str], before: int = 0) -> None:
        """Gives up on texts that are sure to pass `limit`, with `before` tokens before them, at little cost.

        A token costs about 2 µs, and 300 bytes while its text is worked on. Digits are dearest, as each may be a token.
        Counting is as slow as tokenising, so it is done only for a text that seems too long.
        """
        stop_if_cancelled()
        # One that is a little too long gets its exact count, which tells its sender how much to cut.
        most = min(limit + limit // 4, max(limit, MAX_TOKENS)) - before
        if (chars := sum(map(len, texts))) <= _UNCHECKED_CHARS:
            return
        whole = "".join(texts)
        if chars * (1 if whole.isascii() else 4) <= min(most, _LARGE_TOKENS):  # Even at a token for each byte.
            return
        if chars // self.max_token_chars > most:
            raise TooManyTokensError(limit)
        if min(estimate := self._estimate_tokens(whole), most) > _LARGE_TOKENS:
            declare_large()
        fewest = 0
        for start in range(0, chars if estimate > most else 0, _PIECE_CHARS):
            stop_if_cancelled()
            # A cut may turn one token into as many as it has characters.
            fewest += len(self._encode(whole[start : start + _PIECE_CHARS], False)) - self.max_token_chars
            if fewest + (chars - start - _PIECE_CHARS) // self.max_token_chars > most:
                raise TooManyTokensError(limit)

    def _estimate_tokens(self, text: str) -> int:
        """The windows fall at random, so that no text can be written to look sparse."""
        stretch = max(_STRETCH_CHARS, len(text) // _MAX_WINDOWS)
        starts = (start + random.randrange(stretch) for start in range(0, len(text), stretch))
        sample = "".join(text[start : start + _WINDOW_CHARS] for start in starts)
        return len(self._encode(sample, False)) * len(text) // len(sample)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._backend:  # The batch form releases the GIL and skips the offsets.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        with self._lock:
            return list(self.wrapped(text, add_special_tokens=add_special_tokens)["input_ids"])

    def _encode_pieces(self, texts: list[str], salt: str) -> list[list[int]]:
        """A salted text shares no words with others, so that no one's timing tells of it."""
        return list(map(self._words.encode, texts)) if self._words and not salt else self._encode_each(texts)

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        if sum(map(len, texts)) <= _BATCH_CHARS:
            return self._encode_batch(texts)
        encoded: list[list[int]] = [[] for _ in texts]
        parts = [(encoded[at], part) for at, text in enumerate(texts) for part in self._slices(text)]
        start = chars = 0
        for end, (_, part) in enumerate(parts, 1):
            if (chars := chars + len(part)) >= _BATCH_CHARS or end == len(parts):
                stop_if_cancelled()
                batch = parts[start:end]
                for (ids, _), more in zip(batch, self._encode_batch([part for _, part in batch]), strict=True):
                    ids += more
                start, chars = end, 0
        return encoded

    def _slices(self, text: str) -> Iterable[str]:
        return slices(text, self._cuts) if self._cuts else [text]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self._encode(text, False) for text in texts]

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """No text becomes a special token, so a marker that a user typed cannot become structure."""
        _check_characters(sum(map(len, texts)), MAX_TOKENS)
        self._check_tokens(_plain_limit.get(), texts)
        if self._backend:
            return [encoding.ids for encoding in self._plain_backend.encode_batch_fast(texts, add_special_tokens=False)]
        with self._lock:
            return [self._encode_plain_in_code(text) for text in texts]

    def _encode_plain_in_code(self, text: str) -> list[int]:
        # Such a tokenizer may match special tokens whatever it is told, so their text is cut in two.
        ids = list(self.wrapped(text, add_special_tokens=False, split_special_tokens=True)["input_ids"])
        for token in (self.vocabulary.added[i] for i in ids if i in self.vocabulary.added):
            if len(token) > 1 and token in text:
                head, *rest = text.split(token)
                pieces = [head, *(token[1:] + piece for piece in rest)]
                pieces[:-1] = [piece + token[0] for piece in pieces[:-1]]
                return [i for piece in pieces for i in self._encode_plain_in_code(piece)]
        return ids

    @cached_property
    def _plain_backend(self) -> Any:
        """The same pipeline with no added tokens. Some checkpoints do not mark their markers as special."""
        assert self._backend is not None
        plain = type(self._backend)(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return plain


def _check_characters(chars: int, limit: int) -> None:
    if chars > (most := max(limit * _MAX_CHARS_PER_TOKEN, _ALLOWED_CHARS)):
        raise TooManyTokensError(most, "characters")


def _class_in_code(folder: Path) -> str | None:
    """The tokenizer class that the checkpoint ships, as `module.Class`."""
    file = folder / "tokenizer_config.json"
    auto_map = read_json(file).get("auto_map") if file.is_file() else None
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return classes if isinstance(classes, str) else next((name for name in reversed(classes or ()) if name), None)


def _load(folder: Path, reference: str | None) -> Any:
    # Imported here, as it takes a second that a failing command should not wait for.
    if reference is None:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(folder)
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    shipped: Any = get_class_from_dynamic_module(reference, folder)
    return shipped.from_pretrained(folder, trust_remote_code=True)
