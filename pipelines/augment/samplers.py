"""Compiled samplers for the policies. Each returns float32 steps, N × slots × `STEP_WIDTH`.

Row i uses only stream i of `counters`. Its empty slots come last, so that a batch has few distinct
pairs of slot and operation.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numba
import numpy as np

from ..crops import Size, sample_box
from ..sampling.rng import sample_integer, sample_unit
from .steps import STEP_WIDTH, Operation


class Transform(IntEnum):
    """The transforms of the AutoAugment family, by their names in torchvision and timm."""

    AutoContrast = 0
    Equalize = 1
    Posterize = 2
    Solarize = 3
    Brightness = 4
    Color = 5
    Contrast = 6
    Sharpness = 7
    Rotate = 8
    ShearX = 9
    ShearY = 10
    TranslateX = 11
    TranslateY = 12
    Invert = 13
    SolarizeAdd = 14


class Limits(NamedTuple):
    """The parameters of the transforms at strength 1."""

    shear: float
    degrees: float
    enhancement: float
    dropped_bits: float
    translation_fraction: float = 0.0
    translation_pixels: float = 0.0
    follows_timm: bool = False
    """timm translates by fractions of a pixel, and posterizes to at most 4 bits."""


RAND_AUGMENT_LIMITS = Limits(0.3, 30.0, 0.9, 4.0, translation_fraction=0.45, follows_timm=True)
TRIVIAL_AUGMENT_LIMITS = Limits(0.99, 135.0, 0.99, 6.0, translation_pixels=32.0)
AUTO_AUGMENT_LIMITS = Limits(0.3, 30.0, 0.9, 4.0, translation_fraction=150 / 331)
_TRANSFORM_COUNT = len(Transform)
_TRIVIAL_AUGMENT_TRANSFORM_COUNT = Transform.Invert.value
# The principal components of ImageNet's colors, as columns, scaled by their eigenvalues.
_COLOR_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * (0.2175, 0.0188, 0.0045)


@numba.njit(cache=True)
def _create_steps(row_count: int, slot_count: int) -> np.ndarray:
    return np.zeros((row_count, slot_count, STEP_WIDTH), np.float32)


@numba.njit(cache=True)
def _sample_normal(counters: np.ndarray, row: int) -> float:
    radius = math.sqrt(-2 * math.log1p(-sample_unit(counters, row)))
    return radius * math.cos(2 * math.pi * sample_unit(counters, row))


@numba.njit(cache=True)
def _sample_sign(counters: np.ndarray, row: int) -> int:
    return 1 if sample_unit(counters, row) < 0.5 else -1


@numba.njit(cache=True)
def _write_warp(
    step: np.ndarray, transform: int, strength: float, limits: Limits, size: Size
) -> None:
    height, width = size
    # In pixels, the output at (x, y) is the input at (ax + by + c, dx + ey + f).
    a, b, c, d, e, f = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0
    if transform == Transform.Rotate:
        angle = math.radians(strength * limits.degrees)
        a, b, d, e = math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)
        c, f = (width - a * width - b * height) / 2, (height - d * width - e * height) / 2
    elif transform == Transform.ShearX:
        b = strength * limits.shear
    elif transform == Transform.ShearY:
        d = strength * limits.shear
    else:
        extent = width if transform == Transform.TranslateX else height
        shift = strength * (limits.translation_fraction * extent + limits.translation_pixels)
        shift = shift if limits.follows_timm else np.trunc(shift)
        c, f = (shift, 0.0) if transform == Transform.TranslateX else (0.0, shift)
    step[0] = Operation.AFFINE.value
    step[1], step[2], step[3] = 2 * a / width, 2 * b / width, 2 * c / width - 1
    step[4], step[5], step[6] = 2 * d / height, 2 * e / height, 2 * f / height - 1


@numba.njit(cache=True)
def write_step(
    step: np.ndarray, transform: int, signed_strength: float, limits: Limits, size: Size
) -> None:
    """Fill a zeroed `step`. `signed_strength` is in [-1, 1]; some transforms ignore its sign."""
    strength, factor = abs(signed_strength), 1 + signed_strength * limits.enhancement
    if transform == Transform.AutoContrast:
        step[0] = Operation.AUTOCONTRAST.value
    elif transform == Transform.Equalize:
        step[0] = Operation.EQUALIZE.value
    elif transform == Transform.Invert:
        step[0] = Operation.INVERT.value
    elif transform == Transform.Posterize:
        bits = strength * limits.dropped_bits
        dropped_bits = 4 + int(bits) if limits.follows_timm else round(bits)
        step[0], step[1] = Operation.POSTERIZE.value, 256 - (1 << dropped_bits)
    elif transform == Transform.Solarize:
        step[0], step[1] = Operation.SOLARIZE.value, 256 - int(strength * 256)
    elif transform == Transform.SolarizeAdd:
        step[0], step[1] = Operation.SOLARIZE_ADD.value, int(strength * 110)
    elif transform == Transform.Brightness:
        step[0], step[1] = Operation.BRIGHTNESS.value, factor
    elif transform == Transform.Color:
        step[0], step[1] = Operation.SATURATION.value, factor
    elif transform == Transform.Contrast:
        step[0], step[1] = Operation.CONTRAST.value, factor
    elif transform == Transform.Sharpness:
        step[0], step[1] = Operation.SHARPNESS.value, factor
    else:
        _write_warp(step, transform, signed_strength, limits, size)


@numba.njit(cache=True)
def sample_rand_augment(
    counters: np.ndarray,
    size: Size,
    magnitude: float,
    magnitude_std: float,
    layer_count: int,
    probability: float,
) -> np.ndarray:
    steps = _create_steps(len(counters), layer_count)
    for row in range(len(counters)):
        slot = 0
        for _ in range(layer_count):
            if sample_unit(counters, row) < probability:
                transform = sample_integer(counters, row, _TRANSFORM_COUNT)
                level = magnitude + magnitude_std * _sample_normal(counters, row)
                strength = _sample_sign(counters, row) * min(max(level / 10, 0.0), 1.0)
                write_step(steps[row, slot], transform, strength, RAND_AUGMENT_LIMITS, size)
                slot += 1
    return steps


@numba.njit(cache=True)
def sample_trivial_augment(counters: np.ndarray, size: Size) -> np.ndarray:
    steps = _create_steps(len(counters), 1)
    for row in range(len(counters)):
        # The additional choice is the identity.
        transform = sample_integer(counters, row, _TRIVIAL_AUGMENT_TRANSFORM_COUNT + 1)
        if transform < _TRIVIAL_AUGMENT_TRANSFORM_COUNT:
            strength = _sample_sign(counters, row) * sample_integer(counters, row, 31) / 30
            write_step(steps[row, 0], transform, strength, TRIVIAL_AUGMENT_LIMITS, size)
    return steps


@numba.njit(cache=True)
def sample_auto_augment(counters: np.ndarray, size: Size, sub_policies: np.ndarray) -> np.ndarray:
    """`sub_policies[i, j]` is the transform, probability and strength of sub-policy i's step j."""
    steps = _create_steps(len(counters), sub_policies.shape[1])
    for row in range(len(counters)):
        slot = 0
        for entry in sub_policies[sample_integer(counters, row, len(sub_policies))]:
            if sample_unit(counters, row) < entry[1]:
                strength = _sample_sign(counters, row) * entry[2]
                write_step(steps[row, slot], int(entry[0]), strength, AUTO_AUGMENT_LIMITS, size)
                slot += 1
    return steps


