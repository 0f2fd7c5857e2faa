"""Converts one split to a pack."""

import os
from dataclasses import replace
from pathlib import Path

from .dense.packing import dense_job
from .errors import DataError
from .packs.image_encoder import ImageEncoder
from .packs.images import ImagePack
from .packs.job import Encoded, Job, Report, run_job
from .packs.options import PackOptions
from .packs.reader import Pack
from .packs.spool import SpoolError
from .resources import usable_cores
from .sources.base import ImageSource
from .sources.opening import locate, open_images
from .video.encoding import describe_videos, video_job
from .video.opening import holds_videos
from .video.pack import LENGTHS


def pack_source(
    source: str | os.PathLike,
    dest: str | os.PathLike,
    options: PackOptions | None = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> Report:
    """Pack `source` into the folder `dest`, or finish an earlier attempt to."""
    if workers is not None and workers < 1:
        raise DataError(f"--workers must be positive, not {workers}")
    options = options or PackOptions()
    path, folder = locate(source), Path(dest).expanduser()
    job = dense_job(path, options)
    if not job and holds_videos(path):
        job = video_job(path, folder, options)
    elif options.for_videos:
        raise DataError(f"--codec, --crf and --modality are for videos, and {source} holds none")
    job = job or _image_job(open_images(source, in_order=True), options)
    if isinstance(job.source, Pack):
        job = _inherit_metadata(job, job.source)
    if folder.resolve().is_relative_to(job.source.path.resolve()):
        raise DataError(f"{dest} is inside the source. Choose a destination outside it")
    try:
        return run_job(job, folder, workers or usable_cores(), overwrite, skip_bad)
    except SpoolError as error:
        raise DataError(str(error)) from None


def _inherit_metadata(job: Job, pack: Pack) -> Job:
    """Keep the source pack's columns, and its options unless the job re-encodes the samples."""
    is_lossless = job.options == PackOptions(modality=job.options.modality)
    options = PackOptions(**pack.manifest.get("options", {})) if is_lossless else job.options
    return replace(job, options=options, columns=pack.columns)


def _image_job(source: ImageSource, options: PackOptions) -> Job:
    encoder = ImageEncoder(options)

    def encode(index: int) -> Encoded:
        record, figures = encoder.encode(source.read(index))
        return [record], figures

    return Job(source, ImagePack.kind, options, encode, chunk=16)


def summarise(report: Report) -> str:
    figures = report.figures
    lines = [
        f"Packed {report.samples:,} samples into {report.pack_bytes / 1e6:,.1f} MB, "
        f"{report.pack_bytes / figures['source_bytes']:.2f} times the source's size.",
        describe_videos(figures)
        if LENGTHS in figures
        else f"{figures['tiled']:,.0f} are tiled, and {figures['reencoded']:,.0f} were re-encoded.",
    ]
    if report.skipped:
        lines.append(f"{len(report.skipped):,} that cannot be read were left out.")
    return "\n".join(lines)
