import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from kvrelay.core.images.files import ImageFileError, image_size, media_type, read_image
from tests.support.pictures import CORNERS, claiming_size, png, quadrants, saved

pytestmark = pytest.mark.filterwarnings("error")  # A client's file must not write to the server's log.

FORMATS = ["JPEG", "PNG", "WEBP", "GIF"]
LIMIT = 10**6
WHITE, RED, BLACK = (255, 255, 255), (255, 0, 0), (0, 0, 0)


def read(data):
    image = read_image(data, LIMIT)
    assert (image.mode, image.size, image.info) == ("RGB", image_size(data, LIMIT), {})
    return image


def pixels(data):
    return [tuple(pixel) for pixel in np.asarray(read(data)).reshape(-1, 3).tolist()]


def assert_shows(data, corners=CORNERS, size=(48, 32)):
    image = read(data)
    seen = [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]
    assert image.size == size
    np.testing.assert_allclose(seen, corners, atol=12)


def exif(orientation, order="<", kind=3, entries=1):
    value = struct.pack(order + ("I" if kind == 4 else "Hxx"), orientation)
    directory = struct.pack(f"{order}HIHHHI", 42, 8, entries, 0x112, kind, 1) + value
    return b"Exif\0\0" + (b"II" if order == "<" else b"MM") + directory + bytes(4)


def frames():
    return {"save_all": True, "append_images": [Image.new("RGB", (48, 32), "white")]}


def ycck():
    """libjpeg reads Adobe's transform 2 as YCbCr for the three inks, and Pillow writes each channel inverted."""
    inks = np.asarray(quadrants().convert("CMYK"))
    luma_chroma = np.asarray(Image.fromarray(inks[..., :3].copy()).convert("YCbCr"))
    channels = np.dstack([255 - luma_chroma, inks[..., 3]])
    data = bytearray(saved(Image.frombytes("CMYK", (48, 32), channels.tobytes()), "JPEG", quality=95))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


