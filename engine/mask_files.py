"""Writing predicted masks as a folder of images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from .errors import RunError
from .files import lock_output, replacing
from .tasks import Row

# Only for viewing: the files hold class numbers. Odd strides keep all 256 colours distinct.
_PALETTE = (np.arange(256)[:, None] * (151, 83, 211)).astype(np.uint8).tobytes()


def write_masks(rows: Iterable[Row], images: Iterable[str], dest: Path) -> None:
    """A palette PNG of each row's `mask`. Its `file` must be among the names in `images`."""
    files = _mask_files(images, dest)
    for row in rows:
        image = Image.fromarray(row["mask"])
        image.putpalette(_PALETTE)
        with replacing(files[row["file"]]) as partial:
            image.save(partial, "PNG")


@contextmanager
def lock_mask_directory(dest: Path) -> Iterator[None]:
    """Reserve `dest`, which must be a new or empty directory, for this job."""
    lock_path = dest / ".lock"
    if dest.exists() and (not dest.is_dir() or any(path != lock_path for path in dest.iterdir())):
        raise RunError(f"{dest} exists, and is not an empty folder. Name another for the masks")
    with lock_output(dest, lock_path):
        yield


def _mask_files(images: Iterable[str], dest: Path) -> dict[str, Path]:
    """Each image's path within the source, kept inside `dest` whatever a list calls it."""
    owners: dict[Path, str] = {}
    for name in images:
        parts = [part for part in PurePosixPath(name).parts if part.strip("/.")] or ["mask"]
        file = dest.joinpath(*parts).with_suffix(".png")
        if file in owners:
            raise RunError(f"the masks of {owners[file]} and {name} would both be {file}")
        owners[file] = name
    return {name: file for file, name in owners.items()}
