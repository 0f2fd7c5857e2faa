"""The step format, which policies write and which the torch and Triton operations read.

A step is `STEP_WIDTH` float32 values: an operation code, then the operation's parameters.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

STEP_WIDTH = 8
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class Operation(IntEnum):
    """Operation codes, with their parameters. Never renumber them: Numba caches their values."""

    NONE = 0
    INVERT = 1
    POSTERIZE = 2  # The mask of the bits to keep.
    SOLARIZE = 3  # The lowest value to invert: an integer from 0 to 256.
    SOLARIZE_ADD = 4  # The addend for values below 128: an integer from 0 to 128.
    BRIGHTNESS = 5  # A blend factor, as for the next three. 1 is the identity.
    CONTRAST = 6
    SATURATION = 7
    SHARPNESS = 8
    HUE = 9  # The rotation, as a fraction of the hue circle.
    SHIFT_COLOR = 10  # The offsets of red, green and blue.
    AUTOCONTRAST = 11
    EQUALIZE = 12
    AFFINE = 13  # A 2×3 matrix from output pixel centers to input coordinates in [-1, 1].
    ERASE = 14  # The box's top, left, height and width, then its top and left in `Style.noise`.


class Style(NamedTuple):
    """The settings that all steps of a loader share."""

    interpolation: str
    fill: Tensor
    """The color of the pixels that a warp maps outside the input: three float32 values."""
    noise: Tensor
    """The uint8 pixels that erasing copies from: twice the height and width of an image."""
