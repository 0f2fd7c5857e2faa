"""Workers cut each crop's JPEG; DALI decodes and resizes it, with nvJPEG on a GPU."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import nvidia.dali as dali
import torch
from nvidia.dali import fn, types
from nvidia.dali.types import DALIDataType

from ..crops import View, whole
from ..errors import Unsuited
from ..pictures import DecodedPicture, JpegPicture, Picture
from ..ppm import to_ppm
from ..reader import Sample
from ..render import Interpolation, Renderer
from ..sampling.rng import RandomStreams
from .base import Backend, Batch, Stream

# Room for one frame's JPEG. A larger one is rendered by its worker, which also keeps a rare huge
# photo from growing the decoder's GPU memory for the rest of the run.
_JPEG_BYTES = 512 << 10
_MAX_DECODED_PIXELS = 8_000_000
_FILTERS = {
    "bilinear": types.DALIInterpType.INTERP_LINEAR,
    "bicubic": types.DALIInterpType.INTERP_CUBIC,
}
GEOMETRY: list[tuple] = [
    ("start", np.int32, 2),
    ("length", np.int32, 2),
    ("resized", np.float32, 2),
    ("offset", np.int32, 2),
    ("mirrored", np.int32),
]


class DaliBackend(Backend):
    finds_damage = False  # DALI paints the rest of a damaged JPEG grey, and reports nothing.

    def __init__(
        self,
        shape: tuple[int, ...],
        interpolation: Interpolation,
        device: torch.device,
        batch_size: int,
        threads: int,
        diagnose: Callable[[Batch], None],
    ) -> None:
        """`diagnose` raises the error that names a batch's bad file, if it finds one."""
        self._shape, self._interpolation, self._device = shape, interpolation, device
        self._size = height, width = shape[-3], shape[-2]
        self._frames = math.prod(shape[:-3])
        self._batch_size, self._threads, self._diagnose = batch_size, threads, diagnose
        self._renderer = Renderer(interpolation)
        room = max(_JPEG_BYTES // math.isqrt(self._frames), 2 * height * width * 3 + 64)
        self._frame = np.dtype([("bytes", np.int32), *GEOMETRY, ("file", np.uint8, room // 8 * 8)])
        self.row_bytes = self._frames * self._frame.itemsize

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        for picture, frame in zip(sample.pictures, row.view(self._frame), strict=True):
            view, top, left = sample.view, 0, 0
            cut = self._cut(picture, view, len(frame["file"]))
            if cut:
                file, top, left = cut
            else:
                pixels = np.empty((*self._size, 3), np.uint8)
                self._renderer.render(picture, view, pixels)
                file = np.frombuffer(to_ppm(pixels), np.uint8)
                view = whole(self._size, self._size)
            frame["bytes"] = len(file)
            frame["file"][: len(file)] = file
            set_geometry(frame, view, top, left)

    def skip_sample(self, row: np.ndarray) -> None:
        black = DecodedPicture(np.zeros((1, 1, 3), np.uint8))
        sample = Sample([black] * self._frames, whole((1, 1), self._size))
        self.load_sample(sample, RandomStreams.create(0, range(1)), row)

    @staticmethod
    def _cut(picture: Picture, view: View, room: int) -> tuple[np.ndarray, int, int] | None:
        """The JPEG under the view, or None where DALI might not give the `cpu` backend's pixels."""
        rows, columns = view
        if not isinstance(picture, JpegPicture) or picture.orientation != 1:
            return None
        ends = rows.start + rows.length, columns.start + columns.length
        jpeg, top, left, bottom, right = picture.cut(rows.start, columns.start, *ends)
        pixels = max((bottom - top) * (right - left), rows.resized * columns.resized)
        return (jpeg, top, left) if len(jpeg) <= room and pixels <= _MAX_DECODED_PIXELS else None

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        fed: deque[Batch[None]] = deque()

        def feed() -> tuple:
            batch = next(batches)
            fed.append(Batch(None, *batch[1:]))  # DALI copies the files, which frees their slot.
            frames = batch.data.view(self._frame).reshape(-1)
            sizes = frames["bytes"].tolist()
            files = [file[:size] for file, size in zip(frames["file"], sizes, strict=True)]
            return files, *(np.ascontiguousarray(frames[name]) for name, *_ in GEOMETRY)

        with self._explaining(fed):
            pipeline = self._pipeline(feed)
            while True:
                (output,) = pipeline.run()
                pixels = torch.from_dlpack(output.as_tensor()).view(-1, *self._shape)
                yield Batch(pixels, *fed.popleft()[1:])

    @contextmanager
    def _explaining(self, suspects: Iterable[Batch]) -> Iterator[None]:
        """Blame a failure on a sample of these batches, or else on DALI."""
        try:
            yield
        except RuntimeError as error:
            for suspect in suspects:
                self._diagnose(suspect)
            raise Unsuited(f"DALI failed, where backend 'cpu' does not: {error}") from error

    def _pipeline(self, feed: Callable[[], tuple]) -> Any:
        """One graph for both devices, so that tests on a CPU cover what a GPU runs."""
        on_gpu = self._device.type == "cuda"
        pipeline = dali.Pipeline(
            batch_size=self._batch_size * self._frames,
            num_threads=self._threads,
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=2,
        )
        with pipeline:
            files, start, length, resized, offset, mirrored = fn.external_source(
                feed,
                num_outputs=6,
                dtype=[
                    DALIDataType.UINT8,
                    DALIDataType.INT32,
                    DALIDataType.INT32,
                    DALIDataType.FLOAT,
                    DALIDataType.INT32,
                    DALIDataType.INT32,
                ],
                ndim=[1, 1, 1, 1, 1, 0],
            )
            pixels: Any = fn.decoders.image_slice(
                files,
                start=start,
                shape=length,
                axis_names="HW",
                device="mixed" if on_gpu else "cpu",
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,
                affine=False,
            )
            size, interpolation = self._size, self._interpolation
            pipeline.set_outputs(
                resize_and_place(pixels, resized, offset, mirrored, size, interpolation)
            )
        return pipeline


def set_geometry(entry: Any, view: View, top: int = 0, left: int = 0) -> None:
    """Fill the GEOMETRY of a picture whose corner is at (top, left) of the view's source."""
    rows, columns = view
    entry["start"] = rows.start - top, columns.start - left
    entry["length"] = rows.length, columns.length
    entry["resized"] = rows.resized, columns.resized
    entry["offset"] = rows.offset, columns.offset
    entry["mirrored"] = columns.mirrored


def resize_and_place(
    pixels: Any,
    resized: Any,
    offset: Any,
    mirrored: Any,
    size: tuple[int, ...],
    interpolation: Interpolation,
) -> Any:
    """The end of the graph, for images and for clips."""
    pixels = fn.resize(pixels, size=resized, interp_type=_FILTERS[interpolation], antialias=True)
    pixels = fn.slice(
        pixels, start=offset, shape=list(size), axis_names="HW", out_of_bounds_policy="pad"
    )
    return fn.flip(pixels, horizontal=mirrored)
