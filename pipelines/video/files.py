"""Video files, read at exactly the frames that are asked for."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from .. import storage
from ..sources.files import Files
from ..sources.folders import Listing
from .base import VideoSource
from .color import normalize_color_matrix
from .containers import decode_packets, demux, open_stream, remux
from .decoding import HIDDEN, CodedVideo, Frames, compute_checksum, decode_run, ffmpeg_errors
from .index import Index, IndexStore

VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mkv", ".webm", ".mov", ".m4v", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".flv", ".wmv", ".ogv", ".3gp"),
    *(".m2ts", ".m2t", ".vob", ".asf", ".f4v", ".3g2", ".qt", ".divx", ".mxf"),
)
# Enough for a gradual intra refresh to complete before the requested frame.
_RETRY_KEY_MARGIN = 2


class VideoFiles(Files, VideoSource):
    def __init__(self, path: Path, listing: Listing, ranges: np.ndarray | None = None) -> None:
        """`ranges` has each sample's first and last frame, inclusive and numbered from 0."""
        super().__init__(path, listing)
        self._indexes, self._ranges = IndexStore(len(self)), ranges

    def video(self, index: int) -> "VideoFile":
        file = self.file(index)
        frame_range = None if self._ranges is None else self._ranges[index].tolist()
        return VideoFile(file, self._indexes.get(index, file), frame_range)

    def identity(self, index: int) -> str:
        name = self.name(index)
        return name if self._ranges is None else f"{name} {self._ranges[index].tolist()}"

    def advise(self, indices: Sequence[int]) -> None:
        for index in indices:
            storage.warm(self.file(index))


class VideoFile(CodedVideo):
    """Frame i equals frame i of a sequential decode, counted from the start of `frame_range`."""

    def __init__(self, file: str, index: Index, frame_range: Sequence[int] | None = None) -> None:
        self._file, self._index = file, index
        self.stored_size, self.orientation = index.stored_size, index.orientation
        self.codec = index.codec
        frame_count = len(index.times)
        self._first, last = frame_range or (0, frame_count - 1)
        # A range from the first frame may overshoot, since lists copy frame counts from headers.
        if self._first and last >= frame_count:
            raise ValueError(f"its range in the list ends after the file's {frame_count} frames")
        self.length = min(last + 1, frame_count) - self._first
        if self.length < 1:
            raise ValueError("its range in the list has no frames")

    def times(self) -> np.ndarray:
        times = self._index.times[self._first : self._first + self.length]
        return times - times[0]

    def decode(self, wanted: set[int]) -> Frames:
        height, width = self.stored_size
        requested = {self._first + number for number in wanted}
        if self._index.checksums is None:
            frames = self._decode_from_keys(requested, self._index.skip_nonreference)
        else:
            frames = self._decode_verified(requested, self._index.checksums)
        with closing(frames):
            for count, (number, frame) in enumerate(frames, 1):
                if count == len(requested):  # The file may have been overwritten while it was open.
                    self._index.pinned_file.validate_unchanged()
                frame = normalize_color_matrix(frame)
                if (frame.height, frame.width) != self.stored_size:
                    # `frame.reformat` shares a context, whose threads do not survive a fork.
                    frame = VideoReformatter().reformat(
                        frame, width, height, interpolation="BICUBIC", threads=1
                    )
                yield number - self._first, frame

    def excerpt(self, wanted: set[int], room: int) -> tuple[bytes, list[int]] | None:
        if not self._index.plain:
            return None
        runs, packets = self._runs({self._first + number for number in wanted}), []
        with ffmpeg_errors("it is damaged"), self._cursor() as cursor:
            for packet in cursor.packets(runs[0][0], runs[-1][1]):
                packets.append(packet)
                # A frame that is shown before its key frame refers to one that is left behind.
                if (room := room - packet.size) < 0 or packet.pts < packets[0].pts:
                    return None
            self._index.pinned_file.validate_unchanged()
            file, numbers = remux(
                packets, lambda output: output.add_stream_from_template(cursor.stream, True)
            )
        return file, [number - self._first for number in numbers]

    def _decode_from_keys(
        self, requested: set[int], skip_nonreference: bool, key_margin: int = 0
    ) -> Frames:
        with self._cursor() as cursor:
            for key, last in self._runs(requested, key_margin):
                packets = cursor.packets(key, last)
                decoder = cursor.stream.codec_context
                yield from decode_run(decoder, packets, requested, skip_nonreference)

    def _decode_verified(self, requested: set[int], checksums: np.ndarray) -> Frames:
        """Accept a frame after a seek only if it matches the checksum of the sequential decode."""
        pending = deque(sorted(requested))
        for skip, key_margin in ((self._index.skip_nonreference, 0), (False, _RETRY_KEY_MARGIN)):
            frames = self._decode_from_keys(set(pending), skip, key_margin)
            with suppress(av.FFmpegError), closing(frames):
                for number, frame in frames:
                    if compute_checksum(frame) != checksums[pending[0]] or number != pending[0]:
                        break
                    yield pending.popleft(), frame
                    if not pending:
                        return
        with open_stream(self._file) as stream:
            sequence = enumerate(decode_packets(stream, demux(stream)))
            for number, frame in islice(sequence, pending[0], pending[-1] + 1):
                if number in requested:
                    yield number, frame

    def _runs(self, wanted: set[int], key_margin: int = 0) -> list[tuple[int, int]]:
        """Return the key and the last packet of each run, starting `key_margin` keys early."""
        numbers, keys = self._index.numbers, self._index.keys
        places = np.flatnonzero(np.isin(numbers, list(wanted), kind="table"))
        # By the order of showing: in an open group, frames after a key can need the key before.
        shown = np.maximum.accumulate(numbers[keys[1:]])
        starts = np.searchsorted(shown, numbers[places], side="right")
        starts = np.maximum(starts - key_margin, 0)
        runs: list[tuple[int, int]] = []
        for key, place in sorted(zip(starts.tolist(), places.tolist(), strict=True)):
            if runs and keys[key] <= runs[-1][1] + 1:
                runs[-1] = runs[-1][0], max(runs[-1][1], place)
            else:
                runs.append((key, place))
        return runs

    @contextmanager
    def _cursor(self) -> Iterator["_Cursor"]:
        self._index.pinned_file.validate_unchanged()
        with ExitStack() as stack:
            yield _Cursor(self._file, self._index, stack)


