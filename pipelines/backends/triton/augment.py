"""Applies augmentation steps to a batch on the device, with at most two launches per slot.

`prepare_step` saves what an in-place update would destroy: statistics, or a copy of the frame.
`apply_step` then updates the pixels. Each program works on one frame, so it branches uniformly.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...augment.steps import STEP_WIDTH, Operation, Style
from .augment_operations import (
    AFFINE,
    ERASE,
    LEVEL_COUNT,
    SHARPNESS,
    adjust_sharpness,
    load_rgb,
    locate_noise,
    store_statistics,
    transform_colors,
    warp_affine,
)
from .launch import choose_block_size


def _create_operation_mask(*operations: Operation) -> tl.constexpr:
    return tl.constexpr(sum(1 << operation for operation in operations))


_NEEDS_HISTOGRAM = _create_operation_mask(
    Operation.CONTRAST, Operation.AUTOCONTRAST, Operation.EQUALIZE
)
_NEEDS_COPY = _create_operation_mask(Operation.SHARPNESS, Operation.AFFINE)
_NONE = tl.constexpr(Operation.NONE.value)
_STEP_WIDTH = tl.constexpr(STEP_WIDTH)
_FILTER_RADII = {"bilinear": 1, "bicubic": 2}
_PREPARE_BLOCK_SIZE = 4096
_APPLY_BLOCK_SIZE = 1024
_BLOCKS_PER_PROGRAM = 4  # Fewer programs make empty steps cheaper.
# Without FMA contraction, products round as they do in torch. That decides the level after a
# truncation, and whether a pixel at the border of a warp is filled.
_LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# Neither sizes nor the alignment of a slice of a batch may cause a recompilation.
_BATCH_ARGUMENTS = ["pixels", "copies", "slot", "slot_count", "frames_per_sample"]


@triton.jit
def _locate_step(
    steps: tl.tensor,
    frame: tl.tensor,
    slot: tl.tensor,
    slot_count: tl.tensor,
    frames_per_sample: tl.tensor,
) -> tl.tensor:
    return steps + ((frame // frames_per_sample).to(tl.int64) * slot_count + slot) * _STEP_WIDTH


@triton.jit(do_not_specialize=[*_BATCH_ARGUMENTS, "pixel_count"])
def prepare_step(
    pixels: tl.tensor,
    copies: tl.tensor,
    statistics: tl.tensor,
    steps: tl.tensor,
    slot: tl.tensor,
    slot_count: tl.tensor,
    frames_per_sample: tl.tensor,
    pixel_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Three programs per frame: each reduces one channel, or copies a third of the bytes."""
    frame, part = tl.program_id(0) // 3, tl.program_id(0) % 3
    code = tl.load(_locate_step(steps, frame, slot, slot_count, frames_per_sample)).to(tl.int32)
    frame_offset = frame.to(tl.int64) * pixel_count * 3
    if ((1 << code) & _NEEDS_COPY) != 0:
        part_offset = frame_offset + part * pixel_count
        start = 0
        while start < pixel_count:
            indices = start + tl.arange(0, BLOCK_SIZE)
            values = tl.load(pixels + part_offset + indices, indices < pixel_count)
            tl.store(copies + part_offset + indices, values, indices < pixel_count)
            start += BLOCK_SIZE
    if ((1 << code) & _NEEDS_HISTOGRAM) != 0:
        counts = tl.zeros((LEVEL_COUNT,), tl.int32)
        start = 0
        while start < pixel_count:
            indices = start + tl.arange(0, BLOCK_SIZE)
            values = tl.load(pixels + frame_offset + part + indices * 3, indices < pixel_count, 0)
            counts += tl.histogram(values.to(tl.int32), LEVEL_COUNT)
            start += BLOCK_SIZE
        # The masked lanes of the last block were counted as zeros.
        counts -= tl.where(tl.arange(0, LEVEL_COUNT) == 0, start - pixel_count, 0)
        channel_statistics = statistics + tl.program_id(0).to(tl.int64) * LEVEL_COUNT
        store_statistics(code, counts, pixel_count, channel_statistics)


