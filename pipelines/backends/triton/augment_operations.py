"""The Triton counterparts of `augment.operations`, as device functions on a block of pixels.

Pixels are three int32 tensors with values from 0 to 255. `parameters` points at a step's first
parameter. Floating-point expressions keep the order of the torch version, because a different
rounding before a truncation changes the result by a level.
"""

import triton
import triton.language as tl

from ...augment import steps
from ...augment.steps import Operation

INVERT = tl.constexpr(Operation.INVERT.value)
POSTERIZE = tl.constexpr(Operation.POSTERIZE.value)
SOLARIZE = tl.constexpr(Operation.SOLARIZE.value)
SOLARIZE_ADD = tl.constexpr(Operation.SOLARIZE_ADD.value)
BRIGHTNESS = tl.constexpr(Operation.BRIGHTNESS.value)
CONTRAST = tl.constexpr(Operation.CONTRAST.value)
SATURATION = tl.constexpr(Operation.SATURATION.value)
SHARPNESS = tl.constexpr(Operation.SHARPNESS.value)
HUE = tl.constexpr(Operation.HUE.value)
SHIFT_COLOR = tl.constexpr(Operation.SHIFT_COLOR.value)
AUTOCONTRAST = tl.constexpr(Operation.AUTOCONTRAST.value)
EQUALIZE = tl.constexpr(Operation.EQUALIZE.value)
AFFINE = tl.constexpr(Operation.AFFINE.value)
ERASE = tl.constexpr(Operation.ERASE.value)
LEVEL_COUNT = tl.constexpr(256)
_RED_LUMA, _GREEN_LUMA, _BLUE_LUMA = map(tl.constexpr, steps.LUMA_WEIGHTS)


