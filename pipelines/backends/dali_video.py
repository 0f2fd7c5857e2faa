"""Workers cut a small video for each clip; DALI decodes its planned frames, with NVDEC on a GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import nvidia.dali as dali
import torch
from nvidia.dali import fn
from nvidia.dali.types import DALIDataType

from ..device import upload
from ..reader import Sample
from ..sampling.rng import RandomStreams
from ..video.decoding import Clip
from .base import Batch, Stream
from .dali import GEOMETRY, DaliBackend, resize_and_place, set_geometry

# What both DALI and an MP4 take. DALI's FFmpeg is built without the others' decoders.
CODECS = {"cpu": ("vp9", "mjpeg"), "cuda": ("h264", "hevc", "vp9")}
# Room for a clip's video, and for its container's tables. Only the part in use takes memory.
_VIDEO_BYTES, _TABLE_BYTES = 16 << 20, 1 << 20
# The smallest side that NVDEC takes in all of those codecs.
_MIN_SIDE = {"cpu": 1, "cuda": 144}
_RENDERED = 0


class DaliVideoBackend(DaliBackend):
    """A clip that DALI might read otherwise than the `cpu` backend is rendered by its worker."""

    finds_damage = True  # Checking each frame in a worker would be decoding it there.

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        shape, self._pixel_bytes = self._shape, int(np.prod(self._shape))
        room = -(-max(_VIDEO_BYTES + _TABLE_BYTES, self._pixel_bytes) // 8) * 8
        fields = [("bytes", np.int32), ("frames", np.int32, (shape[0],)), *GEOMETRY]
        self._clip = np.dtype([*fields, ("file", np.uint8, room)])
        self.row_bytes = self._clip.itemsize

    def load_sample(self, sample: Sample, rng: RandomStreams, row: np.ndarray) -> None:
        clip, entry = sample.pictures, row.view(self._clip)[0]
        assert isinstance(clip, Clip)
        video, kind = clip.video, self._device.type
        readable = video.codec in CODECS[kind] and min(video.size) >= _MIN_SIDE[kind]
        excerpt = video.excerpt(set(clip.numbers), _VIDEO_BYTES) if readable else None
        if excerpt:
            file, numbers = excerpt
            entry["bytes"], entry["frames"] = len(file), np.searchsorted(numbers, clip.numbers)
            entry["file"][: len(file)] = np.frombuffer(file, np.uint8)
            set_geometry(entry, sample.view)
        else:
            entry["bytes"] = _RENDERED
            pixels = entry["file"][: self._pixel_bytes].reshape(self._shape)
            self._renderer.render_all(clip, sample.view, pixels)

    def skip_sample(self, row: np.ndarray) -> None:
        row.view(self._clip)["bytes"] = _RENDERED

    def decode_batches(
        self, batches: Iterator[Batch[np.ndarray]], memory: Sequence[np.ndarray]
    ) -> Stream:
        with self._explaining([]):
            pipeline = self._video_pipeline()
        for batch in batches:
            clips = batch.data.view(self._clip)[:, 0]
            pixels = torch.empty((len(clips), *self._shape), dtype=torch.uint8, device=self._device)
            for row in np.flatnonzero(clips["bytes"] == _RENDERED):
                rendered = clips["file"][row, : self._pixel_bytes].reshape(self._shape)
                pixels[row] = upload(rendered, self._device)
            if len(rows := np.flatnonzero(clips["bytes"])):
                inputs = {name: clips[name][rows] for name in ("frames", *(f[0] for f in GEOMETRY))}
                files = [clips["file"][row, : clips["bytes"][row]] for row in rows]
                with self._explaining([batch]):
                    (output,) = pipeline.run(files=files, **inputs)
                pixels[upload(rows, self._device)] = torch.from_dlpack(output.as_tensor())
            yield Batch(pixels, *batch[1:])

    def _video_pipeline(self) -> Any:
        """One graph for both devices, so that tests on a CPU cover what a GPU runs."""
        on_gpu = self._device.type == "cuda"
        device_id = self._device.index if on_gpu else None
        pipeline = dali.Pipeline(self._batch_size, self._threads, device_id, prefetch_queue_depth=1)
        with pipeline:
            files = fn.external_source(name="files", dtype=DALIDataType.UINT8, ndim=1)
            resized = fn.external_source(name="resized", dtype=DALIDataType.FLOAT, ndim=1)
            frames, start, length, offset, mirrored = (
                fn.external_source(
                    name=name, dtype=DALIDataType.INT32, ndim=int(name != "mirrored")
                )
                for name in ("frames", "start", "length", "offset", "mirrored")
            )
            pixels: Any = fn.decoders.video(
                files, frames=frames, device="mixed" if on_gpu else "cpu", affine=False
            )
            pixels = fn.slice(pixels, start=start, shape=length, axis_names="HW")
            size, interpolation = self._size, self._interpolation
            pipeline.set_outputs(
                resize_and_place(pixels, resized, offset, mirrored, size, interpolation)
            )
        return pipeline
