"""A checkpoint's tokenizer. A text with an escape inside a control token's spelling gets the ids of plain text."""

import inspect
import random
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from kvrelay.core.errors import ContextLengthError, StartupError
from kvrelay.core.process.cancellation import declare_large, stop_if_cancelled
from kvrelay.core.tokenization.control_tokens import ESCAPE, Finder, escape_at, escape_reader, is_control, unescape
from kvrelay.core.tokenization.fast_bpe import Encode, FastEncoders
from kvrelay.core.tokenization.files import check_tokenizer, class_in_code, load_code, load_files
from kvrelay.core.tokenization.slicing import safe_cuts, slices
from kvrelay.core.tokenization.token_cache import TokenCache, safe_markers
from kvrelay.core.tokenization.vocabulary import Vocabulary

MAX_TOKENS = 2**20  # In one text, unless the caller says otherwise.

_UNCHECKED_CHARS = 2**16
# Runs of spaces are few tokens, and as slow as any text. Prose and code have about four characters to a token.
_MAX_CHARS_PER_TOKEN = 8
_ALLOWED_CHARS = 2**22  # Whatever the limit.
_PIECE_CHARS = 2**15
_BATCH_CHARS = 2**16
_LARGE_TOKENS = 2**18
# A text's tokens are estimated from one window in each stretch of it.
_WINDOW_CHARS = 128
_STRETCH_CHARS = 4096
_MAX_WINDOWS = 128
_UNDECLARED = re.compile(r"<\|\w+\|>")
_ANCHOR = "\ue000"  # No token joins this private-use character to what follows it.

_plain_limit = ContextVar("plain_limit", default=MAX_TOKENS)


class TooManyTokensError(ContextLengthError):
    def __init__(self, limit: int, unit: str = "tokens") -> None:
        super().__init__(f"The prompt is too long: it has more than {limit} {unit}. Shorten it.")
        self.unit = unit


