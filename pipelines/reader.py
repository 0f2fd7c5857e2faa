"""What a loader needs to know about one kind of sample."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from .crops import Crop, Size, View, flip_at_random
from .packs.images import ImagePack
from .packs.reader import Pack
from .pictures import Picture
from .sampling.rng import RandomStreams
from .sources.base import ImageSource, Source

SampleKind = Literal["images", "JPEG frames", "compressed video", "flow", "keypoints", "masks"]


class Geometry(NamedTuple):
    """How each source image of a batch becomes a sample."""

    crops: np.ndarray
    warps: np.ndarray | None = None
    """N×2×3 maps from an output's (x, y, 1) to upright source pixels. They replace `crops`."""
    targets: Sequence[np.ndarray] = ()
    """The dense target of each sample."""


@dataclass(frozen=True)
class Sample:
    pictures: Sequence[Picture]
    """An image, or the frames of a clip."""
    view: View
    size: Size | None = None
    """The output's height and width, where they vary between batches."""
    target: np.ndarray | None = None
    """A dense target, which follows the pixels in the sample's row."""


class Reader(ABC):
    """Samples the frames and crops of a source, and reads them. It runs in the workers.

    `read` loads one sample. For a pack, `find_records` and then `sample_geometry` describe a whole
    batch without reading pixels. Both ways consume the same random values.
    """

    source: Source
    kind: SampleKind
    crop: object = None
    pack: Pack | None = None
    """The pack whose image records hold the pixels, if there is one."""
    shape: tuple[int, ...]
    """One sample's pixels: height, width and channels, after the frames if it has several."""
    target_bytes = 0
    """The size of the largest dense target."""
    chunk: int
    """Samples that are worth one job."""
    together = 1
    """Consecutive samples that share one decoding, and so should go to one worker."""

    def __len__(self) -> int:
        return len(self.source)

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) + self.target_bytes

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one sample in a backend's batches."""
        return self.shape

    @property
    def records_per_sample(self) -> int:
        return 1

    def get_size(self, index: int) -> Size:
        """Return a sample's output height and width, which all samples of a batch share."""
        return self.shape[-3], self.shape[-2]

    def in_source(self, indices: np.ndarray) -> np.ndarray:
        """The source's index of each of these samples."""
        return indices

    def describe(self, index: int) -> str:
        return self.source.describe(index)

    def advise(self, indices: Sequence[int], rng: RandomStreams) -> None:
        """Start fetching what `read` will need, given a copy of its random streams."""
        self.source.advise(indices)

    @abstractmethod
    def read(self, index: int, rng: RandomStreams) -> Sample:
        """`rng` has one stream."""

    def find_records(self, indices: np.ndarray, rng: RandomStreams) -> np.ndarray:
        """Return N × `records_per_sample` record numbers in `pack`."""
        assert self.pack
        return self.pack.find_records(indices, 0)[:, None]

    @abstractmethod
    def sample_geometry(
        self, indices: np.ndarray, source_sizes: np.ndarray, rng: RandomStreams
    ) -> Geometry:
        """`source_sizes` holds the upright height and width of each sample's images."""


class Pictures(Protocol):
    def advise(self, indices: Sequence[int]) -> None: ...

    def picture(self, index: int) -> Picture: ...


class ImageReader(Reader):
    source: ImageSource
    crop: Crop
    kind, chunk = "images", 32

    def __init__(self, source: ImageSource, size: Size, crop: Crop, flip: bool) -> None:
        self.source, self.shape = source, (*size, 3)
        self.size, self.crop, self._flip = size, crop, flip
        self.pack = source if isinstance(source, ImagePack) else None
        self._pictures: Pictures = source
        self._last: tuple[int, Picture] | None = None

    def through(self, pictures: Pictures) -> Self:
        """A reader that asks `pictures` instead of the source."""
        reader = copy(self)
        reader._pictures, reader._last = pictures, None
        return reader

    def advise(self, indices: Sequence[int], rng: RandomStreams) -> None:
        self._pictures.advise(indices)

    def read(self, index: int, rng: RandomStreams) -> Sample:
        if self._last is None or self._last[0] != index:  # Repeats of a sample are consecutive.
            self._last = index, self._pictures.picture(index)
        picture = self._last[1]
        crops = self.sample_crops(np.array([picture.upright_size]), rng)
        return Sample([picture], View.from_array(crops[0]))

    def sample_geometry(
        self, indices: np.ndarray, source_sizes: np.ndarray, rng: RandomStreams
    ) -> Geometry:
        return Geometry(self.sample_crops(source_sizes, rng))

    def sample_crops(self, source_sizes: np.ndarray, rng: RandomStreams) -> np.ndarray:
        crops = self.crop.sample_crops(source_sizes, self.size, rng)
        if self._flip:
            flip_at_random(crops, rng.counters)
        return crops
