"""Fetches a picture for a client, from the hosts that the operator has named and from no others."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Callable, Sequence

import aiohttp
from yarl import URL

from kvrelay.core.images.files import ImageFileError
from kvrelay.core.media_domains import Domain, host_of

TIMEOUT_S = 10.0  # For the whole fetch, with its redirects.
_MAX_REDIRECTS = 5
_MAX_URL_CHARS = 8192
_PIECE_BYTES = 1 << 16
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": "kvrelay",
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
# Browsers also send `[]{}|^` as they are. In the host, brackets need the whole parser.
_ESCAPED = re.compile(r"(?![^/]*//[^/?#]*[][{}|^])([][{}|^\w\-.~:/?#@!$&'()*+,;=]|%[0-9a-fA-F]{2})*", re.ASCII)
_FLAG = "--allowed-media-domains"


async def fetch_image(
    url: str, domains: Sequence[str], max_bytes: int, on_bytes: Callable[[int], None] = lambda count: None
) -> bytes:
    """`on_bytes` is told of each piece before it is kept, and may raise to end the fetch."""
    allowed = [Domain.parse(entry) for entry in domains]
    target = _parse_url(url)
    if not allowed:
        raise ImageFileError(
            f"This server fetches no image URLs. Send the image as base64, or start it with {_FLAG} {_entry(target)}."
        )
    try:
        async with asyncio.timeout(TIMEOUT_S), _session() as session:
            for redirects in range(_MAX_REDIRECTS + 1):
                _check_allowed(target, allowed, "The image URL redirects to" if redirects else "The image is on")
                async with session.get(target, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read(response, max_bytes, on_bytes)
                    target = _parse_url(response.headers["Location"], target)
    except TimeoutError:
        raise ImageFileError(f"{_entry(target)} did not send the image within {TIMEOUT_S:g} s.") from None
    except (aiohttp.ClientError, OSError, UnicodeError, zlib.error) as error:
        raise ImageFileError(f"Cannot fetch the image from {_entry(target)}: {_cause(error)}.") from None
    raise ImageFileError(f"The image URL redirects more than {_MAX_REDIRECTS} times.")


def _session() -> aiohttp.ClientSession:
    """One for each fetch, so that nothing passes between clients. It reads no proxy variable and no .netrc."""
    return aiohttp.ClientSession(
        headers=_HEADERS, trust_env=False, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    )


def _parse_url(text: str, base: URL | None = None) -> URL:
    """The one reading of a URL, which is both checked and fetched, so the two cannot differ."""
    subject = "The image URL" if base is None else "The URL that the image's host redirects to"
    if len(text := text.strip()) > _MAX_URL_CHARS:
        raise ImageFileError(f"{subject} is longer than {_MAX_URL_CHARS} characters.")
    try:
        # Normalising the escapes of a URL that needs none would break its signature.
        url = URL(text, encoded=bool(_ESCAPED.fullmatch(text)))
        url = url if base is None else base.join(url)
        is_http = url.scheme in ("http", "https") and bool(url.raw_host) and url.port is not None
    except ValueError:
        raise ImageFileError(f"{subject} is not a valid URL.") from None
    if not is_http:
        advice = " No file on the server is read: send the image as a base64 data URL." if base is None else ""
        raise ImageFileError(f"{subject} must begin with http:// or https:// and a host.{advice}")
    if "@" in url.raw_authority:
        raise ImageFileError(f"{subject} must not have a user name or a password.")
    return url


def _entry(url: URL) -> str:
    """What would allow it. A message never has the path or the query, which may hold a secret."""
    host = host_of(url)[:255]
    return (f"[{host}]" if ":" in host else host) + ("" if url.is_default_port() else f":{url.port}")


def _check_allowed(url: URL, allowed: Sequence[Domain], subject: str) -> None:
    if not any(domain.allows(url) for domain in allowed):
        raise ImageFileError(
            f"{subject} {_entry(url)}, which is not among this server's {_FLAG}. Add it, or send the image as base64."
        )


async def _read(response: aiohttp.ClientResponse, max_bytes: int, on_bytes: Callable[[int], None]) -> bytes:
    host = _entry(response.url)
    if response.status != 200:
        raise ImageFileError(f"{host} answered the image URL with HTTP {response.status}.")
    too_large = ImageFileError(f"The image from {host} is larger than {max_bytes:,} bytes.")
    if (response.content_length or 0) > max_bytes:
        raise too_large
    body = bytearray()
    async for piece in _decoded(response):
        if len(body) + len(piece) > max_bytes:
            raise too_large
        on_bytes(len(piece))
        body += piece
    return bytes(body)


async def _decoded(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Object stores send a file that was uploaded in gzip as it is, whatever encodings were accepted."""
    is_gzip = response.headers.get("Content-Encoding", "").lower() == "gzip"
    inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    async for piece in response.content.iter_chunked(_PIECE_BYTES):
        if not is_gzip:
            yield piece
            continue
        while not inflater.eof and (inflated := inflater.decompress(piece, _PIECE_BYTES)):
            yield inflated
            piece = inflater.unconsumed_tail
        if inflater.eof:
            return


def _cause(error: Exception) -> str:
    """aiohttp's own texts may quote the URL, an address or what the peer sent."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS certificate or handshake is not valid"
    if isinstance(error, aiohttp.ClientConnectorDNSError | aiohttp.InvalidURL | UnicodeError):
        return "its name cannot be resolved"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "it accepts no connection"
    if isinstance(error, zlib.error):
        return "its gzip encoding is damaged"
    return "its answer was cut short, or is not HTTP"