@numba.njit(cache=True)
def sample_shuffled_steps(counters: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Sample one step per (operation, low, high) in `ranges`, uniformly, in a random order."""
    steps = _create_steps(len(counters), len(ranges))
    for row in range(len(counters)):
        for index in range(len(ranges)):
            low, high = ranges[index, 1], ranges[index, 2]
            slot = sample_integer(counters, row, index + 1)  # Inside-out Fisher-Yates shuffle.
            steps[row, index, 0], steps[row, index, 1] = steps[row, slot, 0], steps[row, slot, 1]
            steps[row, slot, 0] = ranges[index, 0]
            steps[row, slot, 1] = low + (high - low) * sample_unit(counters, row)
    return steps


@numba.njit(cache=True)
def sample_lighting(counters: np.ndarray, std: float) -> np.ndarray:
    steps = _create_steps(len(counters), 1)
    for row in range(len(counters)):
        steps[row, 0, 0] = Operation.SHIFT_COLOR.value
        for component in range(3):
            weight = 255 * std * _sample_normal(counters, row)
            for channel in range(3):
                steps[row, 0, 1 + channel] += weight * _COLOR_COMPONENTS[channel, component]
    return steps


@numba.njit(cache=True)
def sample_erasing(
    counters: np.ndarray,
    size: Size,
    probability: float,
    areas: tuple[float, float],
    ratios: tuple[float, float],
) -> np.ndarray:
    steps = _create_steps(len(counters), 1)
    for row in range(len(counters)):
        if sample_unit(counters, row) < probability:
            top, left, height, width = sample_box(counters, row, size[0], size[1], areas, ratios)
            if height:
                step = steps[row, 0]
                step[0] = Operation.ERASE.value
                step[1], step[2], step[3], step[4] = top, left, height, width
                step[5] = sample_integer(counters, row, size[0])
                step[6] = sample_integer(counters, row, size[1])
    return steps
