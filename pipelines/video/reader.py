"""Draws clips. In evaluation, each view of a video is a sample of its own."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from ..crops import Crop, Size, View, flip_at_random
from ..pictures import Picture
from ..reader import Geometry, Reader, Sample, SampleKind
from ..sampling.rng import RandomStreams
from .base import PICTURES_A_FRAME, Video, VideoSource
from .crops import spread_crops
from .decoding import Clip
from .pack import VideoPack
from .sampling import Sampling

# A clip stays decoded for its crops if it is no larger than 32 frames of 1080p.
_MAX_KEPT_PIXELS = 1 << 26


class VideoReader(Reader):
    source: VideoSource
    crop: Crop
    pack: VideoPack | None
    chunk = 4

    def __init__(
        self,
        source: VideoSource,
        videos: np.ndarray,
        size: Size,
        sampling: Sampling,
        crop: Crop,
        crops: int,
        flip: bool,
        train: bool,
    ) -> None:
        """`videos` are the source's indices to draw from."""
        self.source, self.videos, self.views = source, videos, sampling.clips * crops
        channels = 3 if source.modality == "rgb" else sampling.run * PICTURES_A_FRAME["flow"]
        self.shape = (sampling.frames, *size, channels)
        self._size, self._sampling, self.crop, self._crops = size, sampling, crop, crops
        self._flip, self._train = flip, train
        self.together = crops
        is_jpeg = source.codec == "jpeg"
        rgb_kind: SampleKind = "JPEG frames" if is_jpeg else "compressed video"
        self.kind = "flow" if source.modality == "flow" else rgb_kind
        self.pack = source if is_jpeg and isinstance(source, VideoPack) else None
        self._last: tuple[int, Video, Sequence[Picture]] | None = None

    def __len__(self) -> int:
        return len(self.videos) * self.views

    @property
    def records_per_sample(self) -> int:
        return self._sampling.frames * self._sampling.run * PICTURES_A_FRAME[self.source.modality]

    def in_source(self, indices: np.ndarray) -> np.ndarray:
        return self.videos[indices // self.views]

    def describe(self, index: int) -> str:
        return self.source.describe(int(self.videos[index // self.views]))

    def advise(self, indices: Sequence[int], rng: RandomStreams) -> None:
        for row, index in enumerate(indices):
            choose = partial(self._frames, index, rng.select_row(row))
            self.source.advise_frames(int(self.videos[index // self.views]), choose)

    def read(self, index: int, rng: RandomStreams) -> Sample:
        video, pictures = self._clip(index, rng)
        geometry = self.sample_geometry(np.array([index]), np.array([video.size]), rng)
        return Sample(pictures, View.from_array(geometry.crops[0]))

    def find_records(self, indices: np.ndarray, rng: RandomStreams) -> np.ndarray:
        assert self.pack
        pack, videos = self.pack, self.in_source(indices)
        times = (pack.video(video).times() for video in videos)
        frames = self._sample_frames(indices, pack.lengths(1)[videos], times, rng)
        return pack.find_frame_records(videos, frames)

    def sample_geometry(
        self, indices: np.ndarray, source_sizes: np.ndarray, rng: RandomStreams
    ) -> Geometry:
        crops = self.crop.sample_crops(source_sizes, self._size, rng)
        if self._crops > 1:
            spread_crops(crops, self._size, indices % self._crops, self._crops)
        if self._flip:
            flip_at_random(crops, rng.counters)
        return Geometry(crops)

    def _clip(self, index: int, rng: RandomStreams) -> tuple[Video, Sequence[Picture]]:
        """The crops of a clip are consecutive, and share one decoding."""
        if self._last and self._last[0] == index // self._crops:
            return self._last[1:]
        video = self.source.video(int(self.videos[index // self.views]))
        pictures = video.pictures(self._frames(index, rng, video))
        if self._crops > 1 and len(pictures) * math.prod(video.size) <= _MAX_KEPT_PIXELS:
            for part in [pictures] if isinstance(pictures, Clip) else pictures:
                part.reused = True
            self._last = index // self._crops, video, pictures
        return video, pictures

    def _frames(self, index: int, rng: RandomStreams, video: Video) -> list[int]:
        times = (each.times() for each in [video])
        frames = self._sample_frames(np.array([index]), np.array([video.length]), times, rng)
        return frames[0].tolist()

    def _sample_frames(
        self,
        indices: np.ndarray,
        lengths: np.ndarray,
        times: Iterable[np.ndarray],
        rng: RandomStreams,
    ) -> np.ndarray:
        clips = None if self._train else indices % self.views // self._crops
        return self._sampling.sample_frames(lengths, times, clips, rng)
