"""Access to the descriptor tables from a kernel, by field name."""

import numpy as np
import triton
import triton.language as tl

from .descriptors import CROP, IMAGE


def _get_word_names(dtype: np.dtype) -> tuple[str, ...]:
    return tuple(name for name in dtype.names or () for _ in range(dtype[name].itemsize // 8))


# Constexpr globals are part of Triton's cache key, so a new layout recompiles the kernels.
_IMAGE_WORDS, _CROP_WORDS = (tl.constexpr(_get_word_names(dtype)) for dtype in (IMAGE, CROP))
IMAGE_STRIDE, CROP_STRIDE = (tl.constexpr(dtype.itemsize // 8) for dtype in (IMAGE, CROP))


@triton.constexpr_function
def _find_word(words: tuple[str, ...], name: str) -> int:
    return list(words).index(name)


@triton.jit
def load_image_offset(image: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(image + _find_word(_IMAGE_WORDS, name))


@triton.jit
def load_image_field(image: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """Load an int32. Element `i` of an array field is at `image + i`."""
    return load_image_offset(image, name).to(tl.int32)


@triton.jit
def load_crop_offset(crop: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(crop + _find_word(_CROP_WORDS, name))


@triton.jit
def load_crop_field(crop: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return load_crop_offset(crop, name).to(tl.int32)


@triton.jit
def load_crop_float(crop: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return load_crop_offset(crop, name).to(tl.float64, bitcast=True).to(tl.float32)
