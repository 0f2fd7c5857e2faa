"""The kernel that crops, resizes, flips, rotates and warps decoded pixels into a batch."""

import triton
import triton.language as tl

from .fields import CROP_STRIDE, load_crop_field, load_crop_float, load_crop_offset


@triton.jit
def _evaluate_filter(distance: tl.tensor, IS_BICUBIC: tl.constexpr) -> tl.tensor:
    """Pillow's filters."""
    x = tl.abs(distance)
    if IS_BICUBIC:
        x = tl.minimum(x, 2.0)
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    else:
        weight = tl.maximum(1 - x, 0.0)
    return weight


@triton.jit
def _locate_taps(
    crop: tl.tensor, y: tl.tensor, x: tl.tensor, AXIS: tl.constexpr, IS_BICUBIC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the first tap, its distance in filter units, the distance step, and the tap count."""
    matrix_row = crop + 3 * AXIS
    center = load_crop_float(matrix_row, "matrix") * y + load_crop_float(matrix_row + 2, "matrix")
    center += load_crop_float(matrix_row + 1, "matrix") * x
    stretch = load_crop_float(crop + AXIS, "stretch")
    support = stretch * (2 if IS_BICUBIC else 1)
    start = load_crop_field(crop + AXIS, "source_start")
    end = load_crop_field(crop + AXIS, "source_end")
    count = tl.minimum(tl.ceil(2 * support).to(tl.int32), end - start)
    # Shifting the window into the source keeps every tap in bounds, and drops only zero weights.
    first = tl.minimum(tl.maximum(center - support + 0.5, start), end - count).to(tl.int32)
    step = 1 / stretch
    return first, (first + 0.5 - center) * step, step, count


@triton.jit
def _round_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value + 0.5, 0.0), 255.0).to(tl.int32)


@triton.jit(do_not_specialize=["first_crop", "height", "width", "channel_count", "is_warp"])
def resample_crops(
    crops: tl.tensor,
    first_crop: tl.tensor,
    pixels: tl.tensor,
    output: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    is_warp: tl.tensor,
    IS_BICUBIC: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Write channels-last uint8 frames. Unless `channel_count` is 3, a crop fills one channel.

    A resize normalizes its weights at the source's border, and a warp fades to black there.
    """
    programs_per_crop = tl.cdiv(height * width, OUTPUTS)
    crop = crops + (first_crop + tl.program_id(0) // programs_per_crop) * CROP_STRIDE
    index = tl.program_id(0) % programs_per_crop * OUTPUTS + tl.arange(0, OUTPUTS)
    y = (index.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
    x = index - y * width
    first_y, distance_y, step_y, count_y = _locate_taps(crop, y, x, 0, IS_BICUBIC)
    first_x, distance_x, step_x, count_x = _locate_taps(crop, y, x, 1, IS_BICUBIC)
    stride_y = load_crop_field(crop, "pixel_strides")
    stride_x = load_crop_field(crop + 1, "pixel_strides")
    corner = load_crop_field(crop, "pixel_origin") + first_y * stride_y + first_x * stride_x

    red = tl.zeros((OUTPUTS,), tl.float32)
    green, blue, total = red, red, red
    tap_y = count_y * 0
    while tap_y < count_y:
        weight_y = _evaluate_filter(distance_y + tap_y * step_y, IS_BICUBIC)
        tap_x = count_x * 0
        while tap_x < count_x:
            pixel = tl.load(pixels + (corner + (tap_y * stride_y + tap_x * stride_x)))
            weight = weight_y * _evaluate_filter(distance_x + tap_x * step_x, IS_BICUBIC)
            red += weight * (pixel & 255).to(tl.float32)
            green += weight * ((pixel >> 8) & 255).to(tl.float32)
            blue += weight * (pixel >> 16).to(tl.float32)
            total += weight
            tap_x += 1
        tap_y += 1

    is_visible = (y >= load_crop_field(crop, "output_start")) & (
        y < load_crop_field(crop, "output_end")
    )
    is_visible &= x >= load_crop_field(crop + 1, "output_start")
    is_visible &= x < load_crop_field(crop + 1, "output_end")
    scale = tl.where(is_visible, 1 / tl.where(is_warp != 0, 1.0, tl.maximum(total, 1e-6)), 0.0)
    target = output + load_crop_offset(crop, "output_offset") + index * channel_count
    mask = y < height
    tl.store(
        target, (_round_byte(red * scale) ^ load_crop_field(crop, "invert_mask")).to(tl.uint8), mask
    )
    if channel_count == 3:
        tl.store(target + 1, _round_byte(green * scale).to(tl.uint8), mask)
        tl.store(target + 2, _round_byte(blue * scale).to(tl.uint8), mask)
