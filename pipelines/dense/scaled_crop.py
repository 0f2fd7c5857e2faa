"""How an image and its mask are scaled and cropped."""

from dataclasses import dataclass
from random import Random
from typing import Literal

from ..crops import Size, View, whole
from ..errors import DataError

# Networks that halve their resolution five times want sides that divide by this.
_SIDE_STEP = 32


@dataclass(frozen=True)
class ScaledCrop:
    """Fit the image `within` two sides, scale it by a uniform draw, and crop at random.

    `within` is the crop's size by default, and turns with the image. A crop in which one class has
    more than `max_share` of the labelled pixels is drawn again, ten times at most.
    """

    within: tuple[int, int] | None = None
    scale: tuple[float, float] = (0.5, 2.0)
    max_share: float = 0.75
    kind: Literal["scaled"] = "scaled"

    def __post_init__(self) -> None:
        if self.within and min(self.within) < 1:
            raise DataError(f"within must be positive, not {self.within}")
        if not 0 < self.scale[0] <= self.scale[1]:
            raise DataError(f"scale must be a rising, positive range, not {self.scale}")
        if not 0 < self.max_share <= 1:
            raise DataError(f"max_share must be within (0, 1], not {self.max_share}")

    def resized(self, source: Size, size: Size, rng: Random) -> Size:
        factor = _fit(source, self.within or size) * rng.uniform(*self.scale)
        return max(round(source[0] * factor), 1), max(round(source[1] * factor), 1)

    def view(self, source: Size, resized: Size, size: Size, rng: Random) -> View:
        """An image that is smaller than the crop lies anywhere in it."""
        spares = (resized[0] - size[0], resized[1] - size[1])
        top, left = (min(spare, 0) + int(rng.random() * (abs(spare) + 1)) for spare in spares)
        return whole(source, resized, top, left)


def fitted(source: Size, within: Size) -> Size:
    """The size at which a whole image is evaluated: fitted, with sides rounded to steps of 32."""
    factor = _fit(source, within)
    limits = sorted(within, reverse=source[0] > source[1])

    def side(length: float, limit: int) -> int:
        steps = max(round(length / _SIDE_STEP), 1)
        return limit if round(length) == limit else min(steps * _SIDE_STEP, limit)

    return side(source[0] * factor, limits[0]), side(source[1] * factor, limits[1])


def _fit(source: Size, within: Size) -> float:
    return min(min(within) / min(source), max(within) / max(source))
