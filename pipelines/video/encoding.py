"""Turns a video into records, one frame at a time."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from ..crops import Size
from ..errors import DataError
from ..packs.image_encoder import ImageEncoder
from ..packs.images import record_picture
from ..packs.job import Encoded, Job
from ..packs.layout import SPOOL_FOLDER
from ..packs.options import DEFAULT_CRF, PackOptions
from ..packs.spool import Spool
from ..pictures import Picture, Scratch
from ..render import COLUMNS_REVERSED, ROWS_REVERSED, Renderer
from ..sources.opening import pack_kind
from .base import PICTURES_A_FRAME, Video
from .decoding import FramePicture, decode_run, ffmpeg_errors
from .files import VideoFiles
from .frame_folders import FrameFiles
from .opening import open_videos
from .pack import (
    GROUP,
    LENGTHS,
    VideoPack,
    group_packets,
    group_record,
    h264_decoder,
    leading_records,
)
from .upgrade import make_upgrade_job

_X264 = {
    "preset": "faster",
    # Without arithmetic coding and deblocking, a clip decodes about twice as fast, for more bytes.
    "tune": "psnr,fastdecode",
    # No frame refers to a B-frame, so a wanted frame costs at most four.
    "x264-params": f"keyint={GROUP}:min-keyint={GROUP}:scenecut=0"
    ":bframes=3:b-adapt=0:b-pyramid=none:colormatrix=smpte170m",
}
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def video_job(path: Path, dest: Path, options: PackOptions) -> Job:
    if pack_kind(path):
        return make_upgrade_job(VideoPack(path), dest, options)
    source = open_videos(path, modality=options.modality)
    options = replace(options, codec=options.codec or source.codec or "h264")  # type: ignore[arg-type]
    if options.codec == "h264" and (options.quality or options.modality == "flow"):
        raise DataError("--quality and flow need --codec jpeg. For h264, --crf sets the quality")
    if options.codec == "jpeg" and options.crf is not None:
        raise DataError("--crf needs --codec h264. For jpeg, --quality sets the quality")
    encoder = _Encoder(options)

    def encode(index: int) -> Encoded:
        video, figures = source.video(index), Counter[str]()
        if isinstance(source, VideoFiles):
            figures["source_bytes"] = Path(source.file(index)).stat().st_size
        with ffmpeg_errors("it cannot be encoded"):
            records = Spool(dest / SPOOL_FOLDER / str(index), encoder.records(video, figures))
        return records, {**figures, LENGTHS: video.length}

    return Job(source, VideoPack.kind, options, encode, chunk=1, figure_tables=(LENGTHS,))


def describe_videos(figures: dict[str, float]) -> str:
    frames = f"{figures[LENGTHS]:,.0f} frames"
    if not figures.get("values"):
        return f"{frames}, stored without loss."
    return f"{frames}, re-encoded at a PSNR of {psnr(figures):.1f} dB."


def psnr(figures: dict[str, float]) -> float:
    """Over all that was re-encoded: in YUV for h264, and in RGB for jpeg."""
    error = figures["squared_error"] / figures["values"]
    return 10 * math.log10(255**2 / error) if error else math.inf


class _Encoder:
    def __init__(self, options: PackOptions) -> None:
        self._options, self._images = options, ImageEncoder(options)
        self._renderer, self._scratch = Renderer("bicubic"), Scratch()
        self._reformatter = VideoReformatter()

    def records(self, video: Video, figures: Counter[str]) -> Iterator[bytes]:
        size = self._options.stored_size(video.size)
        yield from leading_records(size, video.times())
        if self._options.codec == "h264":
            planes = (self._planes(picture, size) for picture, _ in self._frames(video, figures))
            yield from self._groups(planes, size, figures)
            return
        for picture, file in self._frames(video, figures):
            if file and size == video.size and self._options.quality is None:
                yield self._images.encode(file)[0]
                continue
            pixels = self._renderer.resized(picture, *size)
            record, _ = self._images.encode_pixels(pixels)
            _compare(
                pixels, record_picture(record).decode(0, 0, *size, self._scratch).data, figures
            )
            yield record

    def _frames(self, video: Video, figures: Counter[str]) -> Iterator[tuple[Picture, bytes]]:
        """Every picture, with its file if it has one."""
        if not isinstance(video, FrameFiles):
            yield from ((picture, b"") for picture in video.pictures(range(video.length)))
            return
        for part in range(video.length * PICTURES_A_FRAME[self._options.modality]):
            file = video.read(part)
            figures["source_bytes"] += len(file)
            yield video.picture(part, file), file

    def _planes(self, picture: Picture, size: Size) -> np.ndarray:
        """Upright 4:2:0 in limited-range BT.601, which every decoder converts alike."""
        if isinstance(picture, FramePicture):
            frame, orientation = picture.frame, picture.orientation
        else:
            pixels = self._renderer.resized(picture, *size)
            frame, orientation = av.VideoFrame.from_ndarray(pixels, format="rgb24"), 1
        height, width = size[::-1] if orientation > 4 else size
        frame = self._reformatter.reformat(
            frame,
            width,
            height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            interpolation=_EXACT,
            threads=1,
        )
        planes = []
        for plane in frame.planes:
            rows = np.frombuffer(plane, np.uint8, plane.height * plane.line_size)  # type: ignore[call-overload]
            values = rows.reshape(plane.height, -1)[:, : plane.width]
            values = values.T if orientation > 4 else values
            values = values[::-1] if orientation in ROWS_REVERSED else values
            planes.append(values[:, ::-1] if orientation in COLUMNS_REVERSED else values)
        # H.264 needs even sides. The record of the size leaves the padding out again.
        planes[0] = np.pad(planes[0], [(0, side % 2) for side in size], "edge")
        return np.concatenate(planes, axis=None).reshape(-1, planes[0].shape[1])

    def _groups(
        self, frames: Iterator[np.ndarray], size: Size, figures: Counter[str]
    ) -> Iterator[bytes]:
        """Each group is decoded again, which checks it and measures the loss."""
        encoder: Any = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = (side + side % 2 for side in size)
        encoder.pix_fmt, encoder.thread_count = "yuv420p", 1
        encoder.time_base, encoder.framerate = Fraction(1, 30), 30
        crf = DEFAULT_CRF if self._options.crf is None else self._options.crf
        encoder.options = {**_X264, "crf": str(crf)}
        decoder, waiting = h264_decoder(), deque[np.ndarray]()

        def packets() -> Iterator[av.Packet]:
            for number, planes in enumerate(frames):
                waiting.append(planes)
                frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
                frame.pts = number
                yield from encoder.encode(frame)
            yield from encoder.encode(None)

        stream = packets()
        while group := list(islice(stream, GROUP)):
            record, numbers = group_record(group), set(range(len(group)))
            decoded = decode_run(decoder, group_packets(record, 0), numbers)
            for _, (_, frame) in zip(numbers, decoded, strict=True):
                _compare(waiting.popleft(), frame.to_ndarray(), figures)
            yield record


def _compare(original: np.ndarray, stored: np.ndarray, figures: Counter[str]) -> None:
    difference = np.subtract(original, stored, dtype=np.int32)
    figures.update(squared_error=int(np.square(difference).sum()), values=difference.size)
