"""Turns pictures and a view into a sample's pixels, on the CPU."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from .crops import View, whole
from .pictures import JpegPicture, Picture, Scratch
from .resize import resample, taps

Interpolation = Literal["bilinear", "bicubic"]

# EXIF orientations whose upright rows, and upright columns, are stored in reverse.
ROWS_REVERSED, COLUMNS_REVERSED = (3, 4, 7, 8), (2, 3, 6, 7)
# Photos above this size are decoded at a reduced scale, if twice the output's resolution remains.
LARGE_PIXELS = 8_000_000


class Renderer:
    def __init__(
        self, interpolation: Interpolation = "bilinear", decode_once: bool = False
    ) -> None:
        """With `decode_once`, `render_all` decodes an image whole, for its repeats to use too."""
        self._decode_once = decode_once
        self._bicubic = interpolation == "bicubic"
        self._scratch = Scratch()

    def render(self, picture: Picture, view: View, out: np.ndarray) -> None:
        """Fill `out`, a contiguous height x width x 3 array."""
        if picture.reused and _reduction(picture, view) == 1:
            picture = picture.decoded
        rows, columns = view
        if picture.orientation in ROWS_REVERSED:
            rows = rows.from_far_end(picture.upright_size[0], out.shape[0])
        if picture.orientation in COLUMNS_REVERSED:
            columns = columns.from_far_end(picture.upright_size[1], out.shape[1])
        if picture.orientation > 4:
            sideways = np.empty((out.shape[1], out.shape[0], 3), np.uint8)
            self._render_stored(picture, View(columns, rows), sideways)
            out[...] = sideways.swapaxes(0, 1)
        else:
            self._render_stored(picture, View(rows, columns), out)

    def render_all(self, pictures: Iterable[Picture], view: View, out: np.ndarray) -> None:
        """Fill `out`, which has room for one frame or for several."""
        if out.shape[-1] != 3:
            self._render_flow(pictures, view, out)
        elif out.ndim == 3:
            (picture,) = pictures
            self.render(picture.decoded if self._decode_once else picture, view, out)
        else:
            for picture, frame in zip(pictures, out, strict=True):
                self.render(picture, view, frame)

    def _render_flow(self, pictures: Iterable[Picture], view: View, out: np.ndarray) -> None:
        """Each channel is a grey picture: x, y, x, y and so on. Mirroring reverses x."""
        grey = np.empty((*out.shape[1:3], 3), np.uint8)
        for picture, (frame, channel) in zip(pictures, np.ndindex(out.shape[::3]), strict=True):
            self.render(picture, view, grey)
            reverse = view.columns.mirrored and channel % 2 == 0
            out[frame, ..., channel] = ~grey[..., 0] if reverse else grey[..., 0]

    def resized(self, picture: Picture, height: int, width: int) -> np.ndarray:
        """The whole picture, upright, at a new size."""
        out = np.empty((height, width, 3), np.uint8)
        self.render(picture, whole(picture.upright_size, (height, width)), out)
        return out

    def _render_stored(self, picture: Picture, view: View, out: np.ndarray) -> None:
        height, width, _ = out.shape
        reduction = _reduction(picture, view)
        first_row, row_weights, top, bottom = taps(*view.rows, height, reduction, self._bicubic)
        first_column, weights, left, right = taps(*view.columns, width, reduction, self._bicubic)
        if isinstance(picture, JpegPicture):
            region = picture.decode(top, left, bottom, right, self._scratch, reduction)
        else:
            region = picture.decode(top, left, bottom, right, self._scratch)
        pixels, top, left = region
        resample(pixels, top, first_row, row_weights, left, first_column, weights, out)


def _reduction(picture: Picture, view: View) -> int:
    if picture.height * picture.width <= LARGE_PIXELS or not isinstance(picture, JpegPicture):
        return 1
    # The decoder picks its scale from the size asked of it, which is ambiguous for tiny sizes.
    spare = min(axis.length / max(2 * axis.resized, 64) for axis in view)
    return max(factor for factor in (1, 2, 4, 8) if factor <= max(spare, 1))
