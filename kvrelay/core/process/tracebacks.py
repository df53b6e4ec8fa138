"""Tracebacks that are safe to log. An exception's message may quote the prompt that caused it."""

import traceback


def without_messages(error: BaseException) -> str:
    """The frames and the types of the exception and its causes, the first cause first."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return "\n".join("".join(traceback.format_tb(e.__traceback__)) + type(e).__qualname__ for e in reversed(chain))
