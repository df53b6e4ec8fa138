"""Finds the tokens that wrote each message. This API lists those, and not the tokens of reasoning, calls or markers."""

from typing import Any

from kvrelay.core.vocabulary import Vocabulary
from kvrelay.core.wire import Token
from kvrelay.frontend.detokenizer import Detokenizer
from kvrelay.frontend.openai.encoder import finite, token_text


class TokenTape:
    """The reply's raw text beside its tokens, with a cursor that only moves forwards."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary)
        self._tokens: list[tuple[Token, int, int]] = []  # With the span of each one's characters.
        self._text = ""
        self._unjoined: list[str] = []
        self._length = 0
        self._cursor = 0
        self._next_token = 0

    def extend(self, tokens: list[Token]) -> None:
        for token in tokens:
            if token.id not in self._vocabulary.special_ids:
                text = self._detokenizer.push(token.id)
                self._tokens.append((token, self._length, self._length + len(text)))
                self._unjoined.append(text)
                self._length += len(text)

    def opens_with(self, text: str) -> bool:
        """Whether the reply begins with the text, so that no marker or reasoning stands before it."""
        return self._cursor == 0 and self._joined().startswith(text)

    def seek(self, text: str) -> bool:
        """Moves to where the text next stands, if it does. A parser may have rewritten a call's arguments."""
        found = self._joined().find(text, self._cursor)
        self._cursor = max(self._cursor, found)
        return found >= 0

    def skip(self, text: str) -> None:
        if self.seek(text):
            self._cursor += len(text)

    def take(self, chars: int) -> list[dict[str, Any]]:
        """Entries for the tokens of the next characters. A token that is part of a character spans none."""
        entries, begin = [], self._cursor
        self._cursor += chars
        while self._next_token < len(self._tokens):
            token, start, end = self._tokens[self._next_token]
            if start >= self._cursor:
                break
            self._next_token += 1
            if end > begin or start >= begin:
                top = [self._entry(*other) for other in token.top_logprobs]
                entries.append(self._entry(token.id, token.logprob) | {"top_logprobs": top})
        return entries

    def _joined(self) -> str:
        self._text += "".join(self._unjoined)
        self._unjoined.clear()
        return self._text

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        data = self._vocabulary.bytes_of(token_id)
        return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}
