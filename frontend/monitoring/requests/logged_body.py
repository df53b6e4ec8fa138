"""What `--enable-log-requests` shows of a request's body."""

import re

_LOGGED_BYTES = 2**14
_KEPT_BYTES = 32  # Of an encoded file, whose beginning tells its format.
_MOST_FILES = 256
_ENCODED_FILE = re.compile(rb'(?:;base64,|"data": ?")(?=[\w+/\\-]{256})')


def logged_text(raw: bytes) -> str:
    """Its beginning, in which base64 is cut short so that the text after an image is seen."""
    shown, at = bytearray(), 0
    for _ in range(_MOST_FILES):
        found = _ENCODED_FILE.search(raw, at, at + _LOGGED_BYTES - len(shown))
        if found is None or (end := raw.find(b'"', found.end())) < 0:
            break
        shown += raw[at : found.end() + _KEPT_BYTES] + b"...[%d bytes]" % (end - found.end())
        at = end
    return (shown + raw[at : at + _LOGGED_BYTES])[:_LOGGED_BYTES].decode(errors="replace")
