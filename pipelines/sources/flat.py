"""Labels for images that lie in one folder or tar: ImageNet's validation set, above all."""

import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from .extras import need
from .labels import Labels, number_labels, sorted_classes
from .list_files import read_lines, read_list, split_cells
from .tars import MAX_SIDE_FILE_BYTES, SYNSET, is_tar, members, tar_stem, tar_stream

log = logging.getLogger(__name__)

KAGGLE_LABELS, KAGGLE_IMAGES = "LOC_val_solution.csv", "ILSVRC/Data/CLS-LOC/val"
_DEVKIT = "ILSVRC2012_devkit_t12"
_SYNSETS, _TRUTH = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"
_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_\d{8}\.")
_LEVELS_UP = 4

_Table = tuple[list[str], np.ndarray, list[str] | None]
"""Names, with their labels and classes."""


def find_labels(
    source: Path, names: Sequence[str], suffixes: tuple[str, ...], labelled: bool
) -> Labels | None:
    """The labels of `names`, from a file that lies near `source`, if there is one."""
    is_imagenet = _VALIDATION_IMAGE.match(names[0])
    stem = tar_stem(source.name)
    nearby = [source.with_name(stem + suffix) for suffix in (".txt", ".csv", ".tsv")]
    if is_imagenet:
        # The official files come first, since some lists hold the devkit's own numbers.
        official = (_DEVKIT, f"{_DEVKIT}.tar.gz", f"{_DEVKIT}.tar", KAGGLE_LABELS)
        folders = (source, *source.parents[:_LEVELS_UP])
        nearby = [folder / name for folder in folders for name in official] + nearby
        nearby.append(source.with_name("val.txt"))
    file = next((file for file in nearby if file.exists()), None)
    if file is None and is_imagenet and labelled:
        raise DataError(
            f"{source} holds ImageNet's validation images, but their labels are not near it. "
            f"Put {_DEVKIT}.tar.gz, {KAGGLE_LABELS} or a list called {stem}.txt beside it"
        )
    if file is None or not (labelled or is_imagenet):
        return None

    log.info("The labels of %s come from %s", source, file)
    if file.name.startswith(_DEVKIT):
        listed, labels, classes = _read_devkit(file)
    elif file.name == KAGGLE_LABELS:
        listed, labels, classes = _read_kaggle(file)
    else:
        listed, labels, classes = read_list(file, suffixes)
    # ImageNet's files go without their suffix, which Kaggle leaves out and people change.
    key = (lambda name: Path(name).stem) if is_imagenet else (lambda name: Path(name).name)
    table: dict[str, int] = {}
    for name, label in zip(listed, labels.tolist(), strict=True):
        if table.setdefault(key(name), label) != label:
            raise DataError(f"{file} gives {key(name)} two labels")
    if missing := next((name for name in names if key(name) not in table), None):
        raise DataError(f"{source / missing} has no label in {file}")
    if labelled and (absent := table.keys() - map(key, names)):
        raise DataError(
            f"{source} has only {len(table) - len(absent):,} of the {len(table):,} files that "
            f"{file} lists: {min(absent)} is missing. To use a subset, give a list of it as the "
            "source"
        )
    return np.array([table[key(name)] for name in names]), classes


def _read_devkit(devkit: Path) -> _Table:
    """The devkit numbers classes in an order of its own, so its ids become synset names first."""
    scipy_io = need("scipy.io", str(devkit))
    files = _devkit_files(devkit)
    try:
        rows = scipy_io.loadmat(io.BytesIO(files[_SYNSETS]), squeeze_me=True)["synsets"]
        leaves = rows[rows["num_children"] == 0]
        synsets = dict(
            zip(map(int, leaves["ILSVRC2012_ID"]), map(str, leaves["WNID"]), strict=True)
        )
        truth = [synsets[int(number)] for number in files[_TRUTH].split()]
    except Exception as error:  # SciPy raises all sorts for a damaged file.
        raise DataError(f"{devkit} is not a whole ImageNet devkit: {error!r}") from None
    classes = sorted_classes(synsets.values())
    names = [f"ILSVRC2012_val_{number:08}" for number in range(1, len(truth) + 1)]
    return names, number_labels(truth, classes), classes


def _devkit_files(devkit: Path) -> dict[str, bytes]:
    if not is_tar(devkit):
        for name in (_SYNSETS, _TRUTH):
            if (devkit / name).stat().st_size > MAX_SIDE_FILE_BYTES:
                raise DataError(f"{devkit / name} is over {MAX_SIDE_FILE_BYTES:,} bytes")
        return {name: (devkit / name).read_bytes() for name in (_SYNSETS, _TRUTH)}
    with tar_stream(devkit) as stream:
        return {
            name: member.read(stream)
            for member in members(stream)
            if (name := member.name.removeprefix(f"{_DEVKIT}/")) in (_SYNSETS, _TRUTH)
        }


def _read_kaggle(file: Path) -> _Table:
    """A row has an image's name, then the synset and corners of each of its boxes."""
    names, truth = list[str](), list[str]()
    for number, line in read_lines(file):
        name, *boxes = split_cells(line, ",")
        if name == "ImageId":
            continue
        synsets = set(SYNSET.findall(" ".join(boxes)))
        if len(synsets) != 1:
            raise DataError(f"{file}, line {number}: expected an image's name and one synset")
        names.append(name)
        truth += synsets
    classes = sorted_classes(truth)
    return names, number_labels(truth, classes), classes
