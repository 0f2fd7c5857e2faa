"""Opens users' video files safely, and writes small ones in memory."""

import io
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av

from ..pictures import MAX_PIXELS
from .decoding import ffmpeg_errors

# Named, because other formats are playlists or scripts that make FFmpeg open further files.
_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,mxf"
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@contextmanager
def open_stream(file: str) -> Iterator[Any]:
    """The file's main video stream, as FFmpeg ranks them, with a single-threaded decoder."""
    status = Path(file).stat()
    if not (stat.S_ISREG(status.st_mode) and status.st_size):
        raise ValueError("the file is empty" if stat.S_ISREG(status.st_mode) else "it is no file")
    with ffmpeg_errors("it is cut short, or is not a video in a supported format"):
        container = av.open(
            f"file:{file}",
            container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "file"},
            options=_DECODER_OPTIONS,  # Probing the streams decodes a frame.
            metadata_errors="ignore",
        )
    with container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            found = "only audio" if container.streams.audio else "nothing to decode"
            raise ValueError(f"it has no video stream, {found}")
        if stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for its video")
        # Workers are the parallelism, and a threaded decoder can hang when it is left early.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        yield stream


def demux(stream: Any) -> Iterator[av.Packet]:
    """Yield the stream's non-empty packets, from the container's current position."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def decode_packets(stream: Any, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """Yield every frame of `packets`, including those that the decoder holds at the end."""
    for packet in chain(packets, [None]):
        yield from stream.codec_context.decode(packet)


def check_whole(file: str, stream: Any) -> None:
    """Demuxers take the early end of a file for the end of the video."""
    with Path(file).open("rb") as opened:
        head, size = opened.read(128), opened.seek(0, io.SEEK_END)
    declared = 0
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        declared = 8 + int.from_bytes(head[4:8], "little")
    elif "matroska" in stream.container.format.name:
        declared = _segment_end(head)
    elif "mov" in stream.container.format.name and len(entries := stream.index_entries):
        declared = (last := entries[len(entries) - 1]).pos + last.size
    if size < declared:
        raise ValueError(f"it is cut short: it has {size:,} bytes of at least {declared:,}")


def _segment_end(head: bytes) -> int:
    """0 if it is unknown, as in a live recording."""
    before, found, field = head.partition(_MATROSKA_SEGMENT)
    width = 9 - field[0].bit_length() if field else 0
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(field[:width], "big") & unknown
    return 0 if size == unknown else len(before + found) + width + size


def remux(packets: Sequence[Any], add_stream: Callable[[Any], Any]) -> tuple[bytes, list[int]]:
    """An MP4 of packets whose `pts` is a frame number, and those numbers in their new order."""
    numbers = sorted(packet.pts for packet in packets)
    places = {number: place for place, number in enumerate(numbers)}
    delay = max(order - places[packet.pts] for order, packet in enumerate(packets))
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = add_stream(container)
        for order, packet in enumerate(packets):
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts, packet.dts, packet.duration = places[packet.pts], order - delay, 1
            container.mux(packet)
    return file.getvalue(), numbers
