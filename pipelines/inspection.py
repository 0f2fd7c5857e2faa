"""What a source holds, and what training would see of it: `headrace inspect`."""

import logging
import os
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .contact_sheet import CLIPS, SAMPLES, contact_sheet
from .dense.packing import holds_dense_labels
from .errors import DataError
from .pictures import Scratch
from .resources import usable_cores
from .sources.base import ImageSource, Names, Source
from .sources.opening import locate, open_images
from .survey import survey
from .video.base import Modality, VideoSource
from .video.decoding import FramePicture
from .video.opening import holds_videos, open_videos

if TYPE_CHECKING:
    from .loader import Loader

log = logging.getLogger(__name__)

Opened = TypeVar("Opened", bound=Source)
MakeLoader = Callable[..., "Loader"]
"""Takes a source, and the loader's `batch_size`, `backend`, `workers` and `skip_bad`."""


def inspect_source(
    source: str | os.PathLike,
    sheet: Path | None = None,
    make_loader: MakeLoader | None = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    modality: Modality = "rgb",
) -> None:
    """Print a report and write a contact sheet. Then raise DataError if any sample is bad."""
    if workers is not None and workers < 1:
        raise DataError(f"--workers must be positive, not {workers}")
    path = locate(source)
    sheet = _sheet_path(sheet, path, overwrite)
    if holds_dense_labels(path):
        raise DataError(f"{path} has keypoints or masks. `headrace pack` checks those files")
    workers = workers or usable_cores()
    drawn: Source
    if holds_videos(path):
        drawn = videos = _leniently(partial(open_videos, path, modality=modality))
        found = survey(videos, partial(_measure_video, videos, Scratch()), workers, chunk=1)
    else:
        images = _leniently(partial(open_images, path, in_order=True))
        found = survey(images, partial(_measure_image, images, Scratch()), workers, chunk=64)
        drawn = _Excerpt(images, found.good)
    print(found, flush=True)

    if len(found.good):
        batch_size = min(len(drawn), CLIPS if isinstance(drawn, VideoSource) else SAMPLES)
        options = {"batch_size": batch_size, "backend": "cpu", "workers": 0, "skip_bad": True}
        with (make_loader or _default_loader)(drawn, **options) as loader:
            pixels, targets = next(iter(loader))
        contact_sheet(pixels.numpy(), targets.numpy(), drawn.classes).save(sheet)
        print(f"\nContact sheet: {sheet}")
    if found.bad:
        raise DataError(f"{len(found.bad):,} of {len(found.source):,} samples cannot be read")


class _Excerpt(ImageSource):
    """A few random samples, read in order and held in memory, so that any source can show some."""

    def __init__(self, source: ImageSource, indices: np.ndarray) -> None:
        chosen = sorted(np.random.default_rng(0).permutation(indices)[:SAMPLES].tolist())
        names = Names.of(map(source.name, chosen))
        super().__init__(source.path, names, source.labels[chosen], source.classes)
        self._files = [source.read(index) for index in chosen]

    def read(self, index: int) -> bytes:
        return self._files[index]


def _leniently(open_source: Callable[..., Opened]) -> Opened:
    """A source whose labels are at fault is still worth a look."""
    try:
        return open_source(labelled=True)
    except DataError as fault:
        source = open_source(labelled=False)
        log.warning("Training would refuse this source: %s", fault)
        return source


def _measure_image(source: ImageSource, scratch: Scratch, index: int) -> dict[str, float]:
    picture = source.picture(index)
    picture.decode(0, 0, picture.height, picture.width, scratch)
    height, width = picture.upright_size
    return {"width": width, "height": height}


def _measure_video(source: VideoSource, scratch: Scratch, index: int) -> dict[str, float]:
    video = source.video(index)
    for picture in video.pictures(range(video.length)):
        if not isinstance(picture, FramePicture):  # Those are decoded by now.
            picture.decode(0, 0, picture.height, picture.width, scratch)
    height, width = video.size
    return {"width": width, "height": height, "frames": video.length}


def _default_loader(source: ImageSource | VideoSource, **options: Any) -> "Loader":
    from . import ImageLoader, VideoLoader

    options |= {"normalize": False, "device": "cpu"}
    if isinstance(source, VideoSource):
        return VideoLoader(source, modality=source.modality, **options)
    return ImageLoader(source, **options)


def _sheet_path(sheet: Path | None, source: Path, overwrite: bool) -> Path:
    """Checked first, since decoding a large source takes long."""
    if sheet is None:
        names = (Path(f"contact_sheet{f'_{n}' * (n > 1)}.png") for n in count(1))
        sheet = next(name for name in names if overwrite or not name.exists())
    if sheet.suffix.lower() not in (".png", ".jpg"):
        raise DataError(f"{sheet}: the sheet's name must end in .png or .jpg")
    if not sheet.parent.is_dir():
        raise DataError(f"the folder {sheet.parent} does not exist")
    if sheet.resolve().is_relative_to(source.resolve()):
        raise DataError(f"{sheet} would become part of the source. Name another with --sheet")
    if sheet.exists() and not overwrite:
        raise DataError(f"{sheet} exists. --overwrite replaces it")
    return sheet
