"""Which packet of a file shows which frame, and where decoding can start."""

import fcntl
import os
import pickle
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import av
import numpy as np

from ..crops import Size
from ..pinned_file import PinnedFile
from ..ring import shared_array
from .bitstream import PARSERS, IrregularStreamError, PacketParser
from .color import normalize_color_matrix
from .containers import check_whole, decode_packets, demux, open_stream
from .decoding import HIDDEN, compute_checksum, ffmpeg_errors

MAX_FRAMES = 5_000_000
# These store each packet's presentation time.
_TIMED_FORMATS = ("mov", "matroska")
# Other decoders ignore `skip_frame`, or have no non-reference frames.
_SKIPPING_CODECS = ("h264", "hevc", "mpeg4", "mpeg2video")
# EXIF's orientation, by the signs of the display matrix's a, b, c and d.
_ORIENTATIONS = {
    (0, 0, 0, 0): 1,
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_UNSPECIFIED, _BT470BG, _SMPTE170M, _FULL_RANGE = 2, 5, 6, 2


class Index(NamedTuple):
    numbers: np.ndarray
    """The frame that each packet shows, or HIDDEN."""
    keys: np.ndarray
    """The packets that decoding can start from: the first, and key frames that can be told."""
    key_offsets: np.ndarray
    """Where they are in the file, which is how they are known after a seek."""
    key_stamps: np.ndarray
    times: np.ndarray
    stored_size: Size
    orientation: int
    codec: str
    plain: bool
    """Whether it is upright 8-bit 4:2:0 in BT.601, with a frame in each packet."""
    skip_nonreference: bool
    checksums: np.ndarray | None
    """Of each frame in a sequential decode. None if decoding from `keys` is known to be exact."""
    pinned_file: PinnedFile


class _Packet(NamedTuple):
    pts: int | None
    dts: int | None
    offset: int | None
    key: bool
    discard: bool


class _Scan(NamedTuple):
    packets: list[_Packet]
    frame_packets: list[int]
    """For each frame, the index of the packet that produced it."""
    first_frame: av.VideoFrame
    skip_nonreference: bool
    checksums: np.ndarray | None = None


def build_index(file: str) -> Index:
    """Frame counts in headers are often wrong, so every packet is counted."""
    pinned_file = PinnedFile(file)
    with ffmpeg_errors("it is damaged"):
        with open_stream(file) as stream:
            check_whole(file, stream)
            _validate_frame_count(len(stream.index_entries))
            codec = stream.codec_context.codec.canonical_name
            if not (stream.container.format.name.startswith(_TIMED_FORMATS) and codec in PARSERS):
                return _make_index(stream, _scan_frames(stream), pinned_file)
            with suppress(IrregularStreamError, IndexError):
                scan = _scan_headers(stream, PARSERS[codec](stream.codec_context))
                return _make_index(stream, scan, pinned_file)
        with open_stream(file) as stream:
            return _make_index(stream, _scan_frames(stream), pinned_file)


def _scan_headers(stream: Any, parser: PacketParser) -> _Scan:
    """Order the frames by their timestamps, and decode only the first few."""
    packets: list[_Packet] = []
    remaining = _record_packets(stream, packets, parser)
    frames = decode_packets(stream, remaining)
    first_frame = next(frames, None)
    # An interlaced stream may have a packet for each field.
    if first_frame is None or first_frame.interlaced_frame:
        raise IrregularStreamError
    decoded = [first_frame.pts, *(f.pts for f in islice(frames, parser.probe_frame_count - 1))]
    for _ in remaining:
        pass
    timestamps: list[Any] = [packet.pts for packet in packets]
    if None in timestamps or not packets[0].key:
        raise IrregularStreamError
    # A stream that was remuxed from AVI or Annex B has guessed timestamps.
    parser.validate_timestamps(timestamps)
    visible = [index for index, packet in enumerate(packets) if not packet.discard]
    frame_packets = sorted(visible, key=timestamps.__getitem__)
    has_repeats = len({timestamps[index] for index in visible}) < len(visible)
    if has_repeats or frame_packets[: len(decoded)] != decoded:
        raise IrregularStreamError
    return _Scan(packets, frame_packets, first_frame, parser.can_skip_nonreference)


def _scan_frames(stream: Any) -> _Scan:
    """Decode every frame, and keep checksums to verify what is decoded after a seek."""
    packets: list[_Packet] = []
    first_frame, frame_packets, checksums = None, [], []
    for frame in decode_packets(stream, _record_packets(stream, packets)):
        first_frame = first_frame or frame
        frame_packets.append(len(packets) - 1 if frame.pts is None else frame.pts)
        checksums.append(compute_checksum(frame))
    if first_frame is None:
        raise ValueError("none of its frames can be decoded")
    skips = stream.codec_context.name in _SKIPPING_CODECS
    return _Scan(packets, frame_packets, first_frame, skips, np.array(checksums, np.uint32))


def _record_packets(
    stream: Any, records: list[_Packet], parser: PacketParser | None = None
) -> Iterator[av.Packet]:
    """Append each packet's metadata to `records`, and yield it with its index for `pts`."""
    for index, packet in enumerate(demux(stream)):
        _validate_frame_count(index + 1)
        is_key = packet.is_keyframe
        if parser:
            is_exact = parser.is_random_access_point(memoryview(packet))
            if is_key and (not is_exact or packet.has_sidedata("new_extradata")):
                raise IrregularStreamError
        records.append(_Packet(packet.pts, packet.dts, packet.pos, is_key, packet.is_discard))
        packet.pts = index
        yield packet


def _validate_frame_count(frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")


def _make_index(stream: Any, scan: _Scan, pinned_file: PinnedFile) -> Index:
    packets, frame_packets, first_frame, skip_nonreference, checksums = scan
    frame_count = len(frame_packets)
    numbers = np.full(len(packets), HIDDEN, np.int32)
    numbers[frame_packets] = np.arange(frame_count)

    offsets = Counter(packet.offset for packet in packets if packet.key)
    keys = [0] + [
        index
        for index, packet in enumerate(packets)
        if index and packet.key and packet.offset and offsets[packet.offset] == 1
        if numbers[index] != HIDDEN and _stamp(packet) is not None
    ]
    stamps = sorted({stamp for i in frame_packets if (stamp := _stamp(packets[i])) is not None})
    if len(stamps) == frame_count:
        times = np.array(stamps) * float(stream.time_base)
    else:
        times = np.arange(frame_count) / float(stream.guessed_rate or 25)
    orientation = _get_orientation(first_frame)
    is_regular = checksums is None and frame_count == len(packets)
    is_plain = is_regular and orientation == 1 and _is_bt601(first_frame)
    normalize_color_matrix(first_frame)  # Reports an unsupported matrix before any clip is read.
    return Index(
        numbers,
        np.array(keys),
        np.array([packets[key].offset or -1 for key in keys]),
        np.array([_stamp(packets[key]) or 0 for key in keys]),
        (times - times[0]).astype(np.float32),
        (first_frame.height, first_frame.width),
        orientation,
        stream.codec_context.codec.canonical_name,
        is_plain,
        skip_nonreference,
        checksums,
        pinned_file,
    )


def _stamp(packet: _Packet) -> int | None:
    return packet.dts if packet.pts is None else packet.pts


def _get_orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    # Each row is normalized separately, since the matrix may also scale one axis.
    rows = abs(corner).reshape(2, 2)
    is_significant = rows > rows.max(1, keepdims=True) * np.tan(np.radians(1))
    signs = tuple((np.sign(corner) * is_significant.ravel()).astype(int).tolist())
    if signs not in _ORIENTATIONS:
        raise ValueError(
            f"its display matrix has a rotation of {frame.rotation} degrees or a shear, "
            "and only multiples of 90 degrees are supported"
        )
    return _ORIENTATIONS[signs]


def _is_bt601(frame: Any) -> bool:
    limited = frame.format.name == "yuv420p" and frame.color_range != _FULL_RANGE
    return limited and frame.colorspace in (_UNSPECIFIED, _BT470BG, _SMPTE170M)


class IndexStore:
    """Indexes that a process and its forks share, in a temporary file that has no name."""

    def __init__(self, count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._extents = shared_array((count, 2), np.int64)

    def get(self, place: int, file: str) -> Index:
        descriptor = self._file.fileno()
        if size := int(self._extents[place, 1]):
            # Only `get` writes these bytes, and no other program can open them.
            return pickle.loads(
                zlib.decompress(os.pread(descriptor, size, self._extents[place, 0]))
            )
        index = build_index(file)
        data = zlib.compress(pickle.dumps(index), 1)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            end = os.fstat(descriptor).st_size
            if not self._extents[place, 1] and os.pwrite(descriptor, data, end) == len(data):
                self._extents[place, 0] = end
                self._extents[place, 1] = len(data)  # Last, as readers take no lock.
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)
        return index