AS_SAVED = {
    **{format: lambda format=format: saved(quadrants(), format) for format in FORMATS},
    "progressive JPEG": lambda: saved(quadrants(), "JPEG", progressive=True),
    "CMYK": lambda: saved(quadrants().convert("CMYK"), "JPEG"),
    "YCCK": ycck,
    "JPEG with no colour transform": lambda: saved(quadrants(), "JPEG", keep_rgb=True),
    "a phone's MPO": lambda: saved(quadrants(), "MPO", **frames()),
    "a motion photo": lambda: saved(quadrants(), "JPEG") + b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(10**6),
    "palette PNG": lambda: saved(quadrants().quantize(4), bits=2),
    "opaque RGBA": lambda: saved(quadrants().convert("RGBA")),
    "PNG with no end chunk": lambda: saved(quadrants())[:-12],
    "PNG with a line's end added": lambda: saved(quadrants()) + b"\r\n",
    "lossless WebP": lambda: saved(quadrants(), "WEBP", lossless=True),
    "GIF with a comment": lambda: saved(quadrants(), "GIF", comment="x" * 600, loop=0, interlace=True),
    **{f"animated {it}": lambda it=it: saved(quadrants(), it, **frames()) for it in ("PNG", "WEBP", "GIF")},
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_gives_the_picture_that_a_viewer_shows(name):
    assert_shows(AS_SAVED[name]())


@pytest.mark.parametrize("format", FORMATS)
def test_the_media_type_is_told_from_the_bytes(format):
    assert media_type(saved(quadrants(), format)) == Image.MIME[format]


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP"])
def test_a_rotation_tag_is_applied_as_pillow_applies_it(format):
    for orientation in range(10):
        tagged = quadrants()
        tagged.info["exif"] = exif(orientation)
        upright = ImageOps.exif_transpose(tagged)
        corners = [upright.getpixel((x, y)) for y in (0, -1) for x in (0, -1)]
        options = frames() if format == "MPO" else {}
        assert_shows(saved(quadrants(), format, exif=exif(orientation), **options), corners, upright.size)


@pytest.mark.parametrize("block", [exif(6, ">"), exif(6, ">", kind=4), exif(6, entries=900), exif(6)[:-6]])
def test_a_rotation_tag_is_found_in_odd_or_damaged_blocks(block):
    assert read(saved(quadrants(), "JPEG", exif=block)).size == (32, 48)


@pytest.mark.parametrize("block", [b"", b"garbage", b"II*\0", b"II*\0\xff\xff\xff\x7f", exif(6)[6:20]])
def test_an_unreadable_exif_block_is_ignored(block):
    assert_shows(saved(quadrants(), "JPEG", exif=b"Exif\0\0" + block))


def test_exif_tags_that_overlap_take_no_memory():
    entries = b"".join(struct.pack("<HHII", 1000 + tag, 7, 60000, 0) for tag in range(5000))
    data = saved(quadrants(), "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 5000) + entries + bytes(4))
    tracemalloc.start()
    try:
        assert_shows(data)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_size_from_the_header_holds_for_a_rotation_tag_after_the_pixels():
    assert read(png(2, 1, 8, 0, [b"\0\0"], after=[(b"eXIf", exif(6)[6:])])).size == (2, 1)


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_pngs_large_or_damaged_metadata_is_skipped(place):
    large = zlib.compress(bytes(2**21))
    chunks = {b"iCCP": b"p\0\0" + large, b"zTXt": b"z\0\0" + large, b"iTXt": b"i\0\1\0\0\0" + large}
    chunks |= {b"tEXt": b"t\0sound", b"eXIf": exif(6)[6:] + b"sound"}
    data = png(2, 1, 8, 2, [bytes(BLACK + RED)], **{place: chunks.items()}).replace(b"sound", b"wrong")
    assert pixels(data) == [BLACK, RED] and read(data).size == (2, 1)


def test_a_png_of_endless_chunks_is_refused():
    with pytest.raises(ImageFileError, match="too many chunks"):
        image_size(png(1, 1, 8, 0, [b"\0"], [(b"tEXt", b"")] * 2**16), LIMIT)


def test_padding_before_a_gifs_frame_is_skipped_and_hides_no_size():
    def padded(data):
        return data.replace(b",\0\0\0\0", b"\0\0,\0\0\0\0", 1)

    assert_shows(padded(saved(quadrants(), "GIF", comment="x")))
    with pytest.raises(ImageFileError, match="12000x12000"):
        image_size(padded(claiming_size("GIF", 12000, 12000)), LIMIT)


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "expected"),
    [
        (8, 6, bytes([0, 0, 0, 0, 255, 0, 0, 128]), {}, [WHITE, (255, 127, 127)]),
        (8, 4, bytes([0, 0, 0, 255]), {}, [WHITE, BLACK]),
        (8, 3, b"\0\1", {b"PLTE": bytes(BLACK + RED), b"tRNS": b"\0"}, [WHITE, RED]),
        (8, 3, b"\0\1", {b"PLTE": bytes(BLACK + RED), b"tRNS": b"\xff\x80"}, [BLACK, (255, 127, 127)]),
        (8, 2, bytes(BLACK + RED), {b"tRNS": words(0, 0, 0)}, [WHITE, RED]),
        (8, 0, b"\5\0", {b"tRNS": words(5)}, [WHITE, BLACK]),
        (4, 0, b"\x51", {b"tRNS": words(5)}, [WHITE, (17,) * 3]),
        (1, 0, b"\x40", {}, [BLACK, WHITE]),
        (1, 0, b"\x40", {b"tRNS": words(0)}, [WHITE, WHITE]),
        (16, 0, words(0x4040, 0xC0C0), {}, [(64,) * 3, (192,) * 3]),
        (16, 0, words(0x4040, 0x4041), {b"tRNS": words(0x4040)}, [WHITE, (64,) * 3]),
        (16, 2, words(0x4040, 0x8080, 0xFFFF, 0, 0, 0), {}, [(64, 128, 255), BLACK]),
        (16, 2, words(0x4000, 0x8000, 0, 0, 0, 0), {b"tRNS": words(0x4000, 0x8000, 0)}, [WHITE, BLACK]),
        (16, 4, words(0, 0, 0x4040, 0xFFFF), {}, [WHITE, (64,) * 3]),
        (16, 6, words(0, 0, 0, 0, 0xFFFF, 0, 0, 0xFFFF), {}, [WHITE, RED]),
    ],
)
def test_each_kind_of_png_is_scaled_to_eight_bits_on_white(depth, colour_type, row, chunks, expected):
    assert pixels(png(2, 1, depth, colour_type, [row], chunks.items())) == expected


