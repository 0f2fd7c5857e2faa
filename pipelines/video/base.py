"""What every kind of video, and every source of videos, provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from tqdm import tqdm

from ..crops import Size
from ..errors import DataError
from ..parallel import map_samples
from ..pictures import Picture
from ..sources.base import Source

Modality = Literal["rgb", "flow"]
PICTURES_A_FRAME = {"rgb": 1, "flow": 2}


class Video(ABC):
    """Frames that are numbered from 0. Its methods raise ValueError where the data is damaged."""

    length: int

    @property
    @abstractmethod
    def size(self) -> Size:
        """Of an upright frame."""

    @abstractmethod
    def pictures(self, numbers: Sequence[int]) -> Sequence[Picture]:
        """These frames, in any order and with any repeats. A frame of flow is x, then y."""

    @abstractmethod
    def times(self) -> np.ndarray:
        """When each frame is shown, in seconds after the first."""


class VideoSource(Source, ABC):
    modality: Modality = "rgb"
    codec: str | None = None
    """How every video is stored: `jpeg` or `h264`. None if each file has its own way."""
    timed = True
    """Whether its videos know their frames' times."""

    @abstractmethod
    def video(self, index: int) -> Video: ...

    def advise_frames(self, index: int, choose: Callable[[Video], Sequence[int]]) -> None:
        """Start fetching the frames that `choose` picks, or else the video, without waiting."""
        self.advise([index])

    def lengths(self, workers: int) -> np.ndarray:
        """The frames in each video, or -1 for one that cannot be read."""
        outcomes = map_samples(
            self, lambda i: self.video(i).length, np.arange(len(self)), workers, 8
        )
        counted = tqdm(outcomes, "indexing", len(self), leave=False, unit="", disable=None)
        return np.array([-1 if isinstance(length, DataError) else length for _, length in counted])
