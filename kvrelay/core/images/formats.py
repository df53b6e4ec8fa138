"""What a file's first bytes say of it, before any decoder sees them."""

import re
import struct

_SIGNATURES = {  # Those after the first four are only for naming in a refusal.
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(avi[fs]|mif1.{4,12}avif)",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0\0\0",
    "ICO": rb"\0\0\x01\0",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "PSD": rb"8BPS",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "HTML": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "base64 text": rb"/9j/|iVBORw0KGg|UklGR|R0lGOD|data:image/",  # A picture that was encoded twice.
}
_SIGNATURE_BYTES = 1024
_MAX_GIF_HEADER_BYTES = 1 << 20


def identify(data: bytes) -> str:
    """The format's name, or nothing."""
    head = data[:_SIGNATURE_BYTES]
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), "")


def canvas_size(name: str, data: bytes) -> tuple[int, int] | None:
    """For the formats whose canvas Pillow allocates as it opens them. Raises if the header is cut short."""
    if name == "GIF":
        return _gif_size(data)
    return _webp_size(data) if name == "WebP" else None


def _gif_size(data: bytes) -> tuple[int, int]:
    """The first frame may reach beyond the screen, which then grows to hold it."""
    screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)  # After the colour table.
    while data[at : at + 1] == b"!":  # An extension: a label, and pieces that each begin with their length.
        at += 2
        while data[at]:
            at += data[at] + 1
        at += 1
        if at > _MAX_GIF_HEADER_BYTES:
            break
    marker, left, top, width, height = struct.unpack_from("<cHHHH", data, at)
    if marker != b",":
        raise ValueError("no frame follows its header")
    return max(screen_width, left + width), max(screen_height, top + height)


def _webp_size(data: bytes) -> tuple[int, int]:
    kind = data[12:16]
    if kind == b"VP8X":
        width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24))
    elif kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    return width, height
