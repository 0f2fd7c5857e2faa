import io
import struct
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
from drawn import encoded, photo, upright
from jpeg_checks import assert_crops_equal_pillow
from PIL import Image

from headrace.pipelines.jpeg import header as markers
from headrace.pipelines.jpeg.coefficients import MAX_SCAN_COUNT, read_coefficients
from headrace.pipelines.jpeg.entropy import DC_TABLE, has_short_suffixes
from headrace.pipelines.jpeg.header import encode_segment, read_header
from headrace.pipelines.jpeg.tiler import tile
from headrace.pipelines.jpeg.transcode import transcode_to_baseline
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_file
from headrace.pipelines.packs.options import PackOptions

FIXTURE_DIRECTORY = Path(__file__).with_name("jpeg_scans")
# Each symbol is its own 9-bit code, which has 8 bits after the first zero.
NINE_BIT_TABLE = bytes([0] * 8 + [255] + [0] * 7 + list(range(255)))
ZERO_DC, END_OF_BLOCK = "00", "0" * 9


def build_gray_block(frame_marker, scans):
    """Return an 8 x 8 JPEG. Each scan is (Ss, Se, Ah << 4 | Al, its bits as a string)."""
    file = b"\xff\xd8" + encode_segment(markers.QUANTISATION_TABLES, b"\0" + b"\x10" * 64)
    file += encode_segment(frame_marker, struct.pack(">BHHB3B", 8, 8, 8, 1, 1, 0x11, 0))
    file += encode_segment(markers.HUFFMAN_TABLES, b"\0" + DC_TABLE + b"\x10" + NINE_BIT_TABLE)
    for *parameters, bits in scans:
        bits += "1" * (-len(bits) % 8)
        file += encode_segment(markers.SCAN, bytes([1, 1, 0, *parameters]))
        file += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return file + b"\xff\xd9"


def assert_tiled_losslessly(file):
    """Also check the layout that the GPU decoder requires, and return the tiled file's header."""
    assert_crops_equal_pillow(file, Random(0), crops=4)
    header = read_header(tile(file, read_header(file)).data.tobytes())
    assert header.sequential
    for body in header.bodies(markers.HUFFMAN_TABLES):
        assert len(body) == 17 + sum(body[1:17])
        assert has_short_suffixes(np.frombuffer(body[1:17], np.uint8))
        assert body[0] & markers.AC_TABLE_FLAG or body[1:] == DC_TABLE
    return header


@pytest.mark.parametrize("seed", range(4))
def test_progressive_crops_equal_pillow(seed):
    rng = Random(seed)
    for _ in range(20):
        image = photo(rng.randint(1, 130), rng.randint(1, 130), rng.randrange(1000))
        file = encoded(
            image.convert(rng.choice(["RGB", "RGB", "RGB", "L"])),
            progressive=True,
            quality=rng.choice([5, 50, 90, 100]),
            subsampling=rng.randrange(3),
            restart_marker_blocks=rng.choice([0, 0, 1, 5]),
        )
        assert_tiled_losslessly(file)


@pytest.mark.parametrize("path", sorted(FIXTURE_DIRECTORY.glob("*.jpg")), ids=lambda p: p.stem)
def test_custom_scan_scripts_equal_pillow(path):
    assert_tiled_losslessly(path.read_bytes())


def test_end_of_band_runs_longer_than_the_maximum_are_decoded():
    file = encoded(Image.new("L", (1600, 1600), 90), progressive=True)
    assert_tiled_losslessly(file)


def test_16_bit_quantization_tables_use_the_extended_frame():
    tables = [list(range(1, 64 * 5, 5)), [7] * 64]
    header = assert_tiled_losslessly(encoded(photo(40, 50), progressive=True, qtables=tables))
    assert header.bodies(markers.EXTENDED)
    assert [len(body) for body in header.bodies(markers.QUANTISATION_TABLES)] == [129, 65]


@pytest.mark.parametrize(("name", "table_count"), [("sequential_2x2", 3), ("progressive_1x1", 2)])
def test_a_component_keeps_the_quantization_table_of_its_first_scan(name, table_count):
    start, scan_marker, last_scan = (
        (FIXTURE_DIRECTORY / f"{name}.jpg").read_bytes().rpartition(b"\xff\xda")
    )
    redefinition = encode_segment(markers.QUANTISATION_TABLES, b"\1" + b"\3" * 64)
    header = assert_tiled_losslessly(start + redefinition + scan_marker + last_scan)
    assert len(header.bodies(markers.QUANTISATION_TABLES)) == table_count


