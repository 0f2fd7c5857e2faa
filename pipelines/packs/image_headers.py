"""The header of a tiled record, parsed for many records at once."""

import numpy as np

AS_IS, TILED_V1, TILED_V2 = range(3)
"""The first byte of an image record. Only `TILED_V2` has row checksums."""

TILED_HEADER = np.dtype(
    [
        ("kind", "u1"),
        ("orientation", "u1"),
        ("height", "<u2"),
        ("width", "<u2"),
        ("tile_height", "u1"),
        ("tile_width", "u1"),
        ("margin_y", "u1"),
        ("margin_x", "u1"),
        ("size_offset", "<u4"),
        ("scan_offset", "<u4"),
    ]
)
"""The first 18 bytes of a tiled record. The fields after `orientation` are those of `Tiling`."""

IMAGE_HEADER = np.dtype(
    [
        ("height", "<u2"),
        ("width", "<u2"),
        ("orientation", "u1"),
        ("kind", "u1"),
        ("head_size", "<u4"),
        ("head_checksum", "<u4"),
    ]
)
"""All zeros unless the record is a tiled JPEG. Its head is the bytes before its first tile."""


def parse_image_headers(prefixes: np.ndarray, record_sizes: np.ndarray) -> np.ndarray:
    """Convert each record's `TILED_HEADER` to an `IMAGE_HEADER` whose `head_checksum` is 0.

    Records of other types fail the validation even if they start with 1 or 2: a mask has height 0
    here, and an H.264 group has orientation 0.
    """
    kind, orientation = prefixes["kind"], prefixes["orientation"]
    height, width, tile_height, tile_width, size_offset, scan_offset = (
        prefixes[name].astype(np.int64)
        for name in ("height", "width", "tile_height", "tile_width", "size_offset", "scan_offset")
    )
    row_count = -(-height // np.maximum(tile_height, 1))
    tile_count = row_count * -(-width // np.maximum(tile_width, 1))
    head_size = (
        TILED_HEADER.itemsize + 2 * tile_count + 4 * row_count * (kind == TILED_V2) + scan_offset
    )
    is_valid = (
        ((kind == TILED_V1) | (kind == TILED_V2))
        & (orientation >= 1)
        & (orientation <= 8)
        & (tile_count * tile_height * tile_width > 0)
        & (size_offset + 4 <= scan_offset)
        & (head_size < record_sizes)
    )
    headers = np.zeros(prefixes.shape, IMAGE_HEADER)
    for name in ("height", "width", "orientation", "kind"):
        headers[name] = prefixes[name] * is_valid
    headers["head_size"] = head_size * is_valid
    return headers
