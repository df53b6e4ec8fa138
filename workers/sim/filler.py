"""What the simulated engine says when it has no script. It depends only on the request and its output so far."""

import json
import re
import zlib
from functools import cached_property, lru_cache

import numpy as np

from kvrelay.core.protocol.token_masks import allows
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.workers.engine.step import Chunk, Finish
from kvrelay.workers.sampling.allowed_tokens import allowed_tokens, chunk_mask
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher

_TEXT = " the tide comes in and goes out while ships wait at anchor for a fair wind"
_FREE_TOKENS = 8  # Under a grammar, the words that come before it heads for an end.
_CLOSERS = b'}])",'
_MAX_EXITS = 64
MAX_EXIT_BYTES = 64  # So it reads no more of a matcher's tokens than this.


class Filler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bytes_of = tokenizer.vocabulary.bytes_of
        self._words = [token for token in tokenizer.encode_plain([_TEXT])[0] if self._is_printable(token)]

    def word(self, chunk: Chunk) -> int | Finish:
        stop_ids, mask, words = chunk.request.params.stop_token_ids, chunk_mask(chunk), self._words
        if mask or not stop_ids.isdisjoint(words):
            words = [token for token in words if token not in stop_ids and (not mask or allows(mask, token))]
        if words:
            return words[chunk.num_output % len(words)]
        if mask:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
            return int(next((token for token in allowed if token not in stop_ids), allowed[0]))
        others = (token for token in range(self._tokenizer.size) if token not in stop_ids and self._is_printable(token))
        return next(others, Finish("error", "The simulated engine has no printable token that is not a stop token."))

    def constrained(self, chunk: Chunk, matcher: LLGuidanceMatcher) -> int | Finish:
        """A token that the grammar allows, on a short way to its end."""
        if isinstance(mask := allowed_tokens(chunk.request.params, chunk.num_output, matcher), Finish):
            return mask
        assert mask is not None
        allowed = np.unpackbits(mask, bitorder="little")
        params, position = chunk.request.params, chunk.num_output
        stops = [token for token in params.stop_token_ids if token < len(allowed) and allowed[token]]
        allowed[stops] = 0
        in_prose = self._in_prose(matcher)
        early = position < max(params.min_tokens, _FREE_TOKENS if in_prose else 0)
        if stops and not early:
            return min(stops)
        if in_prose:
            token = None if early or matcher.accepting else next(iter(self._ways_out(chunk, matcher)), None)
            if token is not None and allowed[token]:
                return token
            if isinstance(word := self.word(chunk), int) and allowed[word]:
                return word
        singles = {byte: token for byte, token in self._byte_tokens.items() if allowed[token]}
        in_string = all(byte in singles for byte in _CLOSERS)  # One too short or too strict for prose.
        closers = [singles[byte] for byte in (b'"' if in_string else _CLOSERS) if byte in singles]
        if closers and (in_string or not self._is_free(matcher)):
            return closers[0]
        # A fixed choice could go round one of the grammar's loops for ever.
        options = [token for byte, token in singles.items() if 0x20 < byte < 0x7F] or np.flatnonzero(allowed).tolist()
        if options[1:]:  # The tag that closes a call must win over one that opens a key of the model's own choice.
            options = [token for token in self._ways_out(chunk, matcher, 2) if allowed[token]] or closers[:1] or options
        return int(options[zlib.crc32(str(position).encode()) % len(options)])

    def _in_prose(self, matcher: LLGuidanceMatcher) -> bool:
        return matcher.allows(self._words[:4])

    def _is_free(self, matcher: LLGuidanceMatcher) -> bool:
        """Whether it takes prose, or any name."""
        return self._in_prose(matcher) or matcher.allows([self._byte_tokens.get(byte, 0) for byte in b"zQ_"])

    def _ways_out(self, chunk: Chunk, matcher: LLGuidanceMatcher, min_bytes: int = 1) -> list[int]:
        """The next byte of each quote or marker that ends the reply, or else that no free text follows."""
        written = b"".join(map(self._bytes_of, matcher.tokens[-MAX_EXIT_BYTES:]))
        rests = [
            text[max(n for n in range(len(text)) if written.endswith(text[:n])) :]
            for text in _exits(chunk.request.params.grammar or "")
            if len(text) >= min_bytes
        ]
        found = []
        for rest in sorted(rests, key=len):
            tokens = [self._byte_tokens[byte] for byte in rest if byte in self._byte_tokens]
            if len(tokens) == len(rest) and matcher.allows(tokens):
                fork = matcher.fork()
                if not any(map(fork.advance, tokens)) and (fork.accepting or not self._is_free(fork)):
                    found.append((tokens[0], fork.accepting))
        return [token for token, ends in found if ends] or [token for token, _ in found]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        spellings = ((self._bytes_of(token), token) for token in range(self._tokenizer.size))
        return {data[0]: token for data, token in spellings if len(data) == 1}

    def _is_printable(self, token: int) -> bool:
        return token not in self._tokenizer.vocabulary.added and bool(re.fullmatch(rb"[ -~]+", self._bytes_of(token)))


@lru_cache(16)
def _exits(grammar: str) -> list[bytes]:
    """Texts that may end free text: a quote, a newline, and the literals in the grammar's Lark."""
    lark = "\n".join(part.get("lark_grammar", "") for part in json.loads(grammar)["grammars"])
    found = dict.fromkeys([b'"', b"\n"])
    for literal in re.findall(r'"(?:\\["\\nrt]|[^"\\\x00-\x1f])*"', re.sub(r"%(json|llguidance).*", "", lark)):
        if 0 < len(text := json.loads(literal).encode()) <= MAX_EXIT_BYTES:
            found[text] = None
    return list(found)[:_MAX_EXITS]
