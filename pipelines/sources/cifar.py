"""CIFAR-10 and CIFAR-100 as they are distributed: for Python or binary, packed or unpacked."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..pictures import DecodedPicture, Picture
from ..ppm import to_ppm
from . import plain_pickle
from .base import ImageSource, Names, file_stamp
from .tars import MAX_SIDE_FILE_BYTES, is_tar, members, tar_stream

_SIDE = 32
_PIXEL_BYTES = 3 * _SIDE * _SIDE
_SPLITS = ("train", "test")


class _Edition(NamedTuple):
    folder: str
    classes: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    label_bytes: int = 0
    """In the binary editions, before each image. The last is the fine label."""


_EDITIONS = (
    _Edition(
        "cifar-10-batches-py",
        "batches.meta",
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        ("test_batch",),
    ),
    _Edition(
        "cifar-10-batches-bin",
        "batches.meta.txt",
        tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        ("test_batch.bin",),
        label_bytes=1,
    ),
    _Edition("cifar-100-python", "meta", ("train",), ("test",)),
    _Edition("cifar-100-binary", "fine_label_names.txt", ("train.bin",), ("test.bin",), 2),
)


class Cifar(ImageSource):
    """One split, held in memory, which forked workers share."""

    def __init__(self, path: Path, edition: _Edition) -> None:
        holder, batches = path.parent, getattr(edition, path.name)
        files = _read_files(holder, {edition.classes, *batches})
        self._stamp = " ".join(
            map(file_stamp, [holder] if is_tar(holder) else map(holder.joinpath, batches))
        )
        names, pixels, labels = list[str](), [], []
        name = edition.classes
        try:
            classes = _classes(files.pop(name), edition)
            for name in batches:
                planes, numbers = _batch(files.pop(name), edition)
                if len(numbers) != len(planes) or not np.isin(numbers, range(len(classes))).all():
                    raise ValueError("its labels do not fit its images and classes")
                names += (f"{name}#{row}" for row in range(len(planes)))
                pixels.append(planes.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1))
                labels.append(numbers.astype(np.int64))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{name} in {holder} is not a whole CIFAR file: {error}") from None
        self._pixels = np.empty((len(names), _SIDE, _SIDE, 3), np.uint8)
        np.concatenate(pixels, out=self._pixels)
        super().__init__(path, Names.of(names), np.concatenate(labels), classes)

    def stamp(self, index: int) -> str:
        return self._stamp

    def read(self, index: int) -> bytes:
        return to_ppm(self._pixels[index])

    def picture(self, index: int) -> Picture:
        return DecodedPicture(self._pixels[index])


def is_cifar(path: Path) -> bool:
    """Whether `path` is a CIFAR folder or archive, with or without a split's name after it."""
    return bool(_edition(path) or (not path.is_dir() and _edition(path.parent)))


def open_cifar(path: Path) -> Cifar:
    edition = _edition(path.parent)
    if not edition or path.name not in _SPLITS:
        holder = path.parent if edition else path
        raise DataError(f"name a split of CIFAR: {holder / 'train'} or {holder / 'test'}")
    return Cifar(path, edition)


def _edition(holder: Path) -> _Edition | None:
    if is_tar(holder):
        with tar_stream(holder) as stream:
            first = next(members(stream), None)
        folder = first and first.name.partition("/")[0]
        return next((edition for edition in _EDITIONS if edition.folder == folder), None)
    for edition in _EDITIONS:
        batches = (*edition.train, *edition.test)
        if (holder / edition.classes).is_file() and any((holder / b).is_file() for b in batches):
            return edition
    return None


def _read_files(holder: Path, names: Collection[str]) -> dict[str, bytes]:
    if is_tar(holder):
        with tar_stream(holder) as stream:
            found = ((member.name.partition("/")[2], member) for member in members(stream))
            files = {name: member.read(stream) for name, member in found if name in names}
    else:
        present = [holder / name for name in names if (holder / name).exists()]
        if large := [file for file in present if file.stat().st_size > MAX_SIDE_FILE_BYTES]:
            raise DataError(f"{large[0]} is over {MAX_SIDE_FILE_BYTES:,} bytes, so it is not CIFAR")
        files = {file.name: file.read_bytes() for file in present}
    if missing := sorted(set(names) - set(files)):
        raise DataError(f"{holder} lacks {', '.join(missing)}")
    return files


def _classes(content: bytes, edition: _Edition) -> list[str]:
    if edition.label_bytes:
        return content.decode().split()
    return [plain_pickle.as_text(name) for name in _fields(content)["label_names"]]


def _batch(content: bytes, edition: _Edition) -> tuple[np.ndarray, np.ndarray]:
    """Each image's red, green and blue planes in one row, and the labels."""
    if skip := edition.label_bytes:
        rows = np.frombuffer(content, np.uint8).reshape(-1, skip + _PIXEL_BYTES)
        return rows[:, skip:], rows[:, skip - 1]
    fields = _fields(content)
    if fields["data"].dtype != np.uint8 or fields["data"].shape[1:] != (_PIXEL_BYTES,):
        raise ValueError(f"its images are not rows of {_PIXEL_BYTES} bytes")
    labels = fields["labels"]
    if isinstance(labels, np.ndarray):
        return fields["data"], labels.reshape(-1)
    if not all(isinstance(label, int | float) for label in labels):
        raise ValueError("its labels are not one number per image")
    return fields["data"], np.array(labels)


def _fields(content: bytes) -> dict[str, Any]:
    """CIFAR-100's fine labels go by the names that CIFAR-10's have."""
    pairs = plain_pickle.loads(content).items()
    return {
        plain_pickle.as_text(key).removeprefix("fine_"): plain_pickle.unwrap(value)
        for key, value in pairs
    }
