"""Video records, and the packs that hold them. docs/video.md describes the format."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..crops import Size
from ..packs.images import record_picture
from ..packs.reader import Pack
from ..pictures import Picture
from .base import PICTURES_A_FRAME, Video, VideoSource
from .containers import remux
from .decoding import CodedVideo, Frames, decode_run
from .frame_folders import ImageSequence

GROUP = 8
"""Frames from one key frame to the next."""
LENGTHS = "frames"
"""The table with each video's length."""
_SIZE, _TIMES, _PIXELS = range(3)
_SIZE_RECORD = struct.Struct("<II")
# A packet's frame within the group, and its size.
_PACKET = np.dtype([("frame", "u1"), ("size", "<u4")])


def leading_records(size: Size, times: np.ndarray) -> list[bytes]:
    return [_SIZE_RECORD.pack(*size), b"\0" + times.astype("<f4").tobytes()]


def group_record(packets: Sequence[Any]) -> bytes:
    table = np.array([(packet.pts % GROUP, packet.size) for packet in packets], _PACKET)
    return b"".join([bytes([len(packets)]), table.tobytes(), *map(bytes, packets)])


def group_packets(record: bytes, group: int) -> list[av.Packet]:
    """In the order of decoding, with frame numbers for `pts`."""
    table = np.frombuffer(record, _PACKET, record[0], 1).tolist()
    packets: list[av.Packet] = []
    at = 1 + len(table) * _PACKET.itemsize
    if not table or at + sum(size for _, size in table) != len(record):
        raise ValueError("its record is damaged")
    for frame, size in table:
        # FFmpeg reads past a packet's end, so it must be the one to allocate and pad it.
        packet: av.Packet = av.Packet(size)
        packet.update(record[at : (at := at + size)])
        packet.pts, packet.is_keyframe = group * GROUP + frame, not packets
        packets.append(packet)
    return packets


def h264_decoder() -> Any:
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    return decoder


@cache
def _idle_decoders(process: int) -> list[Any]:
    """Kept, since a new decoder allocates its frames afresh."""
    return []


class VideoPack(Pack, VideoSource):
    kind = "videos"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.codec, self.modality = (self.manifest["options"][k] for k in ("codec", "modality"))
        self._lengths = self.tables[LENGTHS.encode()].view("<i8")
        self.timed = self.get_extent(0, _TIMES)[1] > 1

    def video(self, index: int) -> "_PackedGroups | _PackedFrames":
        kind = _PackedGroups if self.codec == "h264" else _PackedFrames
        return kind(self, index, int(self._lengths[index]))

    def lengths(self, workers: int) -> np.ndarray:
        return self._lengths

    def find_frame_records(self, videos: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return the record of each JPEG in N×T `frames`. A frame of flow has two: x, then y."""
        per_frame = PICTURES_A_FRAME[self.modality]
        parts = (frames[..., None] * per_frame + np.arange(per_frame)).reshape(len(frames), -1)
        return self.find_records(videos[:, None], _PIXELS + parts)

    def advise_frames(self, index: int, choose: Callable[[Video], Sequence[int]]) -> None:
        video = self.video(index)
        parts = {_PIXELS + part for part in video.parts(choose(video))}
        self.advise_records(index, sorted(parts | {_SIZE} if self.codec == "h264" else parts))


class _Packed:
    def __init__(self, pack: VideoPack, index: int, length: int) -> None:
        self._pack, self._index, self.length = pack, index, length

    @cached_property
    def stored_size(self) -> Size:
        record = self._pack.record(self._index, _SIZE)
        if len(record) != _SIZE_RECORD.size:
            raise ValueError("its record is damaged")
        return _SIZE_RECORD.unpack(record)

    def times(self) -> np.ndarray:
        return np.frombuffer(self._pack.record(self._index, _TIMES), "<f4", offset=1)

    def _records(self, parts: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        for part in sorted(set(parts)):
            yield part, self._pack.record(self._index, _PIXELS + part)


class _PackedFrames(_Packed, ImageSequence):
    def __init__(self, pack: VideoPack, index: int, length: int) -> None:
        _Packed.__init__(self, pack, index, length)
        ImageSequence.__init__(self, length, pack.modality)

    @property
    def size(self) -> Size:
        return self.stored_size

    def pictures(self, numbers: Sequence[int]) -> Sequence[Picture]:
        parts = self.parts(numbers)
        opened = {part: record_picture(record) for part, record in self._records(parts)}
        self.stored_size = opened[parts[0]].upright_size  # Spares a read.
        return [opened[part] for part in parts]


class _PackedGroups(_Packed, CodedVideo):  # type: ignore[override]
    codec = "h264"

    def parts(self, numbers: Iterable[int]) -> list[int]:
        return [number // GROUP for number in numbers]

    def decode(self, wanted: set[int]) -> Frames:
        idle = _idle_decoders(os.getpid())
        decoder = idle.pop() if idle else h264_decoder()
        try:
            for packets in self._groups(wanted):
                yield from decode_run(decoder, packets, wanted)
        finally:
            idle.append(decoder)

    def excerpt(self, wanted: set[int], room: int) -> tuple[bytes, list[int]] | None:
        packets = [packet for group in self._groups(wanted) for packet in group]
        if sum(packet.size for packet in packets) > room:
            return None
        height, width = (side + side % 2 for side in self.stored_size)
        return remux(
            packets, lambda out: out.add_mux_stream("h264", 25, width=width, height=height)
        )

    def _groups(self, wanted: set[int]) -> Iterator[list[av.Packet]]:
        """The packets of each group that has a wanted frame, up to the last such frame."""
        for group, record in self._records(self.parts(wanted)):
            packets = group_packets(record, group)
            while packets and packets[-1].pts not in wanted:
                packets.pop()
            yield packets
