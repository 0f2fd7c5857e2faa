"""Turns crop geometry into descriptors: what to decode, where to store it, and how to resample."""

import math

import numba
import numpy as np
from numba.extending import register_jitable

from ...crops import LENGTH, MIRRORED, OFFSET, RESIZED, SIZE, START
from ...jpeg.header import CHROMA_REACH
from ...render import COLUMNS_REVERSED, ROWS_REVERSED
from .descriptors import CROP, CROPS, GROUPS, HUFFMAN_TABLE_COUNT, IMAGES, LOOKUP_SIZE

_INDICES = numba.int64[:, ::1]


@register_jitable
def count_scratch_bytes(
    image_count: int, tile_count: int, block_count: int, pixel_count: int
) -> tuple[int, ...]:
    """Return the bytes of lookup tables, quantization tables, tiles, coefficients, samples, RGB."""
    return (
        image_count * HUFFMAN_TABLE_COUNT * LOOKUP_SIZE * 2,
        image_count * 3 * 64 * 2,
        tile_count * 16,
        block_count * 64 * 2,
        block_count * 64,
        pixel_count * 4,
    )


@numba.njit((IMAGES, _INDICES), cache=True)
def get_upright_sizes(images: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """Return each sample's height and width, or zeros unless its images are supported and equal."""
    sizes = np.zeros((len(image_indices), 2), np.int64)
    for row, indices in enumerate(image_indices):
        for frame, index in enumerate(indices):
            height, width = images[index]["height"], images[index]["width"]
            if images[index]["orientation"] > 4:
                height, width = width, height
            if height * width == 0 or (frame and (height, width) != (sizes[row, 0], sizes[row, 1])):
                sizes[row] = 0
                break
            sizes[row, 0], sizes[row, 1] = height, width
    return sizes


@numba.njit(cache=True)
def _set_source_range(crop: np.void, axis: int, start: int, end: int, radius: int) -> None:
    """Bound the taps of the visible outputs, within [start, end). The range is never empty."""
    matrix, reach = crop["matrix"][axis], radius * crop["stretch"][axis]
    low = high = matrix[2]
    for output_axis in range(2):
        first = matrix[output_axis] * crop["output_start"][output_axis]
        last = matrix[output_axis] * (crop["output_end"][output_axis] - 1)
        low, high = low + min(first, last), high + max(first, last)
    first_tap = min(max(math.floor(low - reach), start), end - 1)
    crop["source_start"][axis] = first_tap
    crop["source_end"][axis] = max(min(math.ceil(high + reach), end), first_tap + 1)


@numba.njit((numba.int64[:, :, ::1], _INDICES, SIZE, numba.boolean), cache=True)
def describe_resizes(
    axes: np.ndarray, source_sizes: np.ndarray, size: tuple[int, int], is_bicubic: bool
) -> np.ndarray:
    """Return one CROP per sample, from an array of crops."""
    crops = np.zeros(len(axes), CROP)
    for row, crop in enumerate(crops):
        for axis in range(2):
            fields = axes[row, axis]
            scale, offset = fields[LENGTH] / fields[RESIZED], fields[OFFSET]
            first, end = max(-offset, 0), min(fields[RESIZED] - offset, size[axis])
            step, origin = scale, fields[START] + (offset + 0.5) * scale
            if fields[MIRRORED]:
                step, origin = -scale, origin + (size[axis] - 1) * scale
                first, end = size[axis] - end, size[axis] - first
            crop["matrix"][axis, axis], crop["matrix"][axis, 2] = step, origin
            crop["output_start"][axis], crop["output_end"][axis] = first, end
            crop["stretch"][axis] = max(scale, 1.0)
        for axis in range(2):
            start = max(axes[row, axis, START], 0)
            end = min(start + axes[row, axis, LENGTH], source_sizes[row, axis])
            _set_source_range(crop, axis, min(start, end - 1), end, 2 if is_bicubic else 1)
    return crops


@numba.njit((numba.float64[:, :, ::1], _INDICES, SIZE), cache=True)
def describe_warps(
    warps: np.ndarray, source_sizes: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Return one CROP per sample, from maps between pixel centers in (x, y) order."""
    crops = np.zeros(len(warps), CROP)
    for row, crop in enumerate(crops):
        crop["output_end"][0], crop["output_end"][1] = size
        for axis in range(2):
            per_x, per_y, origin = warps[row, 1 - axis]
            matrix = crop["matrix"][axis]
            matrix[0], matrix[1], matrix[2], crop["stretch"][axis] = per_y, per_x, origin + 0.5, 1
            _set_source_range(crop, axis, 0, source_sizes[row, axis], 1)
    return crops


@numba.njit(cache=True)
def _get_stored_axis(image: np.void, axis: int) -> tuple[int, int, bool]:
    """For an upright axis, return the stored axis, its extent, and whether it is reversed."""
    orientation = image["orientation"]
    stored_axis = 1 - axis if orientation > 4 else axis
    is_reversed = orientation in (COLUMNS_REVERSED if axis else ROWS_REVERSED)
    return stored_axis, image["width"] if stored_axis else image["height"], is_reversed


@numba.njit(cache=True)
def _set_region(image: np.void, top: int, left: int, bottom: int, right: int) -> None:
    image["top"], image["region_height"] = top, bottom - top
    image["left"], image["region_width"] = left, right - left
    tile_height, tile_width = 8 * image["luma_y"], 8 * image["luma_x"] * image["mcus_per_tile"]
    margin_y, margin_x = CHROMA_REACH * (image["luma_y"] > 1), CHROMA_REACH * (image["luma_x"] > 1)
    image["first_row"] = max(top - margin_y, 0) // tile_height
    image["first_column"] = max(left - margin_x, 0) // tile_width
    end_row = -(-min(bottom + margin_y, image["height"]) // tile_height)
    end_column = -(-min(right + margin_x, image["width"]) // tile_width)
    image["row_count"] = end_row - image["first_row"]
    image["column_count"] = end_column - image["first_column"]


@numba.njit(cache=True)
def _count_elements(image: np.void) -> tuple[int, int, int]:
    tile_count = image["row_count"] * image["column_count"]
    block_count = tile_count * image["mcus_per_tile"] * image["blocks_per_mcu"]
    return tile_count, block_count, image["region_height"] * image["region_width"]


@numba.njit((IMAGES, _INDICES, CROPS, numba.int64), cache=True)
def set_regions(
    images: np.ndarray, image_indices: np.ndarray, crops: np.ndarray, scratch_limit: int
) -> None:
    """Set each image's region to the union of its crops, so that it is decoded once.

    An image that needs more than `scratch_limit` bytes gets height 0.
    """
    starts, ends = np.full((len(images), 2), 1 << 16), np.zeros((len(images), 2), np.int64)
    for row, crop in enumerate(crops):
        for index in image_indices[row]:
            for axis in range(2):
                stored_axis, extent, is_reversed = _get_stored_axis(images[index], axis)
                start, end = crop["source_start"][axis], crop["source_end"][axis]
                if is_reversed:
                    start, end = extent - end, extent - start
                starts[index, stored_axis] = min(starts[index, stored_axis], start)
                ends[index, stored_axis] = max(ends[index, stored_axis], end)
    for index, image in enumerate(images):
        image["row_count"] = 0
        if ends[index, 0]:
            _set_region(image, starts[index, 0], starts[index, 1], ends[index, 0], ends[index, 1])
            if sum(count_scratch_bytes(1, *_count_elements(image))) > scratch_limit:
                image["height"] = 0


@numba.njit(cache=True)
def _set_pixel_addressing(crop: np.void, image: np.void) -> None:
    origin = image["pixel_start"] - image["top"] * image["region_width"] - image["left"]
    for axis in range(2):
        stored_axis, extent, is_reversed = _get_stored_axis(image, axis)
        stride = 1 if stored_axis else image["region_width"]
        origin += (extent - 1) * stride * is_reversed
        crop["pixel_strides"][axis] = -stride if is_reversed else stride
    crop["pixel_origin"] = origin


@numba.njit((IMAGES, _INDICES, CROPS, *[numba.int64] * 3, IMAGES, CROPS, GROUPS), cache=True)
def write_tables(
    images: np.ndarray,
    image_indices: np.ndarray,
    crops: np.ndarray,
    frame_bytes: int,
    images_per_frame: int,
    scratch_limit: int,
    image_table: np.ndarray,
    crop_table: np.ndarray,
    group_table: np.ndarray,
) -> int:
    """Write the images that have crops, one crop per use, and their groups. Return the group count.

    `crops` has one entry per row of `image_indices`, with the sample's own `output_offset`.
    """
    uses = np.argsort(image_indices.ravel(), kind="mergesort")
    group_count = image_count = 0
    previous_index = -1
    for crop_index, use in enumerate(uses):
        row, part = divmod(use, image_indices.shape[1])
        if image_indices[row, part] != previous_index:
            previous_index = image_indices[row, part]
            image_table[image_count] = images[previous_index]
            image = image_table[image_count]
            tiles, blocks, pixels = _count_elements(image)
            group = group_table[max(group_count - 1, 0)]
            scratch_bytes = count_scratch_bytes(
                group["image_count"] + 1,
                group["tile_count"] + tiles,
                group["block_count"] + blocks,
                group["pixel_count"] + pixels,
            )
            if group_count == 0 or sum(scratch_bytes) > scratch_limit:
                group, group_count = group_table[group_count], group_count + 1
                group["first_image"], group["first_crop"] = image_count, crop_index
                group["image_count"] = group["crop_count"] = 0
                group["tile_count"] = group["block_count"] = group["pixel_count"] = 0
            image["tile_start"], image["block_start"] = group["tile_count"], group["block_count"]
            image["pixel_start"] = group["pixel_count"]
            group["image_count"] += 1
            group["tile_count"] += tiles
            group["block_count"] += blocks
            group["pixel_count"] += pixels
            image_count += 1
        crop_table[crop_index] = crops[row]
        crop = crop_table[crop_index]
        frame, channel = divmod(part, images_per_frame)
        crop["image"] = image_count - 1
        crop["output_offset"] += frame * frame_bytes + channel
        # Mirroring reverses the x component of optical flow, which the even channels hold.
        is_inverted = images_per_frame > 1 and channel % 2 == 0 and crop["matrix"][1, 1] < 0
        crop["invert_mask"] = 0xFF * is_inverted
        _set_pixel_addressing(crop, image_table[image_count - 1])
        group_table[group_count - 1]["crop_count"] += 1
    return group_count
