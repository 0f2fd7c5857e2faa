"""The tables that the host writes and the kernels read. Every field has 8 bytes."""

import numba
import numpy as np

LOOKUP_SIZE = 2048
"""Entries of one Huffman lookup table."""
HUFFMAN_TABLE_COUNT = 4
"""One AC table per component, then the DC table that all components share."""

IMAGE = np.dtype(
    [
        # Offsets in the record buffer. Only the tile rows under the region need to be there.
        ("head_offset", "<i8"),
        ("scan_offset", "<i8"),
        # From the record's head. Table offsets are relative to `head_offset`.
        ("height", "<i8"),
        ("width", "<i8"),
        ("orientation", "<i8"),
        ("luma_x", "<i8"),
        ("luma_y", "<i8"),
        ("blocks_per_mcu", "<i8"),
        ("mcus_per_tile", "<i8"),
        ("tiles_across", "<i8"),
        ("quantization_tables", "<i8", 3),
        ("huffman_tables", "<i8", HUFFMAN_TABLE_COUNT),
        # The region that the crops read, in stored pixels and then in tiles.
        ("top", "<i8"),
        ("left", "<i8"),
        ("region_height", "<i8"),
        ("region_width", "<i8"),
        ("first_row", "<i8"),
        ("first_column", "<i8"),
        ("row_count", "<i8"),
        ("column_count", "<i8"),
        # Its first element in each scratch buffer.
        ("tile_start", "<i8"),
        ("block_start", "<i8"),
        ("pixel_start", "<i8"),
    ]
)
"""One tiled JPEG to decode. `luma_x` and `luma_y` count the luma blocks across and down an MCU."""

CROP = np.dtype(
    [
        ("image", "<i8"),
        ("output_offset", "<i8"),
        ("invert_mask", "<i8"),
        # The index of upright pixel (y, x) in the pixel buffer is an affine function of y and x.
        ("pixel_origin", "<i8"),
        ("pixel_strides", "<i8", 2),
        # Pairs are (y, x). Taps lie in [source_start, source_end), in upright pixels.
        ("source_start", "<i8", 2),
        ("source_end", "<i8", 2),
        # Outputs outside [output_start, output_end) are black.
        ("output_start", "<i8", 2),
        ("output_end", "<i8", 2),
        # Maps an output's (y, x, 1) to the filter's center in the source.
        ("matrix", "<f8", (2, 3)),
        # The factor by which the filter is widened, for antialiasing.
        ("stretch", "<f8", 2),
    ]
)
"""One output frame, resampled from an image."""

GROUP = np.dtype(
    [
        (name, "<i8")
        for name in (
            *("first_image", "image_count", "first_crop", "crop_count"),
            *("tile_count", "block_count", "pixel_count"),
        )
    ]
)
"""Consecutive images that fit in the scratch memory together, and their crops."""

IMAGES, CROPS, GROUPS = (numba.from_dtype(dtype)[::1] for dtype in (IMAGE, CROP, GROUP))
"""The Numba types of the tables."""
