"""Images in tar files: WebDataset shards, class folders, and ImageNet as it is downloaded."""

import os
import posixpath
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from ..errors import DataError
from ..pinned_file import PinnedFile
from ..storage import MAX_FILE_BYTES, check_size
from .base import UNLABELLED, ImageSource, Names, needs_packing
from .extents import Extents, Index, load_index
from .flat import find_labels
from .labels import read_labels, sorted_classes
from .media import IMAGE_SUFFIXES, classify_media
from .metadata import is_label_file
from .shard_labels import LABEL_SUFFIXES, ShardLabels, split_name
from .tar_metadata import label_members
from .tars import Member, expand_sparse, is_compressed, members, split_at_tar, tar_stream


class TarImages(Extents, ImageSource):
    def __init__(self, path: Path, files: Sequence[PinnedFile], index: Index) -> None:
        super().__init__(path, files, index)
        self._sparse_maps = index.sparse_maps

    def read(self, index: int) -> bytes:
        return expand_sparse(self.stored(index), self._sparse_maps.get(index, ()))


class CompressedTarImages(TarImages):
    """Quick only in order: each process decompresses the archive once, up to each sample."""

    random_access = False
    max_open_files = 0  # `tar_stream` opens the path.
    _open: tuple[tuple[int, PinnedFile], IO[bytes], ExitStack] | None = None

    def advise(self, indices: Sequence[int]) -> None:
        pass

    def stored(self, index: int) -> bytes:
        file, offset, size = self._extent(index)
        check_size(size)
        owner = (os.getpid(), file)  # A forked process must not move its parent's position.
        try:
            if not self._open or self._open[0] != owner:
                if self._open:
                    self._open[2].close()
                stack = ExitStack()
                self._open = owner, stack.enter_context(tar_stream(Path(file.path))), stack
            stream = self._open[1]
            stream.seek(offset)
            return stream.read(size)
        finally:
            file.validate_unchanged()


def open_tars(
    path: Path, files: Sequence[Path], folder: str, labelled: bool, in_order: bool
) -> ImageSource:
    """The images below `folder` in the tar `files`, which the user calls `path`."""
    pinned_files = [PinnedFile(file) for file in files]
    compressed = any(map(_is_compressed_file, files))
    if compressed and not in_order:
        raise needs_packing(path, "is compressed")
    scan = partial(_scan, path, files, folder, labelled)
    index = load_index(scan, pinned_files, folder, labelled)
    if index.labels[0] == UNLABELLED:
        # Not part of the cached index, since label files change apart from the archive.
        names = list(index.names)
        holder = files[0] if split_at_tar(path) else path
        labels = (
            find_labels(holder, names, IMAGE_SUFFIXES, labelled) if "/" not in names[0] else None
        )
        if labels:
            index = index._replace(labels=labels[0], classes=labels[1])
        elif labelled:
            raise DataError(
                f"{names[0]} in {path} has no label. It needs a class folder, a .cls file of the "
                "same name, or a list file with the archive's name beside the archive"
            )
    return (CompressedTarImages if compressed else TarImages)(path, pinned_files, index)


def _is_compressed_file(file: Path) -> bool:
    with tar_stream(file) as stream:
        return is_compressed(stream)


