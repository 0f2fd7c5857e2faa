"""Tells a source's kind from its path."""

import os
from pathlib import Path

from ..errors import DataError
from ..packs.images import ImagePack
from ..packs.reader import is_pack
from ..packs.tables import Tables
from .base import ImageSource, needs_packing
from .cifar import is_cifar, open_cifar
from .files import IMAGE_SUFFIXES, ImageFiles, list_files
from .flat import KAGGLE_IMAGES, KAGGLE_LABELS
from .foreign_lmdb import ForeignImages, is_foreign_lmdb
from .parquet import ParquetImages
from .samples import SAMPLE_PREFIX, sample_pack
from .shards import PARQUET_SUFFIX, find_shards
from .tar_images import open_tars
from .tars import split_at_tar


def locate(source: str | os.PathLike) -> Path:
    """An absolute path that exists, or that names shards, a part of an archive or a CIFAR split."""
    if str(source).startswith(SAMPLE_PREFIX):
        return sample_pack(str(source))
    path = Path(source).expanduser().absolute()
    if not str(source) or not (path.exists() or is_image_archive(path)):
        raise DataError(f"{source or 'an empty path'} does not exist")
    return path


def is_image_archive(path: Path) -> bool:
    """Whether `path` stands for tar, Parquet or CIFAR files, which are read as images only."""
    return bool(split_at_tar(path) or find_shards(path)) or is_cifar(path)


def pack_kind(path: Path) -> str | None:
    """What the pack at `path` holds, if there is one."""
    return Tables(path).manifest["kind"] if is_pack(path) and not is_foreign_lmdb(path) else None


def open_images(
    source: str | os.PathLike, labelled: bool = True, in_order: bool = False
) -> ImageSource:
    """Without `labelled`, a source may lack labels, and may be a single file.

    A source without random access is refused, unless the caller will read it `in_order`.
    """
    path = locate(source)
    if is_foreign_lmdb(path):
        return ForeignImages(path, labelled)
    if is_pack(path):
        return ImagePack(path)
    if is_cifar(path):
        return open_cifar(path)
    if inside := split_at_tar(path):
        return open_tars(path, [inside[0]], inside[1], labelled, in_order)
    if shards := find_shards(path):
        if shards[0].suffix.lower() != PARQUET_SUFFIX:
            return open_tars(path, shards, "", labelled, in_order)
        if not in_order:
            raise needs_packing(path, "is Parquet")
        return ParquetImages(path, shards, labelled)
    if path.name == KAGGLE_LABELS:
        path = locate(path.parent / KAGGLE_IMAGES)
    return ImageFiles(path, list_files(path, IMAGE_SUFFIXES, labelled))
