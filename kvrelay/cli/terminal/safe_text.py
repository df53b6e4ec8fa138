"""Makes untrusted text, such as a model's or a server's, safe to print on a terminal."""

import re

# Control characters but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters. Each is handled alone, so a stream's chunks may be passed one by one."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
