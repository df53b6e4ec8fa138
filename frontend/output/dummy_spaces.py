"""SentencePiece puts a space before a text, and in its legacy form after each added token. Models learn to write those.

They are no part of a chat reply. A raw completion keeps its first space, which joins it to its prompt, and so does a
reply under a grammar, since the client must get the very text that the grammar saw.
"""

from dataclasses import dataclass
from functools import lru_cache

from kvrelay.core.protocol.wire import Token
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.core.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class DummySpaces:
    """Where a reply's space is a dummy."""

    first: bool = False
    after: frozenset[int] = frozenset()  # The ids of markers.


NO_DUMMY_SPACES = DummySpaces()


class UnspacedToken(Token):
    """One that stands where a space is a dummy. It and its alternatives are shown without one."""


@lru_cache(maxsize=16)
def in_chat(tokenizer: Tokenizer, markers: tuple[str, ...], *, continues: bool) -> DummySpaces:
    """`markers` are those that the reply's parsers read. With `continues`, the reply goes on from a text."""
    if not tokenizer.adds_space_after(""):
        return NO_DUMMY_SPACES
    read = {i: text for i, text in tokenizer.vocabulary.added.items() if any(text in marker for marker in markers)}
    after = (i for i, text in read.items() if text.strip() and tokenizer.adds_space_after(text))
    return DummySpaces(not continues, frozenset(after))


def shown_bytes(vocabulary: Vocabulary, token: Token, token_id: int) -> bytes:
    """For log probabilities. `token_id` is the token's own, or that of an alternative to it."""
    data = vocabulary.bytes_of(token_id)
    return data.removeprefix(b" ") if isinstance(token, UnspacedToken) else data


def prompt_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """For the echo of a prompt that came as ids."""
    data = b"".join(map(tokenizer.vocabulary.bytes_of, ids))
    return (data.removeprefix(b" ") if tokenizer.adds_space_after("") else data).decode(errors="replace")


def encode_reply(tokenizer: Tokenizer, text: str, spaces: DummySpaces = NO_DUMMY_SPACES) -> list[int]:
    """The tokens of a reply that is read as exactly this text."""
    if not tokenizer.adds_space_after(""):
        return tokenizer.encode(text)
    ids: list[int] = []
    for at, part in enumerate(tokenizer.split_at_added(text)):
        if at % 2:
            ids.append(tokenizer.wrapped.convert_tokens_to_ids(part))
        elif part:
            is_spaced = ids[-1] in spaces.after if ids else spaces.first
            ids += tokenizer.encode_continuation(" " * is_spaced + part)
    return ids
