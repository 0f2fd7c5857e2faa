"""The checks' data sets. Each is written when the first check needs it."""

import math
import os
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np

from headrace.engine.errors import RunError
from headrace.pipelines.crops import Size
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.video.files import VideoFiles
from headrace.pipelines.video.opening import open_videos

from .. import stores
from ..drawn import encoded, photo

PackName = Literal["photo_pack", "jpeg_pack", "h264_pack"]
_DISTINCT_PHOTO_COUNT = 128


class Scale(NamedTuple):
    backend: str
    photo_count: int
    photo_width: int
    video_count: int
    frame_count: int
    frame_size: Size
    crop_size: int
    batch_size: int
    video_batch_size: int
    rounds: int


# Each pack takes several hundred megabytes or more, which exceeds the CPU's caches.
GPU_SCALE = Scale("triton", 8192, 500, 128, 300, (256, 340), 224, 256, 16, 3)
CPU_SCALE = Scale("cpu", 64, 500, 4, 64, (256, 340), 224, 4, 2, 3)
INTERPRETER_SCALE = Scale("triton", 4, 40, 2, 64, (16, 24), 16, 2, 1, 1)


def select_scale(device_kind: str) -> Scale:
    if device_kind == "cuda":
        return GPU_SCALE
    return INTERPRETER_SCALE if os.environ.get("TRITON_INTERPRET") == "1" else CPU_SCALE


class Inputs:
    """Copies of the samples fill each data set, so that its records are distinct."""

    def __init__(
        self, directory: Path, scale: Scale, photo_source: str | None, video_source: str | None
    ) -> None:
        self.directory, self.scale = directory, scale
        self.photos, self.videos = directory / "photos", directory / "videos"
        self._photo_source = photo_source and open_images(photo_source, False, in_order=True)
        self._video_source = video_source and open_videos(video_source, labelled=False)
        if video_source and not isinstance(self._video_source, VideoFiles):
            raise RunError(f"--videos: {video_source} must hold video files, which DALI reads")

    def get_pack_path(self, name: PackName) -> Path:
        return self.directory / name

    def write_pack(self, name: PackName) -> None:
        """Writes the pack and its original files, unless they exist."""
        if (path := self.get_pack_path(name)).exists():
            return
        if name == "photo_pack":
            stores.class_folders(self.photos, self._create_photos())
            pack_source(self.photos, path)
            return
        if not self.videos.exists():
            stores.class_folders(self.videos, self._create_videos())
        pack_source(self.videos, path, PackOptions(codec="jpeg" if name == "jpeg_pack" else "h264"))

    def _create_photos(self) -> list[stores.Item]:
        count, width = self.scale.photo_count, self.scale.photo_width
        if source := self._photo_source:
            files = [source.read(index) for index in _select_indices(len(source), count)]
        else:
            # About the sizes of ImageNet's, in pixels and in bytes.
            rng = np.random.default_rng(0)
            heights = rng.integers(width * 3 // 5, width, min(count, _DISTINCT_PHOTO_COUNT))
            images = (photo(height, width, seed, grain=4) for seed, height in enumerate(heights))
            files = [encoded(image, quality=95) for image in images]
        return stores.repeated(files, count)

    def _create_videos(self) -> list[stores.Item]:
        count = self.scale.video_count
        if isinstance(source := self._video_source, VideoFiles):
            paths = [Path(source.file(index)) for index in _select_indices(len(source), count)]
        else:
            paths = [self.directory / "generated.mp4"]
            write_video(paths[0], self.scale.frame_size, self.scale.frame_count)
        # Demuxers detect the container from the content, so one suffix serves all files.
        return stores.repeated([path.read_bytes() for path in paths], count, "mp4")


def write_video(path: Path, size: Size, frame_count: int) -> None:
    """A pan with sensor noise, at 30 frames per second and with x264's default settings."""
    height, width = size
    scene = np.asarray(photo(height + frame_count, width + frame_count, grain=2), np.int16)
    rng = np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.height, stream.width = size
        stream.thread_type = "FRAME"  # PyAV's default would split each frame into slices.
        for offset in range(frame_count):
            noise = rng.integers(-6, 7, (height, width, 1), np.int16)
            pixels = scene[offset : offset + height, offset : offset + width] + noise
            frame = av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())


def _select_indices(source_size: int, max_count: int) -> range:
    return range(0, source_size, math.ceil(source_size / max_count))
