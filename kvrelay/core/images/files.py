"""Reads a picture's file as a viewer shows it. The format is told from the bytes, whatever the sender called it."""

import io
import itertools
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from kvrelay.core.images import formats

_MAX_SIDE = 65535  # JPEG's and GIF's own limit. Pillow's memory also grows with the rows, however short they are.
_MAX_WEBP_PIXELS = 2**24  # Pillow holds the GIL for part of a WebP's decoding, which stalls every stream.
_MAX_READS = 2**18  # Pillow walks chunks and padding in Python. A PNG takes about three reads for each 8 kB.
_MAX_JPEG_SEGMENTS = 100  # Encoders write about ten scans, and one EXIF block.
_COSTLY_JPEG_SEGMENTS = {  # However short it is, a scan passes over the whole picture, and a block copies those before.
    "scans": re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]"),
    "EXIF blocks": re.compile(rb"\xff\xe1..Exif\0\0", re.DOTALL),
}
_PNG_DEPTH_OFFSET = 24
_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations.


class ImageFileError(ValueError):
    """Its text is whole sentences that name the cause, for the user."""


class _BoundedFile(io.BytesIO):
    """Keeps a file of millions of empty pieces from holding the interpreter for seconds."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise ImageFileError("The image file has too many chunks, or too much padding. Save it again.")
        return super().read(size)


class _JpegFile(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        """Opening asks for this only to learn the resolution. See `_orientation` for why it gets nothing."""
        return Image.Exif()


# Not `Image.open`, whose own limit on pixels is a global that warns.
_DECODERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": _JpegFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}


def media_type(data: bytes) -> str:
    """Raises ImageFileError for a format that is not taken."""
    return f"image/{_format_of(data).lower()}"


def image_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The width and height that `read_image` gives, from the header alone. The pixels may yet be damaged."""
    with _opened(data, max_pixels) as image:
        return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def read_image(data: bytes, max_pixels: int) -> Image.Image:
    """Upright, in RGB, with white behind what is transparent. Of an animation, the first frame."""
    with _opened(data, max_pixels) as image:
        orientation = _orientation(image)
        image.load()
        rgb = _on_white(_in_eight_bits(image, data[_PNG_DEPTH_OFFSET]) if image.format == "PNG" else image)
    rgb.info.clear()  # Or a processor would turn it once more.
    rgb.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(rgb, in_place=True)  # It removes the tag.
    return rgb


def _format_of(data: bytes) -> str:
    if (name := formats.identify(data)) in _DECODERS:
        return name
    if not data:
        raise ImageFileError("The image file is empty.")
    found = f"The file is {name}, which is not supported." if name else "The file is not an image in a known format."
    raise ImageFileError(f"{found} Send JPEG, PNG, WebP or GIF.")


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[ImageFile.ImageFile]:
    name = _format_of(data)
    try:
        if size := formats.canvas_size(name, data):
            _check_size(name, size, max_pixels)
        if name == "JPEG":
            _check_segments(data)
        with _DECODERS[name](_BoundedFile(formats.bare_png(data) if name == "PNG" else data)) as image:
            _check_size(name, image.size, max_pixels)
            yield image
    except ImageFileError:
        raise
    except (Image.DecompressionBombError, MemoryError):
        raise ImageFileError("The image has too many pixels to decode. Scale it down.") from None
    except Exception as error:  # Pillow raises a dozen classes for bad files.
        cause = f" ({str(error).rstrip('.')})" if isinstance(error, OSError | ValueError) else ""
        raise ImageFileError(f"The {name} file is damaged or cut short{cause}.") from None


def _check_size(name: str, size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if name == "WebP" and min(width * height, max_pixels) > _MAX_WEBP_PIXELS:
        limit = f"The limit for WebP is {_MAX_WEBP_PIXELS:,} pixels in all"
    elif width * height > max_pixels:
        limit = f"The limit is {max_pixels:,} pixels in all"
    elif max(size) > _MAX_SIDE:
        limit = f"The limit for a side is {_MAX_SIDE:,}"
    else:
        return
    raise ImageFileError(f"The image is {width}x{height} pixels. {limit}, so scale it down.")


def _check_segments(jpeg: bytes) -> None:
    for kind, marker in _COSTLY_JPEG_SEGMENTS.items():
        if any(itertools.islice(marker.finditer(jpeg), _MAX_JPEG_SEGMENTS, None)):
            raise ImageFileError(f"The JPEG file has more than {_MAX_JPEG_SEGMENTS} {kind}. Save it again.")


def _orientation(image: Image.Image) -> int:
    """From the EXIF block before the pixels. A damaged one is ignored, as viewers do.

    Pillow's reader copies every tag's value, so a small block whose tags all point at the whole of it takes gigabytes.
    """
    block = image.info.get("exif")
    if not isinstance(block, bytes):
        return 1
    start = re.match(rb"(?:Exif\0\0){0,2}(?=II|MM)", block)
    if start is None:
        return 1
    tiff = memoryview(block)[start.end() :]
    order = "<" if tiff[0] == ord("I") else ">"
    with suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == ExifTags.Base.Orientation:  # A SHORT by the standard, and a LONG from some writers.
                return int(struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)[0])
    return 1


def _in_eight_bits(image: Image.Image, depth: int) -> Image.Image:
    """Pillow clips 16-bit grey instead of scaling it, and leaves a PNG's transparent colour in the file's depth."""
    clear = image.info.get("transparency")
    if image.mode == "I;16":
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if clear is not None:
            grey[levels == clear] = 255
        return Image.fromarray(grey)
    if isinstance(clear, tuple) and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in clear)
    elif isinstance(clear, int) and image.mode == "L" and clear < 2**depth:
        image.info["transparency"] = clear * 255 // (2**depth - 1)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
