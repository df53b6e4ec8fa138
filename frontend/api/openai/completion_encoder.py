"""The replies of /v1/completions."""

from collections import Counter
from typing import Any

from kvrelay.core.protocol.wire import Token
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.openai.encoder import OpenAIEncoder, finite, token_text
from kvrelay.frontend.generation.request import GenerationRequest
from kvrelay.frontend.output.dummy_spaces import UnspacedToken, shown_bytes
from kvrelay.frontend.output.events import Delta, Echo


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
        tokens, offsets = delta.tokens, list[int]()
        if delta.echo:
            echoed, offsets = self._placed_in(delta.echo)
            tokens = echoed + tokens
            self._characters[delta.index] = len(delta.echo.text)
        for token in delta.tokens:
            offsets.append(self._characters[delta.index])
            if token.id not in self._skipped:
                self._characters[delta.index] += self._count_characters(token)
        return {
            "tokens": [self._shown(token, token.id) for token in tokens],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        """As at OpenAI, the chosen token is always among them. Of two ids with one text, the likelier stands."""
        by_text: dict[str, float] = {}
        for token_id, logprob in [*token.top_logprobs, (token.id, token.logprob)]:
            by_text.setdefault(self._shown(token, token_id), finite(logprob))
        return by_text

    def _placed_in(self, echo: Echo) -> tuple[list[Token], list[int]]:
        """With their offsets. The text lacks the special tokens and the dummy spaces that the tokenizer put in."""
        tokens, offsets, at = [], [], 0
        for token in echo.tokens:
            text = self._vocabulary.bytes_of(token.id).decode(errors="ignore")
            is_there = echo.text.startswith(text, at)
            if not is_there and text.startswith(" ") and echo.text.startswith(text[1:], at):
                token = UnspacedToken(token.id, token.logprob, token.top_logprobs)
            tokens.append(token)
            offsets.append(min(at, len(echo.text)))
            if is_there or token.id not in self._vocabulary.special_ids:
                at += self._count_characters(token)
        return tokens, offsets

    def _shown(self, token: Token, token_id: int) -> str:
        return token_text(shown_bytes(self._vocabulary, token, token_id))

    def _count_characters(self, token: Token) -> int:
        """In UTF-8, a character has one byte that is not 10xxxxxx."""
        return sum(byte & 0xC0 != 0x80 for byte in shown_bytes(self._vocabulary, token, token.id))
