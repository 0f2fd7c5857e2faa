"""Samples that are files of their own: class folders, a list file, or a single file."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from .. import storage
from ..errors import DataError
from .base import UNLABELLED, ImageSource, Names, Source, file_stamp
from .flat import find_labels
from .folders import FileTree, Listing, find_samples, label_by_folder, visible
from .labels import Labels, is_one_to_one, loosely, no_labels, number_labels, sorted_classes
from .list_files import read_list
from .media import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from .metadata import read_metadata_labels, validate_inner_lists

log = logging.getLogger(__name__)


class Files(Source):
    def __init__(self, path: Path, listing: Listing) -> None:
        names, labels, classes = listing
        super().__init__(path, Names.of(names), labels, classes)
        if path.is_dir():
            self._root = str(path)
            return
        first = self.name(0)
        if first.startswith("/") and not _exists(first):
            # Lists such as Places365's start each relative path with a slash.
            first = first.lstrip("/")
            if _exists(list_root(path, first) / first):
                self.names = Names.of(name.lstrip("/") for name in names)
        self._root = str(list_root(path, self.name(0)))

    def file(self, index: int) -> str:
        return os.path.join(self._root, self.name(index))  # noqa: PTH118 (ten times faster)

    def describe(self, index: int) -> str:
        return self.file(index)

    def stamp(self, index: int) -> str:
        return file_stamp(self.file(index))

    def check_present(self) -> None:
        if self.path.is_dir():
            return
        # Listing each folder once is far quicker than a look-up for each file on a network disk.
        contents: dict[str, set[str]] = {}
        for index in range(len(self)):
            folder, name = os.path.split(self.file(index))
            if folder not in contents:
                contents[folder] = set()
                with suppress(OSError):
                    contents[folder].update(os.listdir(folder))  # noqa: PTH208
            if name not in contents[folder] and not _exists(Path(folder, name)):
                alike = (other for other in contents[folder] if loosely(other) == loosely(name))
                hint = "".join(f". {other!a} differs from it in case or accents" for other in alike)
                raise DataError(
                    f"{self.file(index)} is listed in {self.path}, but does not exist{hint}"
                )


class ImageFiles(Files, ImageSource):
    def read(self, index: int) -> bytes:
        return storage.read(self.file(index))

    def advise(self, indices: Sequence[int]) -> None:
        for index in indices:
            storage.advise(self.file(index))


def list_files(path: Path, suffixes: tuple[str, ...], labelled: bool) -> Listing:
    if path.is_dir():
        tree = find_samples(path, suffixes)
        return tree.samples, *label_tree(path, tree, suffixes, labelled)
    if not path.name.lower().endswith(suffixes):
        return read_list(path, suffixes, labelled)
    if labelled:
        raise DataError(f"{path} is a single file. Give class folders, a list file or a pack")
    return [path.name], np.array([UNLABELLED]), None


def list_root(path: Path, first: str) -> Path:
    """The folder that a list's paths start from, told by the first of them."""
    here = path.parent
    for root in (here, here / path.stem, here.parent / path.stem):
        if _exists(root / first):
            return root
    beside = [Path(entry) for entry in visible(here) if _exists(Path(entry, first))]
    if len(beside) > 1:
        raise DataError(
            f"{first}, listed in {path}, could be in {beside[0]} or in {beside[1]}. "
            "Start each path with its folder, or give the list that folder's name"
        )
    return beside[0] if beside else here


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises for a name that is too long)


def label_tree(root: Path, tree: FileTree, suffixes: tuple[str, ...], labelled: bool) -> Labels:
    """Labels come from a metadata file, else from a list of the same name, else the directories."""
    names, classes = tree.samples, sorted_classes(tree.directories)
    is_flat = not any("/" in name for name in names)
    listed = find_labels(root, names, suffixes, labelled) if is_flat else None
    try:
        metadata = read_metadata_labels(root, names, tree.others, suffixes, bool(listed))
        if metadata and listed and not is_one_to_one(metadata[0].tolist(), listed[0].tolist()):
            raise DataError(f"the metadata file of {root} contradicts the list file beside it")
        if not (metadata or listed):
            validate_inner_lists(root, names, tree.others, suffixes)
            if tree.alias:
                first, second = (root / directory for directory in tree.alias)
                raise DataError(
                    f"a link makes {first} and {second} one directory, so its files would have "
                    "two labels. Remove the link"
                )
    except DataError as error:
        if labelled:
            raise
        log.info("%s is read without labels: %s", root, error)
        return no_labels(len(names))
    if metadata and metadata[1] is None and all("/" in name for name in names):
        directories = [name.partition("/")[0] for name in names]
        numbers = metadata[0].tolist()
        if len(classes) > 1 and np.array_equal(numbers, number_labels(directories, classes)):
            return metadata[0], classes  # The directories name the label numbers.
        if len(classes) > 1 and is_one_to_one(numbers, directories):
            # In any order, so that a split without metadata is matched by name.
            class_names = dict(zip(numbers, directories, strict=True))
            if max(numbers) < len(class_names) and not any(map(str.isdecimal, classes)):
                return metadata[0], [class_names[number] for number in sorted(class_names)]
    return listed or metadata or label_by_folder(root, names, classes, labelled)