@triton.jit
def load_rgb(pointers: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    red = tl.load(pointers, mask, 0).to(tl.int32)
    green = tl.load(pointers + 1, mask, 0).to(tl.int32)
    blue = tl.load(pointers + 2, mask, 0).to(tl.int32)
    return red, green, blue


@triton.jit
def _load_integer(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _clamp_values(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, low), high)


@triton.jit
def _truncate_to_level(values: tl.tensor) -> tl.tensor:
    return _clamp_values(values, 0.0, 255.0).to(tl.int32)


@triton.jit
def _compute_gray(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    luma = red * _RED_LUMA + green * _GREEN_LUMA + blue * _BLUE_LUMA
    # float32 has no fraction bits from 2^23, so this rounds half to even, as `torch.round` does.
    return (luma + 8388608.0) - 8388608.0


@triton.jit
def _blend_with_gray(values: tl.tensor, gray: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return _truncate_to_level(values * factor + gray * (1 - factor))


@triton.jit
def store_statistics(
    code: tl.tensor, counts: tl.tensor, pixel_count: tl.tensor, statistics: tl.tensor
) -> None:
    """Reduce one channel's histogram to its mean for CONTRAST, or else to a lookup table."""
    levels = tl.arange(0, LEVEL_COUNT)
    if code == CONTRAST:
        tl.store(statistics, tl.sum(counts.to(tl.int64) * levels).to(tl.float32) / pixel_count)
    else:
        high = tl.max(tl.where(counts > 0, levels, 0))
        if code == EQUALIZE:
            divisor = tl.sum(tl.where(levels < high, counts, 0)) // 255
            dividends = tl.cumsum(counts, 0) - counts + divisor // 2
        else:
            low = tl.min(tl.where(counts > 0, levels, 255))
            divisor = high - low
            dividends = (levels - low) * 255
        table = tl.where(divisor > 0, dividends // tl.maximum(divisor, 1), levels)
        tl.store(statistics + levels, _clamp_values(table, 0, 255).to(tl.float32))


@triton.jit
def _transform_channel(
    code: tl.tensor,
    values: tl.tensor,
    parameters: tl.tensor,
    statistics: tl.tensor,
    CHANNEL: tl.constexpr,
) -> tl.tensor:
    if code == INVERT:
        values = 255 - values
    elif code == POSTERIZE:
        values = values & _load_integer(parameters)
    elif code == SOLARIZE:
        values = tl.where(values >= _load_integer(parameters), 255 - values, values)
    elif code == SOLARIZE_ADD:
        values = tl.where(values < 128, values + _load_integer(parameters), values)
    elif code == BRIGHTNESS:
        values = _truncate_to_level(values * tl.load(parameters))
    elif code == CONTRAST:
        red_mean, green_mean = tl.load(statistics), tl.load(statistics + LEVEL_COUNT)
        gray = _compute_gray(red_mean, green_mean, tl.load(statistics + 2 * LEVEL_COUNT))
        values = _blend_with_gray(values, gray, tl.load(parameters))
    elif code == SHIFT_COLOR:
        values = _truncate_to_level(values + (tl.load(parameters + CHANNEL) + 0.5))
    elif (code == AUTOCONTRAST) | (code == EQUALIZE):
        values = _load_integer(statistics + CHANNEL * LEVEL_COUNT + values)
    return values


@triton.jit
def _convert_hue_to_channel(angle: tl.tensor, value: tl.tensor, chroma: tl.tensor) -> tl.tensor:
    angle -= tl.floor(angle / 6) * 6
    decrease = _clamp_values(tl.minimum(angle, 4 - angle), 0.0, 1.0) * chroma
    return _truncate_to_level((value + 0.5) - decrease)


@triton.jit
def _rotate_hue(
    red: tl.tensor, green: tl.tensor, blue: tl.tensor, rotation: tl.tensor
) -> tuple[tl.tensor, ...]:
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    hue = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(value == red, green - blue, hue) / tl.maximum(chroma, 1)
    return (
        _convert_hue_to_channel(hue + (6 * rotation + 5), value, chroma),
        _convert_hue_to_channel(hue + (6 * rotation + 3), value, chroma),
        _convert_hue_to_channel(hue + (6 * rotation + 1), value, chroma),
    )


@triton.jit
def transform_colors(
    code: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    parameters: tl.tensor,
    statistics: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Apply an operation whose output pixel depends only on the same input pixel."""
    if code == SATURATION:
        gray, factor = _compute_gray(red, green, blue), tl.load(parameters)
        red = _blend_with_gray(red, gray, factor)
        green = _blend_with_gray(green, gray, factor)
        blue = _blend_with_gray(blue, gray, factor)
    elif code == HUE:
        red, green, blue = _rotate_hue(red, green, blue, tl.load(parameters))
    else:
        red = _transform_channel(code, red, parameters, statistics, 0)
        green = _transform_channel(code, green, parameters, statistics, 1)
        blue = _transform_channel(code, blue, parameters, statistics, 2)
    return red, green, blue


@triton.jit
def _sharpen_channel(
    pointers: tl.tensor,
    mask: tl.tensor,
    is_interior: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
) -> tl.tensor:
    center = tl.load(pointers, mask, 0).to(tl.int32)
    total = 4 * center
    for row in tl.static_range(-1, 2):
        row_pointers = pointers + width * (3 * row)
        for column in tl.static_range(-1, 2):
            total += tl.load(row_pointers + 3 * column, is_interior, 0).to(tl.int32)
    blurred = tl.where(is_interior, (total + 6) // 13, center)
    return _truncate_to_level((center - blurred) * factor + blurred)


@triton.jit
def adjust_sharpness(
    source: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parameters: tl.tensor,
) -> tuple[tl.tensor, ...]:
    pointers, factor = source + (y * width + x) * 3, tl.load(parameters)
    is_interior = (x > 0) & (x < width - 1) & (y > 0) & (y < height - 1)
    return (
        _sharpen_channel(pointers, y < height, is_interior, width, factor),
        _sharpen_channel(pointers + 1, y < height, is_interior, width, factor),
        _sharpen_channel(pointers + 2, y < height, is_interior, width, factor),
    )


@triton.jit
def _map_coordinate(
    matrix_row: tl.tensor, x: tl.tensor, y: tl.tensor, extent: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return one input coordinate in pixels, and whether it is inside the input."""
    normalized = tl.load(matrix_row) * (x + 0.5) + tl.load(matrix_row + 2)
    normalized += tl.load(matrix_row + 1) * (y + 0.5)
    return (normalized + 1) * (extent * 0.5) - 0.5, tl.abs(normalized) <= 1


@triton.jit
def _compute_tap(
    coordinate: tl.tensor, tap: tl.tensor, extent: tl.tensor, RADIUS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index, clamped to the border, and the weight of one of 2 × RADIUS filter taps."""
    position = tl.floor(coordinate) + (tap + 1 - RADIUS)
    distance = tl.abs(coordinate - position)
    if RADIUS == 1:
        weight = 1 - distance
    else:  # Keys' cubic filter with a = -0.75, as in `grid_sample`.
        inner = (1.25 * distance - 2.25) * distance * distance + 1
        outer = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
        weight = tl.where(distance <= 1, inner, outer)
    return _clamp_values(position.to(tl.int32), 0, extent - 1), weight


@triton.jit
def warp_affine(
    source: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parameters: tl.tensor,
    fill: tl.tensor,
    FILTER_RADIUS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    source_x, is_x_inside = _map_coordinate(parameters, x, y, width)
    source_y, is_y_inside = _map_coordinate(parameters + 3, x, y, height)
    red = tl.zeros_like(source_x)
    green, blue = red, red
    row_tap = 0
    while row_tap < 2 * FILTER_RADIUS:  # Not unrolled, to limit register use.
        row, row_weight = _compute_tap(source_y, row_tap, height, FILTER_RADIUS)
        for column_tap in tl.static_range(2 * FILTER_RADIUS):
            column, column_weight = _compute_tap(source_x, column_tap, width, FILTER_RADIUS)
            pointers, weight = source + (row * width + column) * 3, row_weight * column_weight
            red = tl.fma(weight, tl.load(pointers).to(tl.float32), red)
            green = tl.fma(weight, tl.load(pointers + 1).to(tl.float32), green)
            blue = tl.fma(weight, tl.load(pointers + 2).to(tl.float32), blue)
        row_tap += 1
    is_inside = is_x_inside & is_y_inside
    return (
        _truncate_to_level(tl.where(is_inside, red, tl.load(fill)) + 0.5),
        _truncate_to_level(tl.where(is_inside, green, tl.load(fill + 1)) + 0.5),
        _truncate_to_level(tl.where(is_inside, blue, tl.load(fill + 2)) + 0.5),
    )


@triton.jit
def locate_noise(
    noise: tl.tensor, x: tl.tensor, y: tl.tensor, noise_width: tl.tensor, parameters: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the noise for ERASE, and whether each pixel is inside the box."""
    box_y, box_x = y - _load_integer(parameters), x - _load_integer(parameters + 1)
    is_inside = (box_y >= 0) & (box_y < _load_integer(parameters + 2))
    is_inside &= (box_x >= 0) & (box_x < _load_integer(parameters + 3))
    noise_y, noise_x = box_y + _load_integer(parameters + 4), box_x + _load_integer(parameters + 5)
    return noise + (noise_y.to(tl.int64) * noise_width + noise_x) * 3, is_inside