@triton.jit(do_not_specialize=[*_BATCH_ARGUMENTS, "height", "width", "noise_width"])
def apply_step(
    pixels: tl.tensor,
    copies: tl.tensor,
    statistics: tl.tensor,
    steps: tl.tensor,
    slot: tl.tensor,
    slot_count: tl.tensor,
    frames_per_sample: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    fill: tl.tensor,
    noise: tl.tensor,
    noise_width: tl.tensor,
    FILTER_RADIUS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The programs along axis 1 share a frame, and loop over its blocks of consecutive pixels."""
    frame, pixel_count = tl.program_id(0), height * width
    frame_offset = frame.to(tl.int64) * pixel_count * 3
    step = _locate_step(steps, frame, slot, slot_count, frames_per_sample)
    code, parameters = tl.load(step).to(tl.int32), step + 1
    start = tl.program_id(1) * BLOCK_SIZE
    while (code != _NONE) & (start < pixel_count):
        indices = start + tl.arange(0, BLOCK_SIZE)
        pointers, mask = pixels + frame_offset + indices * 3, indices < pixel_count
        source, x, y = copies + frame_offset, indices % width, indices // width
        if code == AFFINE:
            red, green, blue = warp_affine(
                source, x, y, height, width, parameters, fill, FILTER_RADIUS
            )
        elif code == SHARPNESS:
            red, green, blue = adjust_sharpness(source, x, y, height, width, parameters)
        elif code == ERASE:
            noise_pointers, is_inside = locate_noise(noise, x, y, noise_width, parameters)
            mask &= is_inside
            red, green, blue = load_rgb(noise_pointers, mask)
        else:
            red, green, blue = load_rgb(pointers, mask)
            frame_statistics = statistics + frame.to(tl.int64) * (3 * LEVEL_COUNT)
            red, green, blue = transform_colors(
                code, red, green, blue, parameters, frame_statistics
            )
        tl.store(pointers, red.to(tl.uint8), mask)
        tl.store(pointers + 1, green.to(tl.uint8), mask)
        tl.store(pointers + 2, blue.to(tl.uint8), mask)
        start += tl.num_programs(1) * BLOCK_SIZE


def apply_steps(pixels: Tensor, steps: Tensor, host_steps: np.ndarray, style: Style) -> Tensor:
    """Augment contiguous uint8 `pixels`, N × frames × H × W × 3, in place, and return them.

    `steps` is `Augmenter.sample_steps`'s array on the device; `host_steps`, the same array on the
    host, selects the launches. Temporary device memory is one copy of `pixels` and 3 KiB per frame.
    """
    sample_count, frames_per_sample, height, width, _ = pixels.shape
    frame_count, pixel_count = sample_count * frames_per_sample, height * width
    slot_masks = np.bitwise_or.reduce(1 << host_steps[:, :, 0].astype(np.int32), axis=0).tolist()
    needs_copies = any(mask & _NEEDS_COPY.value for mask in slot_masks)
    copies = torch.empty_like(pixels) if needs_copies else pixels
    statistics = steps.new_empty((frame_count, 3, LEVEL_COUNT.value))
    prepare_block_size = choose_block_size(_PREPARE_BLOCK_SIZE, pixel_count)
    apply_block_size = choose_block_size(_APPLY_BLOCK_SIZE, pixel_count)
    apply_grid = frame_count, triton.cdiv(pixel_count, apply_block_size * _BLOCKS_PER_PROGRAM)
    for slot, mask in enumerate(slot_masks):
        arguments = pixels, copies, statistics, steps, slot, len(slot_masks), frames_per_sample
        if mask & (_NEEDS_COPY.value | _NEEDS_HISTOGRAM.value):
            prepare_step[(frame_count * 3,)](
                *arguments, pixel_count, BLOCK_SIZE=prepare_block_size, **_LAUNCH_OPTIONS
            )
        if mask & ~(1 << Operation.NONE):
            apply_step[apply_grid](
                *arguments,
                height,
                width,
                style.fill,
                style.noise,
                style.noise.shape[1],
                FILTER_RADIUS=_FILTER_RADII[style.interpolation],
                BLOCK_SIZE=apply_block_size,
                **_LAUNCH_OPTIONS,
            )
    return pixels
