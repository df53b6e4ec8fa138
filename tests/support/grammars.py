"""Constraints tried on text, over a vocabulary of single bytes."""

from functools import cache, lru_cache

from kvrelay.core.grammars import start_grammar, text_tokenizer
from kvrelay.frontend.constraints import AnyOrder, OneOf, Repeat, Series, Triggered, Unquoted, Until
from kvrelay.frontend.grammar.compiler import to_grammar

_WORDS = ["tide", " at", " Brest", "\n", " 7 < 9", " café", "."]
_CLOSERS = b'"}]'
_FREE_BYTES = 24  # After these, a sample heads for its end.


@cache
def _bytes_tokenizer():
    return text_tokenizer([bytes([byte]) for byte in range(256)])


@lru_cache(256)
def _compiled(grammar):
    return start_grammar(_bytes_tokenizer(), grammar).matcher


def _matcher(constraint):
    return _compiled(to_grammar(constraint)).deep_copy()


def accepts(constraint, text):
    """Whether `text` is a complete match. Raises `GrammarError` for a constraint that does not compile."""
    matcher = _matcher(constraint)
    for byte in text.encode():  # By the masks, as a worker goes.
        if not matcher.compute_logit_bias()[byte]:
            assert not matcher.is_error(), matcher.get_error()
            return False
        assert matcher.consume_token(byte), matcher.get_error()
    return matcher.is_accepting()


def refusals(constraint, texts):
    """Each text that is no complete match, up to where it is refused. Much faster than `accepts`."""
    start, found = _matcher(constraint), []
    for data in map(str.encode, texts):
        taken = (matcher := start.deep_copy()).try_consume_tokens(list(data))
        assert not matcher.is_error(), matcher.get_error()
        if taken < len(data) or not matcher.is_accepting():
            found.append(data[: taken + 1].decode(errors="replace"))
    return found


def admitted(constraint, texts):
    """The texts that are complete matches."""
    start = _matcher(constraint)

    def is_match(data):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(data)) == len(data) and matcher.is_accepting()

    return [text for text in texts if is_match(text.encode())]


def sample(constraint, rng):
    """A short random text that `constraint` accepts. `rng` is a `random.Random`."""
    text = _sample(constraint, rng)
    assert accepts(constraint, text), f"the compiled grammar refuses {text!r}"
    return text


def _sample(constraint, rng):
    match constraint:
        case str():
            return constraint
        case Until(marker, forbidden):
            return _free_text(rng, marker, forbidden) + marker
        case Triggered(trigger, then):
            return _free_text(rng, trigger, ()) + (trigger + _sample(then, rng) if rng.random() < 0.7 else "")
        case Repeat(part, least, most):
            count = rng.randint(least, least + 2 if most is None else min(most, least + 2))
            return "".join(_sample(part, rng) for _ in range(count))
        case Series():
            return "".join(_sample(part, rng) for part in constraint.parts)
        case OneOf():
            return _sample(rng.choice(constraint.parts), rng)
        case AnyOrder(required, optional, separator=separator):
            parts = [*required, *(part for part in optional if rng.random() < 0.5)]
            return separator.join(_sample(part, rng) for part in rng.sample(parts, len(parts)))
        case Unquoted(_, closer, frame):
            return _walk(_matcher(constraint), rng, (frame + closer).encode())
        case _:
            return _walk(_matcher(constraint), rng)


def _free_text(rng, marker, forbidden):
    text = "".join(rng.choices(_WORDS, k=rng.randint(0, 4)))
    clean = (text + marker).index(marker) == len(text) and not any(word in text for word in forbidden)
    return text if clean else ""


def _walk(matcher, rng, ending=b""):
    text = bytearray()
    while len(text) < 10_000:
        if ending and rng.random() < 0.3 and matcher.validate_tokens(list(ending)) == len(ending):
            return (text + ending).decode()
        late = len(text) >= _FREE_BYTES
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        allowed = [byte for byte in range(256) if mask[byte]]
        if matcher.is_accepting() and (late or not allowed or rng.random() < 0.3):
            return text.decode()
        closers = [byte for byte in _CLOSERS if mask[byte]] or [byte for byte in b"," if mask[byte]]
        plain = [byte for byte in allowed if byte < 0x80]
        byte = rng.choice(closers if closers and rng.random() < (0.9 if late else 0.2) else plain or allowed)
        text.append(byte)
        assert matcher.consume_token(byte), matcher.get_error()
    raise AssertionError(f"no end was found: {bytes(text[:200])!r}")
