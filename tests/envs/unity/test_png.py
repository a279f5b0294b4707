"""Compressed images, against what Pillow reads from the same file."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rltrain import EnvError
from rltrain.envs.unity import png

HEIGHT = 5
WIDTH = 7
SHAPE = (3, HEIGHT, WIDTH)
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
# Each of the five filters, on one row.
ROWS = b"".join(bytes([number]) + row.tobytes() for number, row in enumerate(NOISE))


def chunk(kind, content=b""):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def file_of(*chunks, size=(WIDTH, HEIGHT), is_interlaced=False):
    header = chunk(b"IHDR", struct.pack(">II5B", *size, 8, 2, 0, 0, is_interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND")


def saved_as(mode):
    Image.fromarray(NOISE).convert(mode).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


COMPRESSED = zlib.compress(ROWS)
PLAIN = file_of(chunk(b"IDAT", COMPRESSED))
FILES = {
    "every filter": PLAIN,
    "in pieces": file_of(chunk(b"IDAT", COMPRESSED[:9]), chunk(b"IDAT"), chunk(b"IDAT", COMPRESSED[9:])),
    "with notes": file_of(chunk(b"sRGB", b"\0"), chunk(b"tRNS", bytes(6)), chunk(b"IDAT", COMPRESSED)),
    # Any byte up to 4 can stand for a filter, so these rows suit the lengths of every pass.
    "interlaced": file_of(chunk(b"IDAT", zlib.compress(bytes(range(5)) * 40)), is_interlaced=True),
    **{mode: saved_as(mode) for mode in ("RGB", "RGBA", "L", "P", "1")},
}


@pytest.mark.parametrize("mapping", [[], [0, 1, 2]])
@pytest.mark.parametrize("name", FILES)
def test_pixels_are_those_that_pillow_reads(name, mapping):
    expected = np.asarray(Image.open(io.BytesIO(FILES[name])).convert("RGB")).transpose(2, 0, 1)
    np.testing.assert_array_equal(png.decode_all([(FILES[name], mapping)] * 2, SHAPE), [expected] * 2)


def test_a_mapping_reorders_the_colors():
    np.testing.assert_array_equal(png.decode(saved_as("RGB"), SHAPE, [2, 1, 0]), NOISE.transpose(2, 0, 1)[::-1])


def test_images_come_in_the_layout_of_a_buffer():
    assert png.decode_all([(PLAIN, [])] * 2, SHAPE).flags.c_contiguous


def test_damage_to_any_byte_is_noticed():
    for index, value in enumerate(PLAIN):
        with pytest.raises(EnvError, match="PNG file"):
            png.decode(PLAIN[:index] + bytes([value ^ 1]) + PLAIN[index + 1 :], SHAPE, [])


def test_a_cut_at_any_byte_is_noticed():
    for length in range(len(PLAIN)):
        with pytest.raises(EnvError, match=r"cut off|not a PNG file"):
            png.decode(PLAIN[:length], SHAPE, [])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (file_of(), "damaged"),
        (file_of(chunk(b"IDAT", COMPRESSED[:40])), "damaged"),
        (file_of(chunk(b"IDAT", ROWS)), "damaged"),
        (file_of(chunk(b"IDAT", zlib.compress(b"\x05" + ROWS[1:]))), "damaged"),
        (file_of(chunk(b"IDAT", COMPRESSED), size=(HEIGHT, WIDTH)), "is 5x7, but its sensor is 7x5.*same X and Z"),
        (file_of(chunk(b"IDAT", COMPRESSED), size=(2**30, 2**30)), "but its sensor is 7x5$"),
    ],
    ids=["no pixels", "too few", "not compressed", "no such filter", "on its side", "huge"],
)
def test_a_wrong_file_with_right_checksums_is_explained(file, words):
    with pytest.raises(EnvError, match=words):
        png.decode(file, SHAPE, [])