def test_fill_bytes_comments_and_trailing_data_are_skipped():
    file = encoded(photo(40, 50), progressive=True, restart_marker_blocks=2)
    file = file[:-2].replace(b"\xff\xd1", b"\xff\xff\xd1")
    comment = encode_segment(markers.COMMENT, b"\xff\xda")
    assert_tiled_losslessly(file + b"\xff" + comment + b"\xff\xd9" + encoded(photo(8, 8)))


def test_orientation_is_preserved():
    exif = Image.Exif()
    exif[0x112] = 6
    file = encoded(photo(50, 70), progressive=True, exif=exif)
    record, counts = ImageEncoder(PackOptions()).encode(file)
    assert counts["tiled"] and upright(record_file(record)).tobytes() == upright(file).tobytes()


def test_output_is_as_small_as_optimized_baseline():
    files = [
        encoded(photo(200, 200), quality=90, **{mode: True}) for mode in ("progressive", "optimize")
    ]
    actual, expected = (len(tile(file, read_header(file)).data) for file in files)
    assert actual <= 1.005 * expected


def test_baseline_with_long_code_suffixes_is_transcoded():
    bits = ZERO_DC + f"{0x13:09b}101" + f"{0xF0:09b}" + f"{0x22:09b}01" + END_OF_BLOCK
    assert_tiled_losslessly(build_gray_block(markers.BASELINE, [(0, 63, 0, bits)]))


def test_incomplete_progression_is_stored_unchanged():
    file = encoded(photo(64, 64), progressive=True)
    # libjpeg smooths the blocks of a file that has only its DC scan.
    file = b"\xff\xda".join(file.split(b"\xff\xda")[:2]) + b"\xff\xd9"
    Image.open(io.BytesIO(file)).load()
    record, counts = ImageEncoder(PackOptions()).encode(file)
    assert not counts["tiled"] and record_file(record) == file


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        ((1, 64, 0, END_OF_BLOCK), "invalid scan parameters"),
        ((1, 63, 14, END_OF_BLOCK), "invalid scan parameters"),
        ((0, 0, 0, ZERO_DC), "repeats or skips bits"),
        ((1, 63, 0x10, END_OF_BLOCK), "repeats or skips bits"),
        ((1, 63, 0, "1" * 16), "invalid AC code"),
        ((1, 63, 0, "0"), "ends before the last block"),
        ((60, 63, 0, f"{0x41:09b}1"), "exceeds band_end"),
        # -4 << 13 is the minimum of int16, whose absolute value overflows.
        ((1, 1, 13, f"{0x03:09b}011"), "exceeds 10 bits"),
    ],
)
def test_invalid_scan_is_rejected(scan, message):
    file = build_gray_block(markers.PROGRESSIVE, [(0, 0, 0, ZERO_DC), scan])
    with pytest.raises(ValueError, match=message):
        transcode_to_baseline(file, read_header(file))
    assert tile(file, read_header(file)) is None


def test_scan_count_is_limited():
    scans = [(0, 0, 0, ZERO_DC)]
    for shifts in (0x04, 0x43, 0x32, 0x21, 0x10):
        scans += [(index, index, shifts, END_OF_BLOCK) for index in range(1, 64)]
    file = build_gray_block(markers.PROGRESSIVE, scans[:MAX_SCAN_COUNT])
    assert tile(file, read_header(file))
    file = build_gray_block(markers.PROGRESSIVE, scans[: MAX_SCAN_COUNT + 1])
    with pytest.raises(ValueError, match="MAX_SCAN_COUNT"):
        read_coefficients(file, read_header(file))


def test_declared_size_is_checked_against_file_size():
    file = bytearray(encoded(photo(16, 16), progressive=True))
    struct.pack_into(">HH", file, read_header(bytes(file)).size_offset, 65535, 65535)
    with pytest.raises(ValueError, match="cannot hold 65535 x 65535"):
        read_coefficients(bytes(file), read_header(bytes(file)))


def test_loaders_do_not_import_the_transcoder():
    code = (
        "from headrace.pipelines import ImageLoader, VideoLoader; import sys; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "headrace.pipelines.jpeg.transcode" not in modules
