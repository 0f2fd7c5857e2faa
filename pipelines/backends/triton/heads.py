"""Parses and validates the heads of tiled records, so that the kernels need not trust them."""

from typing import Any

import numba
import numpy as np

from ...jpeg import header as markers
from ...jpeg.entropy import DC_TABLE, has_short_suffixes
from ...packs.image_headers import TILED_HEADER, TILED_V1, TILED_V2
from ...pictures import MAX_PIXELS
from .descriptors import IMAGES

_HEADER_BYTES = TILED_HEADER.itemsize
_DC_TABLE = np.frombuffer(DC_TABLE, np.uint8)
_MAX_TILE_WIDTH = 32
_AC = 0x10


@numba.njit(inline="always")
def _to_int(value: Any) -> int:
    """In Numba, `int` leaves an unsigned value unsigned, so that its negation wraps around."""
    return np.int64(value)  # type: ignore[return-value]


@numba.njit(cache=True)
def sum_lengths(lengths: np.ndarray) -> int:
    total = 0
    for length in lengths.ravel():
        total += _to_int(length)
    return total


@numba.njit(cache=True)
def get_tile_lengths(head: np.ndarray, image: np.void) -> np.ndarray:
    """Return the lengths as tile rows × tiles across. `head` starts at an even address."""
    row_count = -(-image["height"] // (8 * image["luma_y"]))
    lengths = head[_HEADER_BYTES:][: 2 * row_count * image["tiles_across"]].view(np.uint16)
    return lengths.reshape(row_count, image["tiles_across"])


@numba.njit(cache=True)
def get_row_checksum(head: np.ndarray, tile_count: int, row: int) -> int:
    """Return the CRC-32 of the scan before tile row `row`, in a `TILED_V2` record."""
    if row == 0:
        return 0
    data = head[_HEADER_BYTES + 2 * tile_count + 4 * (row - 1) :]
    return (
        _to_int(data[0]) | _to_int(data[1]) << 8 | _to_int(data[2]) << 16 | _to_int(data[3]) << 24
    )


@numba.njit(cache=True)
def _read_big_endian(data: np.ndarray, offset: int) -> int:
    return _to_int(data[offset]) << 8 | _to_int(data[offset + 1])


@numba.njit(cache=True)
def _is_supported_table(table: np.ndarray, name: int) -> bool:
    if name & _AC:
        return has_short_suffixes(table[:16]) and len(table) == 16 + table[:16].sum()
    return np.array_equal(table, _DC_TABLE)


@numba.njit(cache=True)
def _parse_jpeg(head: np.ndarray, position: int, image: np.void) -> bool:
    """Set the sampling and table offsets from the segments that run from `position` to the end."""
    quantization_tables, huffman_tables = np.zeros(16, np.int64), np.zeros(32, np.int64)
    frame, scan, interval = head[:0], head[:0], 0
    while position < len(head):
        if len(scan) or position + 5 > len(head) or head[position] != 0xFF:
            return False
        marker, start = head[position + 1], position + 4
        position += 2 + _read_big_endian(head, position + 2)
        if not start < position <= len(head):
            return False
        if marker == markers.QUANTISATION_TABLES:
            while start < position and head[start] < 32:
                quantization_tables[head[start] & 15] = start
                start += 1 + (64 << _to_int(head[start] >> 4))
            if start != position:
                return False
        elif marker == markers.HUFFMAN_TABLES:
            if head[start] >= 32 or not _is_supported_table(
                head[start + 1 : position], head[start]
            ):
                return False
            huffman_tables[head[start]] = start + 1
        elif marker == markers.RESTART_INTERVAL and position == start + 2:
            interval = _read_big_endian(head, start)
        elif marker == markers.BASELINE or marker == markers.EXTENDED:
            frame = head[start:position]
        elif marker == markers.SCAN:
            scan = head[start:position]
        elif marker != markers.JFIF:
            return False

    component_count = (len(frame) - 6) // 3
    if not (
        len(frame) in (9, 15)
        and len(scan) == 4 + 2 * component_count
        and (frame[0], frame[5], scan[0]) == (8, component_count, component_count)
        and (scan[-3], scan[-2], scan[-1]) == (0, 63, 0)
        and _read_big_endian(frame, 1) == image["height"]
        and _read_big_endian(frame, 3) == image["width"]
    ):
        return False
    # A gray image is not interleaved, whatever sampling it declares.
    sampling = _to_int(frame[7]) if component_count == 3 else 0x11
    if sampling not in markers.LUMA_SAMPLINGS:
        return False
    image["luma_x"], image["luma_y"], image["mcus_per_tile"] = (
        sampling >> 4,
        sampling & 15,
        interval,
    )
    image["blocks_per_mcu"] = image["luma_x"] * image["luma_y"] + component_count - 1
    for table in range(3):
        component = min(table, component_count - 1)
        entry, selector = frame[6 + 3 * component :], scan[2 + 2 * component]
        image["quantization_tables"][table] = quantization_tables[entry[2] & 15]
        image["huffman_tables"][table] = huffman_tables[_AC | selector & 15]
        image["huffman_tables"][3] = huffman_tables[selector >> 4]
        if (
            entry[0] != scan[1 + 2 * component]
            or (component > 0 and entry[1] != 0x11)
            or not (image["quantization_tables"][table] and image["huffman_tables"][table])
            or not image["huffman_tables"][3]
        ):
            return False
    return True


@numba.njit(cache=True)
def _parse_head(head: np.ndarray, record_size: int, image: np.void) -> bool:
    if len(head) < _HEADER_BYTES:
        return False
    header = head[:_HEADER_BYTES].view(TILED_HEADER)[0]
    height, width = _to_int(header["height"]), _to_int(header["width"])
    tile_height, tile_width = _to_int(header["tile_height"]), _to_int(header["tile_width"])
    if not (
        header["kind"] in (TILED_V1, TILED_V2)
        and 1 <= header["orientation"] <= 8
        and 0 < height * width <= MAX_PIXELS
        and tile_height > 0
        and 0 < tile_width <= _MAX_TILE_WIDTH
    ):
        return False
    image["height"], image["width"], image["orientation"] = height, width, header["orientation"]
    row_count, image["tiles_across"] = -(-height // tile_height), -(-width // tile_width)
    jpeg_start = _HEADER_BYTES + 2 * row_count * image["tiles_across"]
    jpeg_start += 4 * row_count * (header["kind"] == TILED_V2)
    if not (
        jpeg_start + header["scan_offset"] == len(head)
        and _parse_jpeg(head, jpeg_start + 2, image)
        and tile_height == 8 * image["luma_y"]
        and tile_width == 8 * image["luma_x"] * image["mcus_per_tile"]
        and -(-width // (8 * image["luma_x"])) % image["mcus_per_tile"] == 0
    ):
        return False
    lengths = get_tile_lengths(head, image)
    return np.count_nonzero(lengths < 2) == 0 and len(head) + sum_lengths(lengths) == record_size


@numba.njit((numba.uint8[::1], numba.int64[:, ::1], numba.int64[::1], IMAGES), cache=True)
def parse_heads(
    buffer: np.ndarray, ranges: np.ndarray, record_sizes: np.ndarray, images: np.ndarray
) -> None:
    """Describe the heads that `ranges` were read into. An unsupported record gets height 0."""
    for index, image in enumerate(images):
        image["head_offset"] = ranges[index, 2]
        head = buffer[ranges[index, 2] :][: ranges[index, 1]]
        if not _parse_head(head, record_sizes[index], image):
            image["height"] = image["width"] = 0
