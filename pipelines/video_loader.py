"""Batches of clips from packs, video files and folders of frames."""

import logging
import os
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from .backends.base import Batch
from .crops import CenterCrop, Crop, RandomResizedCrop
from .errors import DataError
from .loader import BackendName, Loader, as_size, require, require_one_of
from .resources import usable_cores
from .sources.base import UNLABELLED
from .video.base import Modality, VideoSource
from .video.opening import open_videos
from .video.reader import VideoReader
from .video.sampling import Sampling, SamplingName

log = logging.getLogger(__name__)

FLOW_PAIRS, FLOW_MEAN, FLOW_STD = 5, (0.5,), (0.226,)


class VideoLoader(Loader):
    """Yields `(inputs, targets)` on the device, with inputs shaped N×3×T×H×W.

    In evaluation each video gives `clips` × `crops` consecutive samples. docs/video.md explains
    the arguments; `options` are the keyword arguments of `Loader`.
    """

    source: VideoSource
    _reader: VideoReader

    def __init__(
        self,
        source: str | os.PathLike | VideoSource,
        batch_size: int = 8,
        size: int | Sequence[int] = 224,
        frames: int = 8,
        sampling: SamplingName = "uniform",
        stride: int = 1,
        train: bool = True,
        backend: BackendName = "auto",
        workers: int | None = None,
        seed: int = 0,
        normalize: bool = True,
        cache: Literal["auto"] | bool = "auto",
        *,
        frames_per_group: int = 1,
        fps: float | None = None,
        clips: int = 1,
        crops: int = 1,
        crop: Crop | None = None,
        flip: bool | None = None,
        flip_pairs: Sequence[tuple[int | str, int | str]] = (),
        modality: Modality = "rgb",
        multi_label: bool | None = None,
        min_frames: int = 0,
        labelled: bool = True,
        **options: Any,
    ) -> None:
        require_one_of("modality", modality, get_args(Modality))
        run = FLOW_PAIRS if modality == "flow" else 1
        rule = Sampling(sampling, frames, stride, frames_per_group, clips, fps, run)
        _check_sampling(rule)
        require_one_of("crops", crops, (1, 3, 5, 10))
        crop = crop or (RandomResizedCrop() if train else CenterCrop())
        if clips * crops > 1 and (train or options.get("fraction", 1) < 1):
            raise DataError("clips and crops are for evaluation only, and with no fraction")
        require("crops", crops, crops == 1 or isinstance(crop, CenterCrop), "1 with a random crop")
        require("crops", crops, crops < 10 or not flip_pairs, "under 10 if flips change labels")

        if not isinstance(source, VideoSource):
            source = open_videos(source, labelled, modality)
        if fps and not source.timed:
            raise DataError(f"fps: the frames of {source.path} have no times; sample by frame")
        videos = _long_enough(source, min_frames, workers or usable_cores())
        self.too_short = len(source) - len(videos)
        """Videos that `min_frames` leaves out."""
        self.views = clips * crops
        self.protocol = (
            f"{clips} clip{'s' * (clips > 1)} × {crops} crop{'s' * (crops > 1)}, {frames} frames, "
            + (f"stride {stride}" if sampling == "dense" else "uniform")
            + (f" at {fps:g} fps" if fps else "")
        )
        flips = train if flip is None else flip
        reader = VideoReader(source, videos, as_size(size), rule, crop, crops, flips, train)
        if modality == "flow":
            options = {"mean": FLOW_MEAN, "std": FLOW_STD} | options
        super().__init__(
            reader, batch_size, train, backend, workers, seed, normalize, cache, **options
        )
        self.multi_label = self._labels.ndim > 1 if multi_label is None else multi_label
        if self._labels.ndim > 1 and not self.multi_label:
            raise DataError(f"{source.path} has several labels for a video: it is multi-label")
        self._mirror_labels = self._pair_labels(flip_pairs) if flip_pairs else None

    def _indices(self, batch: Batch) -> np.ndarray:
        return self._reader.in_source(batch.indices)

    def _targets(self, batch: Batch) -> np.ndarray:
        labels = super()._targets(batch).reshape(len(batch.indices), -1)
        if self._mirror_labels is not None:
            labels = np.where(batch.mirrored[:, None], self._mirror_labels[labels], labels)
        if not self.multi_label:
            return labels[:, 0]
        return (labels[..., None] == np.arange(self.num_classes)).any(1).astype(np.float32)

    def _pair_labels(self, pairs: Sequence[tuple[int | str, int | str]]) -> np.ndarray:
        """Each label's mirror image. The last entry keeps UNLABELLED as it is."""
        numbers = {str(number): number for number in range(self.num_classes)}
        numbers |= {name: number for number, name in enumerate(self.classes or ())}
        mirrors = np.append(np.arange(self.num_classes), UNLABELLED)
        for pair in pairs:
            known = len(pair) == 2 and all(str(label) in numbers for label in pair)
            require("flip_pairs", pair, known, f"pairs among the {self.num_classes} classes")
            left, right = (numbers[str(label)] for label in pair)
            free = mirrors[left] == left and mirrors[right] == right
            require("flip_pairs", pair, free, "pairs with no class in common")
            mirrors[[left, right]] = right, left
        return mirrors


def _check_sampling(rule: Sampling) -> None:
    require_one_of("sampling", rule.kind, get_args(SamplingName))
    for name in ("frames", "stride", "frames_per_group", "clips"):
        require(name, getattr(rule, name), getattr(rule, name) >= 1, "positive")
    require("fps", rule.fps, rule.fps is None or rule.fps > 0, "positive")
    per_group = rule.frames_per_group
    if rule.kind == "dense":
        require("frames_per_group", per_group, per_group == 1, "1 with dense sampling")
    else:
        require("stride", rule.stride, rule.stride == 1, "1 with uniform sampling")
        require("frames_per_group", per_group, rule.frames % per_group == 0, "a divisor of frames")


def _long_enough(source: VideoSource, min_frames: int, workers: int) -> np.ndarray:
    require("min_frames", min_frames, min_frames >= 0, "zero or more")
    if not min_frames:
        return np.arange(len(source))
    lengths = source.lengths(max(workers, 1))
    videos = np.flatnonzero((lengths >= min_frames) | (lengths < 0))  # Bad ones are named later.
    if not len(videos):
        raise DataError(f"min_frames: no video in {source.path} has {min_frames} frames")
    if short := len(source) - len(videos):
        counts = short, len(source), source.path, min_frames
        log.warning("Leaving out %d of %d videos in %s: they have under %d frames", *counts)
    return videos
