"""What the dense loaders add to a loader: each row holds a target after its pixels."""

import math
from abc import abstractmethod
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from ..augment import ColorJitter, Lighting, RandomErasing
from ..backends.base import Batch
from ..crops import Size, View
from ..device import channels_first, upload
from ..errors import DataError
from ..loader import Loader, require
from ..pictures import Picture
from ..reader import Geometry, Reader, Sample
from ..sampling.rng import RandomStreams, ScalarRandom
from .warp import WarpedPicture

_STILL_POLICIES = (ColorJitter, Lighting, RandomErasing)


class DenseGeometry(NamedTuple):
    """One row of a `Geometry`."""

    view: View
    target: np.ndarray
    warp: np.ndarray | None = None


class DenseReader(Reader):
    """Its `shape` is as wide as the widest sample, and has room for the largest."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Rows stay flat, so that pixels and targets reach the device in one copy."""
        return (self.sample_bytes,)

    def read(self, index: int, rng: RandomStreams) -> Sample:
        picture = self._open_picture(index)
        view, target, warp = self._sample_target(index, picture.upright_size, ScalarRandom(rng))
        size = self.get_size(index)
        picture = picture if warp is None else WarpedPicture(picture, warp, size)
        return Sample([picture], view, size, target)

    def sample_geometry(
        self, indices: np.ndarray, source_sizes: np.ndarray, rng: RandomStreams
    ) -> Geometry:
        samples = [
            self._sample_target(index, tuple(source_sizes[row].tolist()), ScalarRandom(rng, row))
            for row, index in enumerate(indices.tolist())
        ]
        views, targets, warps = zip(*samples, strict=True)
        return Geometry(np.array(views), None if warps[0] is None else np.array(warps), targets)

    @abstractmethod
    def _open_picture(self, index: int) -> Picture: ...

    @abstractmethod
    def _sample_target(self, index: int, source_size: Size, rng: Random) -> DenseGeometry:
        """Sample a crop, and transform the annotation with it. It decodes no pixels."""

    @abstractmethod
    def targets(self, data: torch.Tensor, index: int) -> torch.Tensor:
        """On the device: the targets in N×`target_bytes` of data, for this sample's batch."""


class DenseLoader(Loader):
    _reader: DenseReader

    def __init__(self, reader: DenseReader, *arguments: Any, **options: Any) -> None:
        require("balanced", True, not options.get("balanced"), f"off with {reader.kind}")
        if options.get("transform"):
            raise DataError(f"a transform cannot be used: it would not see the {reader.kind}")
        for policy in options.get("augment", ()):
            if not isinstance(policy, _STILL_POLICIES):
                raise DataError(
                    f"augment: {type(policy).__name__} could move the pixels away from their "
                    f"{reader.kind}. Use {', '.join(kind.kind for kind in _STILL_POLICIES)}"
                )
        source, classes = reader.source, options.get("classes")
        if source.classes and classes and source.classes != list(classes):
            raise DataError(f"{source.path} names {source.classes}, but the network has {classes}")
        super().__init__(reader, *arguments, **options)

    def _deliver(self, batch: Batch[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        reader, first = self._reader, int(batch.indices[0])
        size = reader.get_size(first)
        pixels = batch.data[:, : 3 * math.prod(size)].unflatten(1, (*size, 3))
        inputs = channels_first(self._normalise(pixels) if self._normalise else pixels)
        targets = reader.targets(batch.data[:, math.prod(reader.shape) :], first)
        return inputs, targets, *[upload(batch.indices, self.device)] * self._return_index
