"""Decodes chosen frames of a compressed stream, and as few others as it can."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from isal.isal_zlib import crc32

from ..crops import Size
from ..pictures import Picture, Region, Scratch
from .base import Video

HIDDEN = -1
"""The frame number of a packet that shows nothing."""

Frames = Generator[tuple[int, av.VideoFrame], None, None]

# One for the process, since setting it up costs more than converting a frame.
_TO_RGB = VideoReformatter()


@contextmanager
def ffmpeg_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"{cause} ({error.strerror})") from None


def decode_run(
    decoder: Any, packets: Iterable[av.Packet], requested: set[int], skip_nonreference: bool = True
) -> Frames:
    """Decode packets that start at a key frame, and whose `pts` is their frame's number."""
    decoder.flush_buffers()
    for packet in packets:
        skip = skip_nonreference and packet.pts not in requested
        decoder.skip_frame = "NONREF" if skip else "DEFAULT"
        yield from ((f.pts, f) for f in decoder.decode(packet) if f.pts in requested)
    yield from ((f.pts, f) for f in decoder.decode(None) if f.pts in requested)


def compute_checksum(frame: av.VideoFrame) -> int:
    """Return a CRC-32 of the frame's pixels and color tags, without the row padding."""
    checksum = crc32(bytes([frame.colorspace, frame.color_range]))
    planes, components = frame.planes, frame.format.components
    if len(planes) != len(components) or planes[0].line_size < 0:
        rgb = _TO_RGB.reformat(frame, format="rgb24", src_colorspace=Colorspace.ITU601, threads=1)
        return crc32(rgb.to_ndarray().tobytes(), checksum)
    sample_bytes = (components[0].bits + 7) // 8
    for plane in planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
        checksum = crc32(rows[:, : plane.width * sample_bytes].tobytes(), checksum)
    return checksum


class FramePicture(Picture):
    """A decoded frame. It becomes RGB, by its own matrix and range, only when it is rendered."""

    def __init__(self, frame: av.VideoFrame, stored_size: Size, orientation: int) -> None:
        super().__init__(*stored_size, orientation)
        self.frame = frame

    def decode(self, top: int, left: int, bottom: int, right: int, scratch: Scratch) -> Region:
        with ffmpeg_errors("its colours cannot be converted"):
            rgb = _TO_RGB.reformat(self.frame, format="rgb24", threads=1).to_ndarray()
        pixels = scratch.pixels(bottom - top, right - left)
        np.copyto(pixels, rgb[top:bottom, left:right])
        return Region(pixels, top, left)


class CodedVideo(Video):
    """A video whose frames depend on one another."""

    stored_size: Size
    orientation = 1
    codec: str

    @property
    def size(self) -> Size:
        height, width = self.stored_size
        return (width, height) if self.orientation > 4 else (height, width)

    def pictures(self, numbers: Sequence[int]) -> "Clip":
        return Clip(self, numbers)

    @abstractmethod
    def decode(self, wanted: set[int]) -> Frames:
        """The wanted frames with their numbers, in rising order."""

    @abstractmethod
    def excerpt(self, wanted: set[int], room: int) -> tuple[bytes, list[int]] | None:
        """A small file with the wanted frames, and the number here of each frame in it.

        None if it needs more than `room` bytes, or another decoder might give other pixels.
        """


class Clip(Sequence[Picture]):
    """Frames that are decoded as they are iterated, so that few are in memory at once."""

    reused = False
    """Set where several crops follow, so that the frames are kept for them."""

    def __init__(self, video: CodedVideo, numbers: Sequence[int]) -> None:
        self.video, self.numbers = video, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: Any) -> Any:
        return list(self)[place]

    def __iter__(self) -> Iterator[FramePicture]:
        return iter(self._kept) if self.reused else self._decode()

    @cached_property
    def _kept(self) -> list[FramePicture]:
        return list(self._decode())

    def _decode(self) -> Iterator[FramePicture]:
        video = self.video
        last_use = {number: place for place, number in enumerate(self.numbers)}
        held: dict[int, av.VideoFrame] = {}
        with ffmpeg_errors("it is damaged"), closing(video.decode(set(last_use))) as frames:
            for place, number in enumerate(self.numbers):
                while number not in held:
                    if not (decoded := next(frames, None)):
                        raise ValueError(f"it is damaged: frame {number} does not decode")
                    held[decoded[0]] = decoded[1]
                frame = held.pop(number) if last_use[number] == place else held[number]
                yield FramePicture(frame, video.stored_size, video.orientation)