class _Cursor:
    """Reads a file's packets, and always knows which one it has."""

    def __init__(self, file: str, index: Index, stack: ExitStack) -> None:
        self._file, self._index, self._stack = file, index, stack
        # It has state that later key frames may not repeat: a palette, or the encoder's version.
        self._needs_first_packet = index.checksums is not None and index.codec != "h264"
        self._open()

    def packets(self, key: int, last: int) -> Iterator[Any]:
        """From a key up to a packet, with frame numbers for `pts`. Keys must be asked in order."""
        if key and self._needs_first_packet:
            self.stream.codec_context.decode(next(demux(self.stream)))
        self._needs_first_packet = False
        place, packets = self._seek(key) if key else (0, demux(self.stream))
        first = self._index.keys[key]
        numbers = self._index.numbers[first : last + 1].tolist()
        return map(_numbered, numbers, islice(packets, first - place, None))

    def _open(self) -> None:
        self.stream = self._stack.enter_context(open_stream(self._file))

    def _seek(self, key: int) -> tuple[int, Iterator[av.Packet]]:
        """A seek may land anywhere, so aim earlier until it lands on a known key that will do."""
        index, step = self._index, 0
        while step < key:
            try:
                self.stream.container.seek(int(index.key_stamps[key - step]), stream=self.stream)
            except av.FFmpegError:
                break
            packets = demux(self.stream)
            landed = next((packet for packet in packets if packet.is_keyframe), None)
            found = np.flatnonzero(index.key_offsets[: key + 1] == getattr(landed, "pos", None))
            if landed and len(found):
                return index.keys[found[0]], chain([landed], packets)
            step = 2 * step + 1
        self._open()
        return 0, demux(self.stream)


def _numbered(number: int, packet: av.Packet) -> av.Packet:
    packet.pts = None if number == HIDDEN else number
    return packet
