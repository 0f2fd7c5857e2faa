"""Moves batches to the device ahead of their use, and normalises them there."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numba
import numpy as np
import torch

from .backends.base import Batch, Stream
from .errors import DataError
from .ring import lease

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HOST = torch.device("cpu")


def resolve_device(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type != "cuda":
        return chosen
    if not torch.cuda.is_available():
        raise DataError(f"device {str(device)!r} was asked for, but torch finds no CUDA device")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def channels_first(pixels: torch.Tensor) -> torch.Tensor:
    """N×…×C as N×C×…, which leaves it channels-last in memory."""
    return pixels.movedim(-1, 1)


def upload(array: np.ndarray, device: torch.device, copy: bool = False) -> torch.Tensor:
    """Send an array without waiting for the work that is queued on the device."""
    tensor = torch.from_numpy(array)
    staged = tensor.pin_memory() if device.type == "cuda" else tensor
    return staged.to(device, non_blocking=True, copy=copy)


@contextmanager
def pin_memory(memory: Sequence[np.ndarray], device: torch.device) -> Iterator[None]:
    """Page-lock `memory` for asynchronous copies, if `device` is a GPU."""
    with ExitStack() as stack:
        for region in memory if device.type == "cuda" else ():
            runtime = torch.cuda.cudart()
            with torch.cuda.device(device):  # Otherwise it creates a context on the current GPU.
                status = runtime.cudaHostRegister(region.ctypes.data, region.nbytes, 0)
            torch.cuda.check_error(status)
            stack.callback(_unpin_memory, region, device)
        yield


def _unpin_memory(region: np.ndarray, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(region.ctypes.data)


def to_device(
    batches: Iterator[Batch[torch.Tensor]], memory: Sequence[np.ndarray], device: torch.device
) -> Stream:
    """On CUDA, pin `memory`, and copy each batch on a side stream while the last one is in use."""
    if device.type != "cuda":
        yield from (batch._replace(data=batch.data.to(device)) for batch in batches)
        return

    stream = torch.cuda.Stream(device)

    def start_copy() -> tuple[Batch[torch.Tensor], torch.Tensor, torch.cuda.Event]:
        batch = next(batches)
        with torch.cuda.stream(stream):
            return batch, batch.data.to(device, non_blocking=True), stream.record_event()

    with pin_memory(memory, device), ExitStack() as stack:
        stack.callback(stream.synchronize)
        ahead = start_copy()
        while True:
            (batch, pixels, copied), ahead = ahead, start_copy()
            # Workers may overwrite the rows once `batch` is dropped. The copy began a step ago.
            copied.synchronize()
            pixels.record_stream(torch.cuda.current_stream(device))
            batch = batch._replace(data=pixels)
            yield batch


class Normaliser:
    """Scales channels-last uint8 pixels, as wide as `shape` at most, to standardised float32."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        shape: tuple[int, ...],
        device: torch.device,
    ) -> None:
        width, channels = shape[-2:]
        if not len(mean) == len(std) or len(mean) not in (1, channels) or min(std) <= 0:
            raise DataError(
                f"mean and std need 1 or {channels} values each, and a positive std; "
                f"they are {mean} and {std}"
            )
        if max(mean) > 1:
            raise DataError(
                f"mean and std are for pixels from 0 to 1; divide {mean} and {std} by 255"
            )
        # Repeated along a row, since torch does not vectorise a broadcast over three channels.
        repeats = width * channels // len(mean)
        self._scale = (1 / 255 / torch.tensor(std)).repeat(repeats).to(device)
        self._shift = (-torch.tensor(mean) / torch.tensor(std)).repeat(repeats).to(device)
        self._spare_buffers: deque[np.ndarray] = deque(maxlen=2)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        rows = pixels.flatten(-2)
        shift, scale = self._shift[: rows.shape[-1]], self._scale[: rows.shape[-1]]
        if not rows.is_cpu:
            return torch.addcmul(shift, rows, scale).view(pixels.shape)
        lines = rows.flatten(0, -2).contiguous().numpy()
        values = self._buffer(lines.shape)
        _addcmul(shift.numpy(), lines, scale.numpy(), values)  # torch would make two passes.
        return torch.from_numpy(values).view(pixels.shape)

    def _buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        """That of a batch which nothing refers to any more, since fresh pages halve the rate."""
        spare, count = self._spare_buffers, math.prod(shape)
        buffer = spare.pop() if spare else np.empty(0, np.float32)
        if len(buffer) < count:
            buffer = np.empty(count, np.float32)
        return lease(buffer[:count], spare.append, buffer).reshape(shape)


@numba.njit(nogil=True, cache=True)
def _addcmul(shift: np.ndarray, rows: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    for y in range(rows.shape[0]):
        for x in range(rows.shape[1]):
            out[y, x] = shift[x] + np.float32(rows[y, x]) * scale[x]