def _scan(path: Path, files: Sequence[Path], folder: str, labelled: bool) -> Index:
    names: list[str] = []
    texts: list[str] = []
    sparse_maps: dict[int, Sequence[int]] = {}
    extents, folders, shard_labels = array("q"), set[str](), ShardLabels(labelled)
    replaced_rows: list[int] = []
    label_files: list[tuple[Path, Member]] = []
    with tqdm(desc=f"indexing {path.name}", unit=" images", delay=2, disable=None) as bar:
        for number, file in enumerate(files):
            start, archives = len(names), array("q")
            for member in _find_images(file, folder, folders, shard_labels, label_files):
                if member.sparse_map:
                    sparse_maps[len(names)] = member.sparse_map
                names.append(member.name.removeprefix(folder))
                archives.append(member.archive_offset)
                extents.extend((number, member.offset, member.size))
                bar.update()
            texts += shard_labels.pop_labels(file, folder, names[start:], archives)
            replaced_rows += (start + row for row in _find_replaced(names[start:], archives))
    if not names:
        raise DataError(f"{path} holds no files that end in {', '.join(IMAGE_SUFFIXES)}")
    table = np.frombuffer(extents, np.int64).reshape(-1, 3)
    if replaced_rows:
        rows = np.delete(np.arange(len(names)), replaced_rows).tolist()
        names, texts, table = [names[i] for i in rows], [texts[i] for i in rows], table[rows]
        sparse_maps = {new: sparse_maps[old] for new, old in enumerate(rows) if old in sparse_maps}

    if any(texts):
        labels = read_labels(texts, lambda i: f"{names[i]} in {files[table[i, 0]]}", labelled)
        return Index(Names.of(names), table, *labels, sparse_maps)
    # An archive of a folder usually has that folder, and perhaps its parents, at the top.
    top = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    wrapper = names[0][:top]
    for row, name in enumerate(names):
        names[row] = name[top:]
    below = (name[top:] for name in folders if name.startswith(wrapper) and name != wrapper)
    classes = sorted_classes(name.partition("/")[0] for name in below)
    labels = label_members(path / wrapper, folder + wrapper, names, classes, label_files, labelled)
    return Index(Names.of(names), table, *labels, sparse_maps)


def _find_images(
    file: Path,
    directory: str,
    directories: set[str],
    labels: ShardLabels,
    label_files: list[tuple[Path, Member]],
) -> Iterator[Member]:
    """Yield the images below `directory`, and add to the other three arguments."""
    image_names: list[str] = []
    other_media: list[tuple[Member, str]] = []
    with tar_stream(file) as stream:
        for member in members(stream, file.name):
            is_image = member.name.lower().endswith(IMAGE_SUFFIXES)
            if not (is_image or member.name.endswith(LABEL_SUFFIXES)) and is_label_file(
                member.name
            ):
                label_files.append((file, member))
            if not member.name.startswith(directory):
                continue
            if member.is_directory_link:
                raise DataError(
                    f"{member.name} in {file} is a link to a directory. "
                    "Create the archive with tar --dereference"
                )
            name = member.name.removeprefix(directory)
            if "/" in name:
                directories.add(name[: name.rfind("/") + 1])
            if is_image:
                if member.size > MAX_FILE_BYTES and is_compressed(stream):
                    member.validate_size(MAX_FILE_BYTES)  # Skipping it would decompress all of it.
                image_names.append(member.name)
                yield member
            elif name.lower().endswith(LABEL_SUFFIXES):
                labels.read_label_file(file, member, stream)
            elif kind := classify_media(name, partial(member.read_head, stream)):
                other_media.append((member, kind))
    if other_media:
        yield from _select_other_media(file, other_media, image_names)


def _select_other_media(
    file: Path, media: list[tuple[Member, str]], image_names: list[str]
) -> Iterator[Member]:
    """Yield the images that lack an image suffix, and raise DataError for other media samples."""
    stems = {posixpath.splitext(name)[0] for name in image_names}
    root = os.path.commonprefix(image_names).rpartition("/")[0]  # noqa: RUF071
    has_classes = any(posixpath.dirname(name) != root for name in image_names)
    for member, kind in media:
        is_sidecar = bool(stems & {split_name(member.name)[0], posixpath.splitext(member.name)[0]})
        is_above_classes = has_classes and f"/{root}/".startswith(
            posixpath.join("/", posixpath.dirname(member.name), "")
        )
        if is_sidecar or is_above_classes or member.name.lower().endswith("/folder.ico"):
            continue
        if kind != "image":
            raise DataError(
                f"{member.name} in {file} is not a readable image (detected: {kind}). "
                "Convert or remove it"
            )
        yield member


def _find_replaced(names: list[str], archives: Sequence[int]) -> list[int]:
    """Return the rows that a later member of the same archive replaces, as after `tar -u`."""
    if len(set(names)) == len(names):
        return []
    keys = list(zip(archives, names, strict=True))
    last_rows = {key: row for row, key in enumerate(keys)}
    return [row for row, key in enumerate(keys) if last_rows[key] != row]
