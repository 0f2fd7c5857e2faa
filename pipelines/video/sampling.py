"""Which frames of a video make a clip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numba
import numpy as np

from ..sampling.rng import COUNTERS, RandomStreams, sample_integer

SamplingName = Literal["uniform", "dense"]
_INTEGERS = numba.int64[::1]


@dataclass(frozen=True)
class Sampling:
    """docs/video.md states the rules."""

    kind: SamplingName
    frames: int
    stride: int = 1
    frames_per_group: int = 1
    clips: int = 1
    fps: float | None = None
    run: int = 1
    """Consecutive frames that are taken at each chosen one, as for flow."""

    def sample_frames(
        self,
        lengths: np.ndarray,
        times: Iterable[np.ndarray],
        clips: np.ndarray | None,
        rng: RandomStreams,
    ) -> np.ndarray:
        """Return N × (frames * run) frame numbers: of the evaluation `clips`, or random for None.

        `times` yields each video's frame times, and is consumed only with `fps`.
        """
        counts = np.maximum(lengths - self.run + 1, 1)
        if self.fps:
            usable = [each[:count] for each, count in zip(times, counts, strict=True)]
            tick_counts = np.array([int(each[-1] * self.fps + 1e-3) + 1 for each in usable])
            starts = self.sample_starts(tick_counts, clips, rng)
            for ticks, each in zip(starts, usable, strict=True):
                ticks[:] = np.searchsorted((each[1:] + each[:-1]) / 2, ticks / self.fps)
        else:
            starts = self.sample_starts(counts, clips, rng)
        if self.run == 1:
            return starts
        numbers = (starts[..., None] + np.arange(self.run)).reshape(len(starts), -1)
        return np.minimum(numbers, lengths[:, None] - 1)

    def sample_starts(
        self, counts: np.ndarray, clips: np.ndarray | None, rng: RandomStreams
    ) -> np.ndarray:
        """Return N × `frames` indices, each below its row's count."""
        if self.kind == "dense":
            return _sample_dense(counts, clips, self.frames, self.stride, self.clips, rng.counters)
        if clips is None:
            return _sample_uniform(counts, self.frames, self.frames_per_group, rng.counters)
        return _compute_centers(counts, clips, self.frames, self.clips)


@numba.njit((_INTEGERS, numba.optional(_INTEGERS), *[numba.int64] * 3, COUNTERS), cache=True)
def _sample_dense(
    counts: np.ndarray,
    clips: np.ndarray | None,
    frame_count: int,
    stride: int,
    clip_count: int,
    counters: np.ndarray,
) -> np.ndarray:
    starts = np.empty((len(counts), frame_count), np.int64)
    for row, count in enumerate(counts):
        if clips is None:
            first = sample_integer(counters, row, max(count - (frame_count - 1) * stride, 1))
        else:
            first = max(count - frame_count * stride, 0) * clips[row] // max(clip_count - 1, 1)
        for frame in range(frame_count):
            starts[row, frame] = (first + frame * stride) % count
    return starts


@numba.njit((_INTEGERS, numba.int64, numba.int64, COUNTERS), cache=True)
def _sample_uniform(
    counts: np.ndarray, frame_count: int, frames_per_group: int, counters: np.ndarray
) -> np.ndarray:
    starts = np.empty((len(counts), frame_count), np.int64)
    group_count, slots = frame_count // frames_per_group, np.empty(frames_per_group, np.int64)
    for row, count in enumerate(counts):
        slot_count = max(count // group_count, frames_per_group)
        # Without replacement, in rising order: each value skips the slots that are taken.
        for taken_count in range(frames_per_group):
            slot = sample_integer(counters, row, slot_count - taken_count)
            for index in range(taken_count):
                if slot >= slots[index]:
                    slot += 1
                else:
                    slot, slots[index] = slots[index], slot
            slots[taken_count] = slot
        # Groups have a fractional length, so that the last frames are sampled too.
        shift = sample_integer(counters, row, count)
        for frame in range(frame_count):
            index = frame // frames_per_group * slot_count + slots[frame % frames_per_group]
            starts[row, frame] = (index * count + shift) // (group_count * slot_count)
    return starts


@numba.njit((_INTEGERS, _INTEGERS, numba.int64, numba.int64), cache=True)
def _compute_centers(
    counts: np.ndarray, clips: np.ndarray, frame_count: int, clip_count: int
) -> np.ndarray:
    starts = np.empty((len(counts), frame_count), np.int64)
    for row, count in enumerate(counts):
        tick = count / frame_count
        offset = min(max(clips[row] + 1 - math.ceil(clip_count / 2), -tick / 2), tick / 2 - 1e-4)
        for frame in range(frame_count):
            starts[row, frame] = int(tick / 2 + offset + frame * tick)
    return starts