@pytest.mark.parametrize("format", ["WEBP", "GIF"])
def test_other_transparent_formats_are_on_white(format):
    image = quadrants().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 24, 16))
    assert_shows(saved(image, format), [WHITE, *CORNERS[1:]])


def test_a_grey_jpeg_is_rgb():
    assert pixels(saved(Image.new("L", (1, 1), 128), "JPEG")) == [(128,) * 3]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        *[(saved(quadrants(), it), it) for it in ("TIFF", "BMP", "ICO")],
        (saved(quadrants(), "EPS"), "PostScript"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- Inkscape -->\n<svg xmlns=""/>', "SVG"),
        (b"\n<!DOCTYPE html><html><svg/>", "HTML"),
        (b"iVBORw0KGgoAAAANSUhEUg", "base64 text"),
        (b"hello", "not an image"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_refused_by_name(data, name):
    with pytest.raises(ImageFileError, match=f"file is {name}"):
        read_image(data, LIMIT)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("side", [1001, 12000, 65000])
def test_too_many_pixels_are_refused_before_any_is_allocated(format, side):
    data, allocated = claiming_size(format, side, side), Image.core.get_stats()["new_count"]
    for function in (image_size, read_image):
        with pytest.raises(ImageFileError, match=f"{side}x{side} pixels. The limit is 1,000,000 pixels"):
            function(data, LIMIT)
    assert Image.core.get_stats()["new_count"] == allocated


@pytest.mark.parametrize(("format", "options"), [*((it, {}) for it in FORMATS), ("WEBP", {"lossless": True})])
def test_the_limit_is_exact(format, options):
    data = saved(quadrants(), format, **options)
    assert read_image(data, 48 * 32).size == (48, 32)
    with pytest.raises(ImageFileError, match="48x32"):
        read_image(data, 48 * 32 - 1)


def test_webp_has_a_lower_limit():
    assert image_size(saved(Image.new("1", (4096, 4096)), "WEBP", lossless=True, method=0), 2**26) == (4096, 4096)
    with pytest.raises(ImageFileError, match=r"4097x4096 pixels\. The limit for WebP is 16,777,216 pixels"):
        image_size(claiming_size("WEBP", 4097, 4096), 2**26)


def test_a_limit_above_pillows_own_holds():
    assert image_size(claiming_size("PNG", 20000, 20000), 10**9) == (20000, 20000)


def test_a_side_is_bounded_too():
    with pytest.raises(ImageFileError, match="limit for a side"):
        read_image(claiming_size("PNG", 1, LIMIT), LIMIT)


def test_a_jpeg_of_endless_scans_is_refused():
    data = saved(quadrants(), "JPEG", progressive=True)
    with pytest.raises(ImageFileError, match="more than 100 scans"):
        read_image(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 100 + data[-2:], LIMIT)


@pytest.mark.parametrize(
    ("piece", "count", "cause"),
    [(b"\xff", 2**18, "too much padding"), (b"\xff\xe1\0\x08Exif\0\0", 101, "more than 100 EXIF blocks")],
)
def test_a_file_of_endless_empty_pieces_is_refused(piece, count, cause):
    data = saved(quadrants(), "JPEG")
    assert_shows(data[:2] + piece * 100 + data[2:])
    with pytest.raises(ImageFileError, match=cause):
        image_size(data[:2] + piece * count + data[2:], LIMIT)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_short_is_refused(format):
    data = saved(Image.frombytes("RGB", (48, 32), random.Random(0).randbytes(48 * 32 * 3)), format)
    for length in [*range(12, 60), *range(60, len(data) - 30, 97)]:
        with pytest.raises(ImageFileError, match="damaged or cut short"):
            read_image(data[:length], LIMIT)


def test_a_corrupt_file_gives_a_picture_of_the_headers_size_or_our_error():
    rng, refusals = random.Random(0), 0
    for data in [make()[:4096] for make in AS_SAVED.values()] * 40:
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            damaged[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            read(bytes(damaged))
        except ImageFileError:
            refusals += 1
    assert 100 < refusals < 700
