"""Keeps a training set of small images on the device, and crops a whole batch at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ..backends.base import Backend, Batch, Stream
from ..crops import MIRRORED, OFFSET, Size, covering, whole
from ..device import upload
from ..errors import Unsuited
from ..plan import Plan
from ..reader import ImageReader, Reader, Sample
from ..render import Interpolation, Renderer
from ..ring import shared_array
from ..sampling.rng import RandomStreams
from ..supply import Supply
from .budget import Claim


class OddShape(Unsuited):
    """A picture's sides are not in the output's ratio."""


def resident_bytes(count: int, size: Size) -> int:
    return count * (size[0] + 1) * (size[1] + 1) * 3


class ResidentImages(Supply):
    """For `PadCrop` on pictures of the output's shape, whose crops differ only by shifts and flips.

    Workers decode each picture when a batch first needs it, and stop when all are on the device.
    """

    def __init__(
        self,
        plan: Plan,
        reader: ImageReader,
        interpolation: Interpolation,
        claim: Claim,
        decoder: Callable[[Reader, Backend], Supply],
    ) -> None:
        self._plan, self._reader, self.claim = plan, reader, claim
        self._size, self._device = reader.size, claim.device
        self._kept = shared_array((len(reader),), np.bool_)
        self._places = np.zeros(len(reader), np.int64)
        self._count = 0
        # The extra row and column stay black, and stand for all of the padding.
        height, width = self._size
        shape = (plan.samples, height + 1, width + 1, 3)
        with torch.inference_mode(False):  # The first batch may be asked for in that mode.
            self._images = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        self._decoder = decoder(_Unseen(reader, self._kept), _Uncropped(self._size, interpolation))

    @property
    def ready(self) -> int:
        return self._decoder.ready

    def stream(self, step: int) -> Stream:
        plan, decoded = self._plan, self._decoder.stream(step)
        for epoch, number in (divmod(each, len(plan)) for each in itertools.count(step)):
            if self._count < plan.samples:
                self._keep(next(decoded))
                if self._count == plan.samples:
                    decoded.close()
                    self._decoder.close()
            yield self._batch(epoch, plan.positions(number))

    def close(self) -> None:
        self._decoder.close()

    def _keep(self, batch: Batch[torch.Tensor]) -> None:
        indices, rows = np.unique(batch.indices, return_index=True)
        new = ~self._kept[indices]
        indices, data = indices[new], batch.data.numpy()[rows[new]]
        if not data[:, 0].all():
            raise OddShape
        start, self._count = self._count, self._count + len(indices)
        pixels = upload(data[:, 1:].reshape(-1, *self._size, 3), self._device)
        self._images[start : self._count, :-1, :-1] = pixels
        self._places[indices], self._kept[indices] = range(start, self._count), True

    def _batch(self, epoch: int, positions: range) -> Batch[torch.Tensor]:
        indices, (height, width) = self._plan.indices(epoch, positions), self._size
        rng = self._plan.create_streams(epoch, positions)
        crops = self._reader.sample_crops(np.full((len(indices), 2), self._size), rng)
        flipped = crops[:, 1, MIRRORED]
        lines = self._places[indices, None] * (height + 1) + _sources(crops[:, 0, OFFSET], height)
        columns = _sources(crops[:, 1, OFFSET], width)
        columns = np.where(flipped[:, None], columns[:, ::-1], columns)
        values = (3 * columns[..., None] + np.arange(3)).reshape(len(indices), 1, -1)

        # Whole lines first: on a CPU that is four times as fast as one gather of pixels.
        chosen = self._images.view(-1, 3 * (width + 1)).index_select(
            0, upload(lines.reshape(-1), self._device)
        )
        pixels = chosen.view(len(indices), height, -1).gather(
            2, upload(values, self._device).expand(-1, height, -1)
        )
        return Batch(pixels.view(-1, height, width, 3), indices, flipped, epoch, positions)


def _sources(offsets: np.ndarray, size: int) -> np.ndarray:
    """For each sample, the stored row or column behind each of the output's."""
    places = offsets[:, None] + np.arange(size)
    return np.where((places >= 0) & (places < size), places, size)


class _Unseen(ImageReader):
    """Reads whole pictures, and nothing for those that the device has."""

    def __init__(self, reader: ImageReader, kept: np.ndarray) -> None:
        super().__init__(reader.source, reader.size, reader.crop, flip=False)
        self._size, self._kept = reader.size, kept
        self._nothing = Sample([], whole(self._size, self._size))

    def advise(self, indices: Sequence[int], rng: RandomStreams) -> None:
        self.source.advise([index for index in indices if not self._kept[index]])

    def read(self, index: int, rng: RandomStreams) -> Sample:
        if self._kept[index]:
            return self._nothing
        picture = self.source.picture(index)
        size = picture.upright_size
        return Sample([picture], whole(size, covering(size, self._size)))


class _Uncropped(Backend):
    """A row is a byte that says whether the picture has the output's shape, then its pixels."""

    def __init__(self, size: Size, interpolation: Interpolation) -> None:
        self._size, self._renderer = size, Renderer(interpolation)
        self.row_bytes = 1 + size[0] * size[1] * 3

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        row[0] = tuple(axis.resized for axis in sample.view) == self._size
        for picture in sample.pictures:
            self._renderer.render(picture, sample.view, row[1:].reshape(*self._size, 3))

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        return (Batch(torch.from_numpy(batch.data), *batch[1:]) for batch in batches)
