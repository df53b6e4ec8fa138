"""Prompts of a given length in tokens, with no tokenizer: random words, and the server's own count of them."""

import hashlib
from dataclasses import dataclass

from kvrelay.benchmarks.bench.workloads import Turn

# Each is one token in common vocabularies. They have one length, so they also cost the same in a vocabulary of bytes.
_WORDS = """
    able area army away baby back ball bank base bill blue body book call card care case city cold come cost dark data
    deal deep door down draw drop east easy edge face fact fall farm fast feel file film find fire fish five food foot
    form four free full game girl give goal gold good grow hair half hand hard head hear heat help high hold home hope
    hour idea join keep kind land last late lead left life line list live long look love main make meet mind move name
    near need news next note open page park part past plan play race rate read real rest road rock role room rule safe
    show side sign site size song star stay step stop talk team test
"""
_WORD_OF_BYTE = (_WORDS.split() * 2)[:256]
_DISTINCT_WORDS = 3  # A prompt keeps this many of its own, even if the template leaves no room for them.


def random_words(name: str, count: int) -> str:
    """`name` is the seed. For one name, a shorter text is a prefix of a longer one."""
    return " ".join(map(_WORD_OF_BYTE.__getitem__, hashlib.shake_128(name.encode()).digest(count)))


@dataclass(frozen=True, slots=True)
class Writer:
    salt: str
    tokens_per_word: float = 1.0
    template_tokens: int = 0  # What the server puts around a first message.

    def message(self, turn: Turn, *, first: bool) -> str:
        """A first message leaves room for the template, so that the whole prompt has the length that was asked for."""
        left = self._words(turn.input_tokens - (self.template_tokens if first else 0))
        start, texts = 0, []
        for passage in turn.shared:
            # Rounding the positions, not the lengths, keeps the errors from adding up over many passages.
            count = min(self._words(start + passage.tokens) - self._words(start), left)
            texts.append(random_words(f"{self.salt} {passage.name}", count))
            start, left = start + passage.tokens, left - count
        own = max(left, min(self._words(turn.own.tokens), _DISTINCT_WORDS), 0 if any(texts) else 1)
        return " ".join(filter(None, [*texts, random_words(f"{self.salt} {turn.own.name}", own)]))

    def _words(self, tokens: int) -> int:
        return max(0, round(tokens / self.tokens_per_word))
