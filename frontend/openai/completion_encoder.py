"""The replies of /v1/completions."""

from collections import Counter
from typing import Any

from kvrelay.core.vocabulary import Vocabulary
from kvrelay.core.wire import Token
from kvrelay.frontend.events import Delta, Echo
from kvrelay.frontend.openai.encoder import OpenAIEncoder, finite
from kvrelay.frontend.request import GenerationRequest


class CompletionEncoder(OpenAIEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, reply_id, model, vocabulary)
        self._characters: Counter[int] = Counter()  # So far, by choice.
        skips = request.skip_special_tokens and request.options.output_format is None
        self._skipped = vocabulary.special_ids if skips else set()

    def _content(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        return {"text": delta.echo.text + delta.text if delta.echo else delta.text}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        tokens, offsets = delta.tokens, []
        if delta.echo:
            tokens, offsets = delta.echo.tokens + tokens, self._offsets_in(delta.echo)
            self._characters[delta.index] = len(delta.echo.text)
        for token in delta.tokens:
            offsets.append(self._characters[delta.index])
            if token.id not in self._skipped:
                self._characters[delta.index] += self._count_characters(token)
        return {
            "tokens": [self._token_text(token.id) for token in tokens],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        """As at OpenAI, the chosen token is always among them. Of two ids with one text, the likelier stands."""
        by_text: dict[str, float] = {}
        for token_id, logprob in [*token.top_logprobs, (token.id, token.logprob)]:
            by_text.setdefault(self._token_text(token_id), finite(logprob))
        return by_text

    def _offsets_in(self, echo: Echo) -> list[int]:
        offsets, at = [], 0
        for token in echo.tokens:
            offsets.append(min(at, len(echo.text)))
            # The text lacks a special token that the tokenizer put in.
            if token.id not in self._vocabulary.special_ids or echo.text.startswith(self._token_text(token.id), at):
                at += self._count_characters(token)
        return offsets

    def _count_characters(self, token: Token) -> int:
        """In UTF-8, a character has one byte that is not 10xxxxxx."""
        return sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.bytes_of(token.id))
