"""Writes images in the layouts that sources read, for benchmarks and tests."""

import io
import pickle
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np
from PIL import Image

SYNSETS = ["n01440764", "n02099601", "n03995372"]

Files = Iterable[tuple[str, bytes]]
"""Names and contents."""
Dumps = Callable[[Any], bytes]


class Item(NamedTuple):
    name: str
    file: bytes
    label: int

    @property
    def pixels(self) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(self.file)).convert("RGB"))

    @property
    def path(self) -> str:
        return f"{SYNSETS[self.label]}/{self.name}"


def repeated(files: Sequence[bytes], count: int, suffix: str = "jpg") -> list[Item]:
    """`count` copies of a few files, in class order."""
    return [
        Item(f"{number:08}.{suffix}", files[number % len(files)], number * len(SYNSETS) // count)
        for number in range(count)
    ]


def write_files(root: Path, files: Files) -> Path:
    for name, content in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def class_folders(root: Path, items: Iterable[Item]) -> Path:
    return write_files(root, ((item.path, item.file) for item in items))


def tar_bytes(files: Files, mode: Any = "w") -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, content in files:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def write_tar(path: Path, files: Files) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(files, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}"))
    return path


def write_lmdb(path: Path, entries: Iterable[tuple[bytes, bytes]], **options: Any) -> Path:
    with lmdb.open(str(path), 1 << 32, **options) as store, store.begin(write=True) as transaction:
        for key, value in entries:
            transaction.put(key, value)
    return path


def numbered_records(values: Sequence[Any], dumps: Dumps) -> Iterator[tuple[bytes, bytes]]:
    """As folder2lmdb lays them out. The keys are not padded, so their text order is wrong."""
    keys = [str(number).encode() for number in range(len(values))]
    yield from zip(keys, map(dumps, values), strict=True)
    yield from [(b"__keys__", dumps(keys)), (b"__len__", dumps(len(keys)))]


def pair_lmdb(
    path: Path, items: Iterable[Item], dumps: Dumps = pickle.dumps, **options: Any
) -> Path:
    pairs = [(item.file, item.label) for item in items]
    return write_lmdb(path, numbered_records(pairs, dumps), **options)


def cifar_files(edition: str, items: Sequence[Item]) -> Files:
    """The files of one of CIFAR's four editions. Both splits hold `items`."""
    planes = np.stack([item.pixels.transpose(2, 0, 1).ravel() for item in items])
    labels = np.array([item.label for item in items], np.uint8)
    hundred, binary = "100" in edition, "bin" in edition

    def batch(rows: np.ndarray) -> bytes:
        if binary:
            coarse = [labels[rows] * 0 + 1] * hundred
            return np.column_stack([*coarse, labels[rows], planes[rows]]).tobytes()
        named = {"coarse_labels": [1] * len(rows)} if hundred else {}
        named["fine_labels" if hundred else "labels"] = labels[rows].tolist()
        return pickle.dumps({"data": planes[rows], **named})

    everything, end = np.arange(len(items)), ".bin" * binary
    if hundred:
        files = {f"train{end}": batch(everything), f"test{end}": batch(everything)}
    else:
        parts = np.array_split(everything, 5)
        files = {f"data_batch_{n}{end}": batch(rows) for n, rows in enumerate(parts, 1)}
        files[f"test_batch{end}"] = batch(everything)
    if binary:
        name = "fine_label_names.txt" if hundred else "batches.meta.txt"
        files[name] = "\n".join([*SYNSETS, "", ""]).encode()
    elif hundred:
        files["meta"] = pickle.dumps({"fine_label_names": SYNSETS, "coarse_label_names": ["a"]})
    else:
        files["batches.meta"] = pickle.dumps({"label_names": SYNSETS})
    return [(f"{edition}/{name}", content) for name, content in files.items()]
