"""Finds the files in class folders."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from .labels import SPLITS, Labels, no_labels, number_labels, sort_names
from .media import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, detect_media_kind

log = logging.getLogger(__name__)

_BACKUP_SUFFIX = re.compile(r"(\.(bak|old|orig|tmp|part|crdownload|ovr)|_original|~)$", re.I)
_THUMBNAIL_SUFFIX = re.compile(r"[-_.](thumb|thumbnail|poster|preview)$", re.I)

Listing = tuple[list[str], np.ndarray, list[str] | None]
"""Paths relative to a root, their labels, and the class names if there are any."""


class FileTree(NamedTuple):
    """Paths are relative to the root, in class order."""

    samples: list[str]
    others: list[str]
    directories: list[str]
    """The directories directly in the root."""
    alias: tuple[str, str] | None
    """Two paths, under different top-level directories, that lead to one directory of samples."""


def scan_tree(root: Path, suffixes: tuple[str, ...]) -> FileTree:
    """Divide the files below `root` by suffix. Links are followed, except in a cycle."""
    samples: list[str] = []
    others: list[str] = []
    real_root = root.resolve()
    files, children = _list_directory(root, real_root, real_root)
    directories = sort_names(children)
    for name in files:
        (samples if name.lower().endswith(suffixes) else others).append(name)
    first_paths: dict[Path, str] = {}
    alias = None
    for top in directories:
        for directory, real_path, files in _walk(root, real_root, top, children[top]):
            sample_count = len(samples)
            for name in files:
                paths = samples if name.lower().endswith(suffixes) else others
                paths.append(f"{directory}/{name}")
            has_samples = len(samples) > sample_count
            if has_samples and first_paths.setdefault(real_path, directory) != directory:
                alias = alias or (first_paths[real_path], directory)
    return FileTree(samples, others, directories, alias)


def find_samples(root: Path, suffixes: tuple[str, ...]) -> FileTree:
    """Like `scan_tree`, but media files with other suffixes become samples or raise DataError."""
    tree = scan_tree(root, suffixes)
    expected_kind = "image" if suffixes == IMAGE_SUFFIXES else "video"
    has_classes = any("/" in name for name in tree.samples)
    detected, rejected = [], {}
    for name in exclude_sidecars(tree, expected_kind):
        if "/" in name or not has_classes:
            if (kind := detect_media_kind(root / name)) == expected_kind:
                detected.append(name)
            elif kind:
                rejected[name] = kind
    samples = tree.samples + detected
    if expected_kind == "video":  # An image with a video's name is its thumbnail.
        video_names = {*samples, *map(_remove_suffix, samples)} if rejected else set()
        rejected = {n: k for n, k in rejected.items() if _remove_suffix(n) not in video_names}
    if not samples:
        example = f". {next(iter(rejected))} is of another kind" if rejected else ""
        raise DataError(f"{root} holds no files that end in {', '.join(suffixes)}{example}")
    if rejected:
        name, kind = next(iter(rejected.items()))
        raise DataError(
            f"{root / name} is not a readable {expected_kind} (detected: {kind}; {len(rejected):,} "
            f"such files in {root}). Convert or remove them, or give a list file of the samples"
        )
    if detected:
        ranks = {name: rank for rank, name in enumerate(tree.directories)}
        samples.sort(key=lambda name: (ranks.get(name.partition("/")[0], -1), _split_path(name)))
    return tree._replace(samples=samples)


def exclude_sidecars(tree: FileTree, sample_kind: str) -> list[str]:
    """Return `tree.others` without directory icons and other copies of a sample's content."""
    if not tree.others:
        return []
    samples = set(tree.samples)
    stems = set(map(_remove_suffix, samples))

    def is_sidecar(name: str) -> bool:
        lowercase, stem = name.lower(), _remove_suffix(name)
        if lowercase.rpartition("/")[2] in ("folder.ico", "folder.jpg"):
            return True
        if _BACKUP_SUFFIX.sub("", name) in samples:
            return True
        if sample_kind == "image":  # Such as the raw file that a JPEG was developed from.
            return stem in stems and lowercase.endswith((*UNSUPPORTED_IMAGE_SUFFIXES, ".thm"))
        # A thumbnail, or a frame that was extracted into a directory with the video's name.
        video_stems = _THUMBNAIL_SUFFIX.sub("", stem), name.rpartition("/")[0]
        return lowercase.endswith(IMAGE_SUFFIXES) and not stems.isdisjoint(video_stems)

    return [name for name in tree.others if not is_sidecar(name)]


