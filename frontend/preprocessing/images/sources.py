"""Takes an image's file out of the text that it was sent as."""

import binascii
import re
from urllib.parse import quote

from kvrelay.core.images.files import ImageFileError

_SCHEME = re.compile(r"\s{0,64}([a-zA-Z][a-zA-Z0-9+.-]{0,32}):")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SPACE = b" \t\r\n"
# `unquote_to_bytes` loops in Python: 4.7 s for 30 MB of escapes, against 0.15 s to replace these.
_ESCAPES = {
    spelling.encode(): sign.encode()
    for sign in "+/= \r\n"
    for spelling in (quote(sign, safe=""), quote(sign, safe="").lower())
}


def is_url(source: str) -> bool:
    """Whether it names a file that is somewhere else."""
    return _scheme_of(source) not in ("", "data")


def file_in(source: str) -> bytes:
    """Of base64, or of a data URL whatever its media type."""
    if is_data_url := _scheme_of(source) == "data":
        source = source.partition(",")[2]
    try:
        text = source.encode("ascii")
        for spelling, sign in _ESCAPES.items() if b"%" in text else ():
            text = text.replace(spelling, sign)
        text = text.translate(_URL_SAFE, _SPACE).rstrip(b"=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        if is_data_url:
            raise ImageFileError("The data URL's content is not base64, or is cut short.") from None
        raise ImageFileError("The image is neither base64, a data URL nor an http(s) URL.") from None


def _scheme_of(source: str) -> str:
    return match[1].lower() if (match := _SCHEME.match(source)) else ""
