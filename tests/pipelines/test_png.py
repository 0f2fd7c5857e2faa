import struct
import zlib

import numpy as np
import pytest
from drawn import class_folders, encoded, epoch_of, photo, upright

from headrace.pipelines import DataError, ImageLoader
from headrace.pipelines.packing import pack_source
from headrace.pipelines.pictures import PngPicture, Scratch, open_picture

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_file(height, width, channels, stream, piece=1 << 30):
    header = struct.pack(">IIBB3x", width, height, 8, COLOUR_TYPES[channels])
    pieces = (chunk(b"IDAT", stream[at : at + piece]) for at in range(0, len(stream), piece))
    return b"".join([b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), *pieces, chunk(b"IEND", b"")])


def random_lines(height, width, channels, levels=256, seed=0):
    """Any residues make a picture, and few levels make ties between Paeth's neighbours."""
    rng = np.random.default_rng(seed)
    lines = rng.integers(0, levels, (height, 1 + width * channels), np.uint8)
    lines[:, 0] = (seed + rng.integers(0, 5, height) * np.arange(height).clip(0, 1)) % 5
    return lines


@pytest.mark.parametrize("channels", COLOUR_TYPES)
@pytest.mark.parametrize(
    ("height", "width", "levels", "piece"),
    [
        (1, 1, 256, 1),
        (40, 9, 3, 7),
        (300, 401, 256, 8192),
        (700, 300, 1, 50),
        (3, 110000, 9, 1 << 30),
    ],
)
def test_every_filter_and_corner_has_pillow_s_pixels(channels, height, width, levels, piece):
    for seed in range(5):
        stream = zlib.compress(random_lines(height, width, channels, levels, seed).tobytes(), 1)
        file = png_file(height, width, channels, stream, piece)
        picture, expected = open_picture(file), np.asarray(upright(file))
        assert isinstance(picture, PngPicture)
        for bottom, right in ((height, width), (1 + height * seed // 5, 1 + width // (seed + 2))):
            pixels = picture.decode(0, 0, bottom, right, Scratch()).data
            assert np.array_equal(pixels, expected[:bottom, :right])


def test_an_animation_gives_its_first_frame():
    file = encoded(photo(20, 30), "PNG", save_all=True, append_images=[photo(20, 30, 1)])
    assert np.array_equal(open_picture(file).decoded.pixels, photo(20, 30))


LINES = random_lines(60, 50, 3)
STREAM = zlib.compress(LINES.tobytes())
WHOLE = png_file(60, 50, 3, STREAM)
DAMAGED = {
    "truncated": WHOLE[:-3000],
    "zero-filled": WHOLE[:200] + bytes(len(WHOLE) - 200),
    "stream cut": png_file(60, 50, 3, STREAM[:300]),
    "no stream": png_file(60, 50, 3, b""),
    "too few rows": png_file(60, 50, 3, zlib.compress(LINES[:2].tobytes())),
    "not deflated": png_file(60, 50, 3, LINES.tobytes()),
    "unknown filter": png_file(60, 50, 3, zlib.compress((LINES | 8).tobytes())),
    "no width": png_file(60, 0, 3, STREAM),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_named(tmp_path, damage):
    bad = class_folders(tmp_path / "images", 3)[1]
    bad.write_bytes(DAMAGED[damage])
    with pytest.raises(DataError, match=bad.name):
        epoch_of(ImageLoader(tmp_path / "images", 3, 16, workers=0, device="cpu"))
    with pytest.raises(DataError, match=bad.name):
        pack_source(tmp_path / "images", tmp_path / "pack", workers=1)


def test_a_wrong_checksum_is_left_to_pillow():
    file = bytearray(WHOLE)
    file[-13] ^= 1
    assert np.array_equal(open_picture(bytes(file)).pixels, upright(WHOLE))