def label_by_folder(
    root: Path, paths: Sequence[str], classes: list[str], labelled: bool = True
) -> Labels:
    """Label each path by the folder that it starts with."""
    loose = next((path for path in paths if "/" not in path), None)
    splits = SPLITS.intersection(name.lower() for name in classes)
    holds_splits = len(splits) > 1 or len(splits) == len(classes)
    if not labelled and (loose or holds_splits):
        return no_labels(len(paths))
    if loose:
        raise DataError(
            f"{root / loose} is in no class folder, so it has no label. "
            "Give one folder for each class, or a list file with a path and a label on each line"
        )
    if holds_splits:
        raise DataError(
            f"{root} holds splits ({', '.join(classes)}), not classes. "
            f"Name one of them, as in {root / min(classes, key=lambda c: c.lower() not in splits)}"
        )
    if labelled and [name.lower() for name in classes] == ["images", "masks"]:
        raise DataError(f"{root} holds images and masks, not classes. Set task.kind=segmentation")
    if labelled and len(classes) == 1:
        parts = [path.split("/", 2) for path in paths]
        if all(len(part) == 3 for part in parts) and len({part[1] for part in parts}) > 1:
            raise DataError(
                f"{root} has one directory, so every sample would be of the class {classes[0]!r}. "
                f"The class directories are in {root / classes[0]}: give that as the source"
            )
        log.warning("%s has one folder, so every sample is of the class %r", root, classes[0])
    return number_labels([sys.intern(path.partition("/")[0]) for path in paths], classes), classes


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir", "__pycache__", "lost+found"))


def visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not is_hidden(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def _walk(
    root: Path, real_root: Path, top: str, real_top: Path
) -> Iterator[tuple[str, Path, list[str]]]:
    """Yield each directory below `top` once, in preorder, with its real path and its files."""
    pending, visited = [(top, real_top)], set()
    while pending:
        directory, real_path = pending.pop()
        if real_path not in visited:
            visited.add(real_path)
            files, children = _list_directory(root / directory, real_path, real_root)
            yield directory, real_path, files
            pending += ((f"{directory}/{name}", children[name]) for name in reversed(children))


def _list_directory(
    directory: Path, real_path: Path, real_root: Path
) -> tuple[list[str], dict[str, Path]]:
    """The file names, and the real path of each subdirectory that is not a link to an ancestor."""
    files, children = [], {}
    for entry in visible(directory):
        try:
            is_directory = entry.is_dir()
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            files.append(entry.name)  # If it has a sample's suffix, reading it reports the loop.
            continue
        if not entry.is_symlink():
            if is_directory:
                children[entry.name] = real_path / entry.name
            else:
                files.append(entry.name)
        elif is_directory:
            target = Path(entry).resolve()
            if not (real_path.is_relative_to(target) or real_root.is_relative_to(target)):
                children[entry.name] = target
        elif "." in entry.name or entry.is_file() or Path(entry).exists():
            files.append(entry.name)
        else:  # It may be a class on an unmounted disk, and its absence would shift the labels.
            raise DataError(f"{entry.path} is a link to {Path(entry).readlink()}, which is missing")
    return files, children


def _remove_suffix(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122


def _split_path(path: str) -> tuple[list[str], str]:
    *directories, name = path.split("/")
    return directories, name
