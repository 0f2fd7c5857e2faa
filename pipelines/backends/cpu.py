"""Decodes and resizes in the workers, straight into the batch."""

import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ..augment.augmenter import Augmenter
from ..device import channels_first, to_device
from ..errors import TransformError
from ..reader import Reader, Sample
from ..render import Interpolation, Renderer
from ..sampling.rng import RandomStreams
from .base import Backend, Batch, BatchRequest, Stream

Transform = Callable[[torch.Tensor], torch.Tensor]


class CpuBackend(Backend):
    def __init__(
        self,
        reader: Reader,
        interpolation: Interpolation,
        device: torch.device,
        transform: Transform | None,
        augmenter: Augmenter | None,
        decode_once: bool,
    ) -> None:
        self._device, self._transform = device, transform
        self._augmenter, self._consumer = augmenter, os.getpid()
        self._renderer = Renderer(interpolation, decode_once)
        self._shape, self._pixel_bytes = reader.shape, math.prod(reader.shape)
        self._output_shape, self.row_bytes = reader.output_shape, reader.sample_bytes

    def load_batch(self, request: BatchRequest) -> None:
        super().load_batch(request)
        if self._augmenter:
            pixels = torch.from_numpy(request.rows[:, : self._pixel_bytes])
            self._augmenter(pixels, request.epoch, request.positions)

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        shape = (*sample.size, 3) if sample.size else self._shape
        pixels = row[: math.prod(shape)].reshape(shape)
        self._renderer.render_all(sample.pictures, sample.view, pixels)
        if sample.target is not None:
            write_target(sample.target, row[self._pixel_bytes :])
        if self._transform:
            with _seeded(rng.integers(2**32).item(), restore=os.getpid() == self._consumer):
                _apply(self._transform, channels_first(torch.from_numpy(pixels[None]))[0])

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        tensors = (
            Batch(torch.from_numpy(batch.data.reshape(-1, *self._output_shape)), *batch[1:])
            for batch in batches
        )
        return to_device(tensors, memory, self._device)


def write_target(target: np.ndarray, output: np.ndarray) -> None:
    output[: target.nbytes] = target.ravel().view(np.uint8)


@contextmanager
def _seeded(seed: int, restore: bool) -> Iterator[None]:
    """Seed the global generators, so that a transform does not depend on which worker runs it."""
    saved = (random.getstate(), np.random.get_state(), torch.get_rng_state()) if restore else None
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        if saved:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            torch.set_rng_state(saved[2])


def _apply(transform: Transform, pixels: torch.Tensor) -> None:
    try:
        result = torch.as_tensor(transform(pixels))
    except Exception as error:
        raise TransformError("the transform raised an error") from error
    if result.shape != pixels.shape or result.dtype != torch.uint8:
        raise TransformError(
            f"the transform must return uint8 pixels of shape {tuple(pixels.shape)}, "
            f"but gave {result.dtype} of shape {tuple(result.shape)}"
        )
    pixels.copy_(result.clone())  # The result may be a view of its own destination.
