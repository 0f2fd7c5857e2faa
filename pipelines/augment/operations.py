"""The pixel operations in torch, for the CPU workers and for DALI's output.

Each takes N×H×W×3 uint8 pixels, which it may overwrite, and each image's float32 parameters, as
`Operation` lists them. None reads from the device. They follow Pillow's definitions, and are the
reference for the Triton kernels.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..device import upload
from .steps import LUMA_WEIGHTS, Operation, Style

_LUMA_WEIGHTS = np.array(LUMA_WEIGHTS, np.float32)


def _upload_scalars(parameters: np.ndarray, pixels: Tensor, dtype: type = np.float32) -> Tensor:
    """Return each image's first parameter, shaped to broadcast over the image."""
    return upload(parameters[:, 0].astype(dtype), pixels.device).view(-1, 1, 1, 1)


def _truncate_to_uint8(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)


def _repeat_along_rows(colors: Tensor, pixels: Tensor) -> Tensor:
    """Return N×3 values as N×1×3W: torch does not vectorize a broadcast over three channels."""
    return colors.repeat(1, pixels.shape[2]).unsqueeze(1)


def invert_pixels(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    return pixels.bitwise_not_()


def posterize_pixels(pixels: Tensor, masks: np.ndarray, style: Style) -> Tensor:
    return pixels.bitwise_and_(_upload_scalars(masks, pixels, np.uint8))


def solarize_pixels(pixels: Tensor, thresholds: np.ndarray, style: Style) -> Tensor:
    is_inverted = pixels >= _upload_scalars(np.minimum(thresholds, 255), pixels, np.uint8)
    inversion = _upload_scalars(255 * (thresholds <= 255), pixels, np.uint8)
    return pixels.bitwise_xor_(is_inverted.view(torch.uint8).mul_(inversion))


def add_to_dark_pixels(pixels: Tensor, addends: np.ndarray, style: Style) -> Tensor:
    is_dark = (pixels < 128).view(torch.uint8)
    return pixels.add_(is_dark.mul_(_upload_scalars(addends, pixels, np.uint8)))


def adjust_brightness(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    return _truncate_to_uint8(pixels.float().mul_(_upload_scalars(parameters, pixels)))


def adjust_contrast(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    values, factors = pixels.float(), _upload_scalars(parameters, pixels)
    mean_color = values.mean(1).mean(1)
    gray = (mean_color * upload(_LUMA_WEIGHTS, pixels.device)).sum(1).round_().view(-1, 1, 1, 1)
    return _truncate_to_uint8(values.mul_(factors).add_(gray * (1 - factors)))


def adjust_saturation(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    planes, factors = pixels.movedim(3, 1).contiguous().float(), _upload_scalars(parameters, pixels)
    weights = upload(_LUMA_WEIGHTS, pixels.device).view(3, 1, 1)
    gray = (planes * weights).sum(1, keepdim=True).round_()
    return _truncate_to_uint8(planes.mul_(factors).add_(gray.mul_(1 - factors))).movedim(1, 3)


def adjust_sharpness(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    """Blend with a 3×3 blur whose center has weight 5/13. Border pixels are unchanged."""
    values, factors = pixels.float(), _upload_scalars(parameters, pixels)
    columns = (values[:, :-2] + values[:, 1:-1]).add_(values[:, 2:])
    interior = values[:, 1:-1, 1:-1]
    blurred = (columns[:, :, :-2] + columns[:, :, 1:-1]).add_(columns[:, :, 2:])
    blurred.add_(interior, alpha=4).div_(13).round_()
    pixels[:, 1:-1, 1:-1] = _truncate_to_uint8(interior.sub_(blurred).mul_(factors).add_(blurred))
    return pixels


def rotate_hue(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    """Rotate the HSV hue. Angles are in sixths of the circle."""
    planes = pixels.movedim(3, 1).contiguous().float()
    red, green, blue = planes.split(1, dim=1)
    value = planes.amax(1, keepdim=True)
    chroma = value - planes.amin(1, keepdim=True)
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue).div_(chroma.clamp(min=1))
    phases = 6 * parameters[:, :1] + np.array((5, 3, 1), np.float32)
    angle = hue + upload(phases, pixels.device).view(-1, 3, 1, 1)
    angle -= (angle / 6).floor_().mul_(6)
    decrease = torch.minimum(angle, 4 - angle).clamp_(0, 1).mul_(chroma)
    return _truncate_to_uint8((value + 0.5) - decrease).movedim(1, 3)


def shift_color(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    offsets = _repeat_along_rows(upload(parameters[:, :3] + 0.5, pixels.device), pixels)
    return _truncate_to_uint8(pixels.flatten(2).float().add_(offsets)).view(pixels.shape)


def maximize_contrast(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    """Stretch each channel to the full range."""
    low, high = pixels.amin(1).amin(1).float(), pixels.amax(1).amax(1).float()
    is_constant = low == high
    # The extra 0.001 makes the truncated result equal that of integer division.
    scale = (255.001 / (high - low)).masked_fill_(is_constant, 1)
    low = low.masked_fill(is_constant, 0)
    rows = pixels.flatten(2).float().sub_(_repeat_along_rows(low, pixels))
    return _truncate_to_uint8(rows.mul_(_repeat_along_rows(scale, pixels))).view(pixels.shape)


def equalize_histogram(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    """Equalize each channel separately."""
    planes = pixels.movedim(3, 1).contiguous()
    levels = planes.flatten(2).long()
    ones = torch.ones((), dtype=torch.int32, device=pixels.device).expand(levels.shape)
    counts = ones.new_zeros(len(pixels), 3, 256).scatter_add_(2, levels, ones)
    brightest_count = counts.gather(2, planes.flatten(2).amax(2, keepdim=True).long())
    bin_size = (levels.shape[2] - brightest_count) // 255
    table = (counts.cumsum(2) - counts + bin_size // 2) // bin_size.clamp(min=1)
    table = torch.where(bin_size > 0, table, torch.arange(256, device=pixels.device))
    return _truncate_to_uint8(table).gather(2, levels).view(planes.shape).movedim(1, 3)


def warp_affine(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    _, height, width, _ = pixels.shape
    matrices = upload(parameters[:, :6].copy(), pixels.device).view(-1, 2, 3)
    x_steps, y_steps, origins = matrices.split(1, dim=2)
    x, y = (torch.arange(extent, device=pixels.device) + 0.5 for extent in (width, height))
    # The Triton kernel rounds in this same order, so that both fill the same border pixels.
    grid = (x_steps * x + origins).unsqueeze(2) + (y_steps * y).unsqueeze(3)
    planes = pixels.movedim(3, 1).contiguous().float()
    warped = grid_sample(
        planes, grid.movedim(1, 3).contiguous(), style.interpolation, "border", False
    )
    is_outside = (grid.abs_().amax(1, keepdim=True) > 1).float()
    warped.lerp_(style.fill.view(3, 1, 1), is_outside)
    return _truncate_to_uint8(warped.add_(0.5)).movedim(1, 3)


def erase_box(pixels: Tensor, parameters: np.ndarray, style: Style) -> Tensor:
    boxes = parameters[:, :6].astype(int).tolist()
    for image, (top, left, height, width, y, x) in zip(pixels, boxes, strict=True):
        image[top : top + height, left : left + width] = style.noise[y : y + height, x : x + width]
    return pixels


OPERATION_FUNCTIONS: dict[Operation, Callable[[Tensor, np.ndarray, Style], Tensor]] = {
    Operation.INVERT: invert_pixels,
    Operation.POSTERIZE: posterize_pixels,
    Operation.SOLARIZE: solarize_pixels,
    Operation.SOLARIZE_ADD: add_to_dark_pixels,
    Operation.BRIGHTNESS: adjust_brightness,
    Operation.CONTRAST: adjust_contrast,
    Operation.SATURATION: adjust_saturation,
    Operation.SHARPNESS: adjust_sharpness,
    Operation.HUE: rotate_hue,
    Operation.SHIFT_COLOR: shift_color,
    Operation.AUTOCONTRAST: maximize_contrast,
    Operation.EQUALIZE: equalize_histogram,
    Operation.AFFINE: warp_affine,
    Operation.ERASE: erase_box,
}