@contextmanager
def plain_token_limit(limit: int) -> Iterator[None]:
    """Sets the token limit of `encode_each`, since a family's renderer, which calls that, does not know it."""
    previous = _plain_limit.set(limit)
    try:
        yield
    finally:
        _plain_limit.reset(previous)


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        check_tokenizer(folder, str(folder), trust_remote_code)
        self.folder = folder
        reference = class_in_code(folder) if trust_remote_code else None
        try:
            self.wrapped: Any = load_code(folder, reference) if reference else load_files(folder)  # transformers'.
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
        self._controls = {i: it.content for i, it in added.items() if is_control(it.content, special=i in special_ids)}
        if not self._backend:  # Code may match tokens that it does not declare as added.
            self._controls |= {i: it for it, i in ids.items() if isinstance(it, str) and _UNDECLARED.fullmatch(it)}
        self.control_tokens = frozenset(text.strip() for text in self._controls.values())
        markers: frozenset[str] = frozenset()
        if self._backend and not self._backend.encode_special_tokens:
            markers = safe_markers(self._backend.get_added_tokens_decoder().values())
        self._cuts = safe_cuts(self._backend) if self._backend else None
        self._fast: FastEncoders | None = None
        self._chats = TokenCache(self._encode_chat_pieces, markers)

    def speed_up_chats(self) -> None:
        """Has `fastokens` encode the chats that have no salt, if the pipeline is a known one. This takes a second."""
        if self._cuts and not self._fast:
            self._fast = FastEncoders(self._backend)

    def speed_up_salt(self, salt: str) -> None:
        """Likewise for a tenant's salt, in the background. Only a few can have that at a time."""
        if self._fast:
            self._fast.want(salt)

    @property
    def special_tokens(self) -> dict[str, Any]:
        """`bos_token` and its like, which templates read."""
        return dict(self.wrapped.special_tokens_map)

    def encode(self, text: str, *, add_special_tokens: bool = False, limit: int = MAX_TOKENS) -> list[int]:
        """A special token's text becomes that token. Gives up on a long text that is sure to pass `limit`."""
        _check_characters([text], limit)
        self._check_tokens(limit, [text])
        if ESCAPE not in text and (len(text) <= _BATCH_CHARS or not self._cuts):
            return self._encode(text, add_special_tokens)
        [ids] = self._encode_pieces([text])
        return self.with_special_tokens(ids) if add_special_tokens else ids

    def encode_chat(self, text: str, cache_salt: str, limit: int = MAX_TOKENS) -> list[int]:
        """As `encode`, but quicker for a text that begins like an earlier one with the same salt."""
        _check_characters([text], limit)
        return self._chats.encode(text, cache_salt, partial(self._check_tokens, limit))

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """As `encode`, for the parts of a prompt that a family's renderer builds."""
        _check_characters(texts, MAX_TOKENS)
        self._check_tokens(_plain_limit.get(), texts)
        return self._encode_pieces(texts)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """No text becomes a control token."""
        _check_characters(texts, MAX_TOKENS)
        return self.encode_each([escape_at(text, self._finder.places(text)) for text in map(unescape, texts)])

    def encode_continuation(self, text: str) -> list[int]:
        """As in the middle of a text, where no dummy space is put before it."""
        return self.encode(_ANCHOR + text)[len(self._encode(_ANCHOR, False)) :]

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds the tokens, such as BOS, that `add_special_tokens` puts around a text."""
        framed, bare = self._encode("a", True), self._encode("a", False)
        at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        return framed[:at] + ids + framed[at + len(bare) :]

    def adds_space_after(self, text: str) -> bool:
        """Whether it puts a dummy space after this added token, or for "" at a text's start."""
        return b"".join(map(self.vocabulary.bytes_of, self._encode(text + "a", False))).endswith(b" a")

    def split_at_added(self, text: str) -> list[str]:
        """Every second part is an added token."""
        return self._added_pattern.split(text)

    def decode(self, ids: list[int]) -> str:
        """Special tokens included."""
        if self._backend:
            return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])
        with self._lock:
            return str(self.wrapped.decode(ids, skip_special_tokens=False))

    def spell(self, ids: list[int]) -> list[str]:
        """Each token as the vocabulary writes it."""
        return [self._token_of(i) or "" for i in ids]

    def tools_variable(self, name: str, tools: list[dict[str, Any]]) -> str:
        """What the checkpoint's class gives its template under that name, such as the tools in TypeScript, or ""."""
        if self._backend:
            return ""
        messages, source = [{"role": "user", "content": ""}], f"{{{{ {name} or '' }}}}"
        with self._lock:
            return str(self.wrapped.apply_chat_template(messages, tools=tools, chat_template=source, tokenize=False))

    def _check_tokens(self, limit: int, texts: list[str], before: int = 0) -> None:
        """Gives up on texts that are sure to pass `limit`, with `before` tokens before them, at little cost.

        A token costs about 2 µs, and 300 bytes while its text is worked on. Digits are dearest, as each may be a token.
        Counting is as slow as tokenising, so it is done only for a text that seems too long.
        """
        stop_if_cancelled()
        # One that is a little too long gets its exact count, which tells its sender how much to cut.
        most = min(limit + limit // 4, max(limit, MAX_TOKENS)) - before
        if sum(map(len, texts)) <= _UNCHECKED_CHARS:
            return
        chars = len(whole := unescape("".join(texts)))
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

    def _encode_chat_pieces(self, texts: list[str], salt: str) -> list[list[int]]:
        return self._encode_pieces(texts, self._fast.by_salt.get(salt) if self._fast else None)

    def _encode_pieces(self, texts: list[str], fast: Encode | None = None) -> list[list[int]]:
        """Long texts go in batches of slices, so that the work can be cancelled between two batches."""
        texts = list(map(self._without_idle_escapes, texts))
        encode = partial(self._encode_fast, fast) if fast else self._encode_batch
        if sum(map(len, texts)) <= _BATCH_CHARS:
            return encode(texts)
        encoded: list[list[int]] = [[] for _ in texts]
        parts = [(encoded[at], part) for at, text in enumerate(texts) for part in slices(text, self._cuts)]
        start = chars = 0
        for end, (_, part) in enumerate(parts, 1):
            if (chars := chars + len(part)) >= _BATCH_CHARS or end == len(parts):
                stop_if_cancelled()
                batch = parts[start:end]
                for (ids, _), more in zip(batch, encode([part for _, part in batch]), strict=True):
                    ids += more
                start, chars = end, 0
        return encoded

    def _encode_fast(self, fast: Encode, texts: list[str]) -> list[list[int]]:
        return [(ESCAPE not in text and fast(text)) or self._encode_batch([text])[0] for text in texts]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if not self._backend:
            return [self._encode_in_code(text) if ESCAPE in text else self._encode(text, False) for text in texts]
        ordinary = [text for text in texts if ESCAPE not in text]
        encoded = (encoding.ids for encoding in self._backend.encode_batch_fast(ordinary, add_special_tokens=False))
        return [self._read_escaped(text) if ESCAPE in text else next(encoded) for text in texts]

    def _without_idle_escapes(self, text: str) -> str:
        """Drops a text's escapes if none of them prevents a control token, so that it takes the faster path."""
        if ESCAPE not in text:
            return text
        bare = unescape(text)
        with_escapes, without = (sum(1 for _ in self._finder.places(it)) for it in (text, bare))
        return text if ESCAPE in bare or without > with_escapes else bare

    def _encode_in_code(self, text: str) -> list[int]:
        """Only a stretch between added tokens that needs its escapes is encoded apart from the rest."""
        ids: list[int] = []
        ordinary: list[str] = []
        for part in map(self._without_idle_escapes, self.split_at_added(text)):
            if ESCAPE in part:
                ids += self._encode("".join(ordinary), False) + self._encode_plain_in_code(unescape(part))
                ordinary.clear()
            else:
                ordinary.append(part)
        return ids + self._encode("".join(ordinary), False)

    def _encode_plain_in_code(self, text: str) -> list[int]:
        with self._lock:
            if self._has_plain_switch:
                ids = list(self.wrapped.encode(text, allow_special_tokens=False))
            else:
                ids = list(self.wrapped(text, add_special_tokens=False, split_special_tokens=True)["input_ids"])
        if self._controls.keys().isdisjoint(ids):
            return ids
        # It matches control tokens whatever it is told, so their text is cut in two.
        cuts = [0, *sorted(self._finder.places(text)), len(text)]
        return [i for start, end in pairwise(cuts) for i in self._encode(text[start:end], False)]

    @cached_property
    def _has_plain_switch(self) -> bool:
        """Classes around tiktoken have their own, and do not heed transformers'."""
        return "allow_special_tokens" in inspect.signature(self.wrapped.encode).parameters

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self.control_tokens)

    @cached_property
    def _read_escaped(self) -> Callable[[str], list[int]]:
        return escape_reader(self._backend, self._controls)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        longest_first = sorted({*self.vocabulary.added.values(), *self._controls.values()}, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _check_characters(texts: list[str], limit: int) -> None:
    most = max(limit * _MAX_CHARS_PER_TOKEN, _ALLOWED_CHARS)
    if (chars := sum(map(len, texts))) > most and chars - len(ESCAPE) * sum(it.count(ESCAPE) for it in texts) > most:
        raise TooManyTokensError(most, "characters")
