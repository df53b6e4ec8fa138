"""Control tokens, and the escape that stops a client's text from being tokenised as one.

`ESCAPE` is put inside text that spells one. It is removed only after added tokens have been matched, so the
text gets the ids that it would have if the tokenizer had no such token.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvrelay.core.process.cancellation import stop_if_cancelled

# Signs that JSON, `repr`, HTML escaping, trimming and a change of case all leave alone. The first occurs once, so no
# two escapes overlap, and it sorts before any other, so keys keep their order. It is random, so no prompt holds it.
ESCAPE = "!" + "".join(secrets.choice("$*+=@^") for _ in range(13))

_BRACKETED = re.compile(r"(?=.*([^\W_]|\|))[<\[\]◁｜].*[>\[\]▷｜]")
_HTML_TAG = re.compile(
    r"</?(a|abbr|article|aside|b|blockquote|body|br|button|caption|center|code|col|colgroup|dd|del|details|div|dl|dt|em"
    r"|figcaption|figure|font|footer|form|h[1-6]|head|header|hr|html|i|iframe|img|input|ins|label|li|link|main|mark|meta"
    r"|nav|ol|option|p|pre|s|script|section|select|small|span|strong|style|sub|summary|sup|svg|table|tbody|td|textarea"
    r"|tfoot|th|thead|title|tr|u|ul) ?/?>",
    re.IGNORECASE,
)
_WINDOW_CHARS = 2**16  # A search holds the GIL. Between two, other threads run and the work can be cancelled.
_MARGIN_CHARS = 2**10  # More than any match needs.


def is_control(content: str, *, special: bool) -> bool:
    """Markers such as `<think>` count even if they are not special. Added words, spaces and HTML tags do not."""
    text = content.strip()
    return len(text) > 1 and (special or bool(_BRACKETED.fullmatch(text) and not _HTML_TAG.fullmatch(text)))


def any_of(words: Iterable[str], *, cut_short_by: str | None = None) -> str:
    """A pattern that stays quick for thousands of words. It lets any number stand for another, as in `<unused42>`.

    It also matches the beginning of a word, even an empty one, that the pattern `cut_short_by` follows.
    """
    trie: dict[str, Any] = {}
    for word in words:
        node = trie
        for piece in re.findall(r"(?s)[0-9]+|.", word):
            node = node.setdefault("[0-9]++" if piece[0] in "0123456789" else re.escape(piece), {})
        node[""] = {}

    def written(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        ways = [piece + written(rest) for piece, rest in node.items()] + ([cut_short_by] if cut_short_by else [])
        return f"(?:{'|'.join(ways) or '(?!)'})"

    return written(trie)


class Finder:
    """Finds where words begin. Each first character has its own pattern, as `re` is quick to find only one."""

    def __init__(self, words: Iterable[str], rest: Callable[[str, list[str]], str] = lambda _, ends: any_of(ends)):
        """`rest` gives the pattern for what follows a first character, from the remainders of its words."""
        ends: dict[str, list[str]] = {}
        for word in words:
            ends.setdefault(word[0], []).append(word[1:])
        self._patterns = {first: re.compile(f"{re.escape(first)}(?={rest(first, ends[first])})") for first in ends}

    def places(self, text: str) -> Iterator[int]:
        """The position after the first character of each match, in no order."""
        for first, pattern in self._patterns.items():
            if first in text:
                yield from ends_of(pattern, text)


def ends_of(pattern: re.Pattern[str], text: str) -> Iterator[int]:
    for start in range(0, len(text), _WINDOW_CHARS):
        if start:
            stop_if_cancelled()
        for match in pattern.finditer(text, start, start + _WINDOW_CHARS + _MARGIN_CHARS):
            if match.start() < start + _WINDOW_CHARS:
                yield match.end()


def escape_at(text: str, places: Iterable[int]) -> str:
    """An escape that the text itself holds is escaped too."""
    own = [match.start() + 1 for match in re.finditer(re.escape(ESCAPE), text)] if ESCAPE in text else []
    if not (cuts := sorted({*places, *own})):
        return text
    return ESCAPE.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def escape_reader(backend: Any, controls: dict[int, str]) -> Callable[[str], list[int]]:
    """Encodes escaped texts, with a second pipeline around the model of a `tokenizers.Tokenizer`."""
    from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

    reader = Tokenizer(backend.model)
    reader.encode_special_tokens = backend.encode_special_tokens
    reader.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *_steps(backend.normalizer)])
    steps = _steps(backend.pre_tokenizer)
    reader.pre_tokenizer = pre_tokenizers.Sequence(steps)
    # A model that has a control token among its own pieces may reach it from plain text, and must not see it whole.
    plain = reader.encode_batch_fast(list(controls.values()), add_special_tokens=False)
    if reached := [text for (i, text), encoding in zip(controls.items(), plain, strict=True) if i in encoding.ids]:
        firsts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in reached)
        steps.append(pre_tokenizers.Split(Regex(firsts), "merged_with_previous"))
        reader.pre_tokenizer = pre_tokenizers.Sequence(steps)

    added = backend.get_added_tokens_decoder()
    early = {"normalized": False}  # Such tokens are sought before the normalizer takes the escapes out.
    reader.add_tokens([AddedToken(**it.__getstate__() | (early if i in controls else {})) for i, it in added.items()])
    original = {reader.token_to_id(token.content): i for i, token in added.items()}

    return lambda text: [original.get(i, i) for i in reader.encode_batch_fast([text], add_special_tokens=False)[0].ids]


def _steps(stage: Any) -> list[Any]:
    return [] if stage is None else [stage]
