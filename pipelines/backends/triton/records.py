"""Copies tiled records from a pack into a buffer, and verifies what it copies."""

import numba
import numpy as np

from ... import storage
from ...packs.image_headers import TILED_V2
from ...packs.reader import Pack
from .descriptors import IMAGE, IMAGES
from .heads import get_row_checksum, get_tile_lengths, parse_heads, sum_lengths

RECORD_ALIGNMENT = 2
PADDING_BYTES = 16
"""What the kernels may read beyond the last tile in a buffer."""
_UNVERIFIED = -2


def read_heads(
    pack: Pack, records: np.ndarray, buffer: np.ndarray, start: int
) -> tuple[np.ndarray, int]:
    """Read the records' heads into `buffer[start:]`. Return their descriptors and the end offset.

    A record that is not tiled, is damaged or does not fit gets height 0.
    """
    headers, extents = pack.read_image_headers(records), pack.extents[records]
    sizes = headers["head_size"].astype(np.int64)
    padded_sizes = sizes + -sizes % RECORD_ALIGNMENT
    ends = start + padded_sizes.cumsum()
    ranges = np.zeros((len(records), 4), np.int64)
    ranges[:, 0], ranges[:, 1], ranges[:, 2] = extents["offset"], sizes, ends - padded_sizes
    checksums = storage.read_ranges(pack.file, ranges, buffer)
    is_verified = pack.record_checksums is not None
    ranges[:, 1] *= checksums == headers["head_checksum"] if is_verified else checksums >= 0
    images = np.zeros(len(records), IMAGE)
    parse_heads(buffer, ranges, extents["size"].astype(np.int64), images)
    images["scan_offset"] = ranges[:, 0] + sizes  # In the file, until `read_tile_rows` moves it.
    return images, min(ends.item(-1), len(buffer))


def read_tile_rows(pack: Pack, images: np.ndarray, buffer: np.ndarray, start: int) -> int:
    """Read the tile rows of each image's region into `buffer[start:]`. Return the end offset.

    An image whose rows are damaged or do not fit gets height 0.
    """
    ranges, expected, end = _plan_reads(images, buffer, start, pack.record_checksums is not None)
    checksums = storage.read_ranges(pack.file, ranges, buffer)
    images["height"] *= (checksums == expected) | ((expected == _UNVERIFIED) & (checksums >= 0))
    return end


@numba.njit((IMAGES, numba.uint8[::1], numba.int64, numba.boolean), cache=True)
def _plan_reads(
    images: np.ndarray, buffer: np.ndarray, end: int, is_verified: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    ranges, expected = np.zeros((len(images), 4), np.int64), np.zeros(len(images), np.int64)
    for index, image in enumerate(images):
        if not (image["height"] and image["row_count"]):
            continue
        head = buffer[image["head_offset"] :]
        lengths = get_tile_lengths(head, image)
        first_row, end_row = image["first_row"], image["first_row"] + image["row_count"]
        skipped, size = sum_lengths(lengths[:first_row]), sum_lengths(lengths[first_row:end_row])
        if end + size > len(buffer):
            image["height"] = 0
            continue
        read = ranges[index]
        read[0], read[1], read[2] = image["scan_offset"] + skipped, size, end
        expected[index] = _UNVERIFIED
        if is_verified and head[0] == TILED_V2:
            read[3] = get_row_checksum(head, lengths.size, first_row)
            expected[index] = get_row_checksum(head, lengths.size, end_row)
        image["scan_offset"] = end - skipped
        end += size
    return ranges, expected, end
