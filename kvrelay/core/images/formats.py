"""What is read of a file before any decoder sees it."""

import re
import struct
import zlib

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
_MAX_PIECES = 2**16  # Of those that are walked in Python. A PNG has about one for each 8 kB.
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")


def identify(data: bytes) -> str:
    """The format's name, or nothing."""
    head = data[:_SIGNATURE_BYTES]
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), "")


def canvas_size(name: str, data: bytes) -> tuple[int, int] | None:
    """For the formats whose canvas Pillow allocates as it opens them. Raises if the header is cut short."""
    if name == "GIF":
        return _gif_size(data)
    return _webp_size(data) if name == "WebP" else None


def bare_png(data: bytes) -> bytes:
    """With only its picture and its EXIF. Pillow refuses a file for large or damaged metadata, which viewers skip."""
    view, at = memoryview(data), 8
    kept = [view[:at]]
    for _ in range(_MAX_PIECES):
        if (kind := data[at + 4 : at + 8]) in (b"", b"IEND"):
            return b"".join(kept)
        chunk = view[at : at + 12 + int.from_bytes(view[at : at + 4])]
        if kind in _PNG_PICTURE or (kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            kept.append(chunk)
        at += len(chunk)
    raise ValueError("it has too many chunks")


def _gif_size(data: bytes) -> tuple[int, int]:
    """The first frame may reach beyond the screen, which then grows to hold it."""
    screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)  # After the colour table.
    in_extension = False  # One has a label, and then pieces that each begin with their length.
    for _ in range(_MAX_PIECES):
        if in_extension:
            in_extension, at = data[at] > 0, at + 1 + data[at]
        elif data[at] == ord(","):
            left, top, width, height = struct.unpack_from("<HHHH", data, at + 1)
            return max(screen_width, left + width), max(screen_height, top + height)
        else:  # Any other byte is padding.
            in_extension = data[at] == ord("!")
            at += 2 if in_extension else 1
    raise ValueError("no frame follows its header")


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
