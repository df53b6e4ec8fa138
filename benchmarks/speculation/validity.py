"""Refuses replies that would flatter speculation."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

_LOOP_TOKENS, _LOOP_TURNS = 12, 3
_MOST_CHANGED = 0.25


class UnfitReplyError(RuntimeError):
    """The model's reply is not the workload that the figure is named after."""


def refuse_loop(token_ids: Sequence[int], text: str) -> None:
    """A loop is guessed perfectly. Runs may overlap, so this finds a loop of any period."""
    starts = range(len(token_ids) - _LOOP_TOKENS + 1)
    runs = Counter(tuple(token_ids[start : start + _LOOP_TOKENS]) for start in starts)
    if (turns := max(runs.values(), default=0)) >= _LOOP_TURNS:
        raise UnfitReplyError(f"A reply is in a loop, as the same {_LOOP_TOKENS} tokens come {turns} times: {text!r}")


def describe_edit(text: str, reply: str) -> str:
    """How the reply differs from the text. Raises unless it is the text with a few changes, in or out of a fence."""
    before, after = text.split(), [word for word in reply.split() if not word.startswith("```")]
    changes = [it for it in SequenceMatcher(None, before, after, autojunk=False).get_opcodes() if it[0] != "equal"]
    removed = sum(end - start for _, start, end, _, _ in changes)
    added = sum(end - start for _, _, _, start, end in changes)
    summary = f"{len(changes)} change(s) to {len(before)} words, which remove {removed} and add {added}"
    if not changes or max(removed, added) > _MOST_CHANGED * len(before):
        raise UnfitReplyError(f"The reply is not a small edit, with {summary}: {reply!r}")
    return summary
