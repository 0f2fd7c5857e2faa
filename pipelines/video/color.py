"""Converts frames whose color matrix libswscale does not support."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

# Matrix coefficients and transfer characteristics are numbered as in ITU-T H.273.
_UNSPECIFIED, _RESERVED, _YCGCO, _BT2020_CONSTANT = 2, 3, 8, 10
_SWSCALE_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_BT2020_TRANSFERS = (1, 2, 6, 14, 15)
_MATRIX_NAMES = {
    10: "BT.2020 constant luminance with an HDR transfer function",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived non-constant luminance",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_ALPHA, _BETA = 1.0993, 0.0181  # Of the BT.2020 transfer function.


def normalize_color_matrix(frame: av.VideoFrame) -> av.VideoFrame:
    """Return `frame` if libswscale can convert it to RGB, or else an RGB copy."""
    matrix = frame.colorspace
    if matrix in _SWSCALE_MATRICES:
        return frame
    if matrix == _RESERVED or frame.format.is_rgb:
        frame.colorspace = _UNSPECIFIED
        return frame
    if matrix == _YCGCO:
        luma, green, orange = _read_components(frame)
        if frame.color_range != ColorRange.JPEG:  # YCgCo scales chroma like luma.
            green, orange = green * 224 / 219, orange * 224 / 219
        channels = [luma - green + orange, luma + green, luma - green - orange]
    elif matrix == _BT2020_CONSTANT and frame.color_trc in _BT2020_TRANSFERS:
        channels = _convert_constant_luminance(*_read_components(frame))
    else:
        name = _MATRIX_NAMES.get(matrix, "unknown")
        raise ValueError(f"its color matrix {matrix} ({name}) is not supported")
    pixels = (np.stack(channels, -1).clip(0, 1) * 255).round().astype(np.uint8)
    return av.VideoFrame.from_ndarray(pixels, format="rgb24")


def _read_components(frame: av.VideoFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return luma in [0, 1] and both chroma components in [-0.5, 0.5], at full resolution."""
    planes = VideoReformatter().reformat(
        frame,
        format="yuv444p16le",
        src_colorspace=Colorspace.ITU601,  # Equal matrices, so that only the range and size change.
        dst_colorspace=Colorspace.ITU601,
        dst_color_range=ColorRange.MPEG,
        threads=1,
    )
    luma, first, second = np.moveaxis(planes.to_ndarray(), -1, 0).astype(np.float32) / 256
    return (luma - 16) / 219, (first - 128) / 224, (second - 128) / 224


def _convert_constant_luminance(
    luma: np.ndarray, blue_difference: np.ndarray, red_difference: np.ndarray
) -> list[np.ndarray]:
    """Invert Table 4 of ITU-R BT.2020."""
    blue = luma + blue_difference * np.where(blue_difference <= 0, 1.9404, 1.5816)
    red = luma + red_difference * np.where(red_difference <= 0, 1.7184, 0.9936)
    green = (_linearize(luma) - 0.2627 * _linearize(red) - 0.0593 * _linearize(blue)) / 0.678
    green = green.clip(0, 1)
    return [red, np.where(green < _BETA, 4.5 * green, _ALPHA * green**0.45 - _ALPHA + 1), blue]


def _linearize(values: np.ndarray) -> np.ndarray:
    values = values.clip(0, 1)
    return np.where(values < 4.5 * _BETA, values / 4.5, (1 + (values - 1) / _ALPHA) ** (1 / 0.45))
