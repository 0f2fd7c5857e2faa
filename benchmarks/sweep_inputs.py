"""The sweep's sources. Each is generated when it is first asked for."""

import json
import pickle
from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from headrace.pipelines.crops import Size
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.video.pans import write_pan

from . import stores
from .drawn import encoded, photo
from .stores import Item, write_files, write_tar

# It gives a photo of 500×375 about the file sizes of ImageNet's.
_GRAIN = 4
_FRAMES = 64
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "JPEG": ("jpeg", {"quality": 95}),
    "progressive": ("jpeg", {"quality": 95, "progressive": True}),
    "PNG": ("png", {}),
    "WebP": ("webp", {"quality": 90, "method": 0}),
}


class Scale(NamedTuple):
    stored: Size
    samples: int
    crop: int
    batch_size: int

    def __str__(self) -> str:
        return f"{self.stored[1]}×{self.stored[0]}"


def _once(write: Callable[..., Path]) -> Callable[..., Path]:
    """Give `write` a folder of its own within the first argument, and remember what it returns."""

    @wraps(write)
    def source(scratch: Path, *arguments: object) -> Path:
        folder = scratch / " ".join(map(str, (write.__name__, *arguments)))
        link = folder / ".source"
        if not link.is_symlink():
            folder.mkdir(parents=True, exist_ok=True)
            link.symlink_to(write(folder, *arguments))
        return link.readlink()

    return source


@cache
def _files(format: str, size: Size) -> list[bytes]:
    suffix, options = FORMATS[format]
    return [encoded(photo(*size, seed, _GRAIN), suffix, **options) for seed in range(2)]


def _list_file(root: Path, items: Sequence[Item]) -> Path:
    rows = "".join(f"{item.path} {item.label}\n" for item in items)
    (stores.class_folders(root, items) / "list.txt").write_text(rows)
    return root / "list.txt"


def _webdataset(root: Path, items: Sequence[Item]) -> Path:
    pairs = (((i.name, i.file), (f"{Path(i.name).stem}.cls", b"%d" % i.label)) for i in items)
    return write_tar(root / "train-0.tar", (file for pair in pairs for file in pair))


def _cifar(root: Path, items: Sequence[Item]) -> Path:
    edition = "cifar-10-batches-py"
    return write_files(root, stores.cifar_files(edition, items)) / edition / "train"


def _packed(folder: Path, source: Path, codec: Any = None) -> Path:
    pack_source(source, folder / "pack", PackOptions(codec=codec), overwrite=True)
    return folder / "pack"


_LAYOUTS: dict[str, Callable[[Path, Sequence[Item]], Path]] = {
    "folders": stores.class_folders,
    "list": _list_file,
    "tar": lambda root, items: write_tar(root / "a.tar", ((i.path, i.file) for i in items)),
    "WebDataset": _webdataset,
    "foreign LMDB": stores.pair_lmdb,
    "CIFAR": _cifar,
}


@_once
def images(folder: Path, kind: str, format: str, scale: Scale) -> Path:
    if kind == "pack":
        return _packed(folder, images(folder.parent, "folders", format, scale))
    items = stores.repeated(_files(format, scale.stored), scale.samples, FORMATS[format][0])
    return _LAYOUTS[kind](folder / "images", items)


@_once
def videos(folder: Path, kind: str, scale: Scale) -> Path:
    """Square ones, in two classes."""
    if kind.endswith(" pack"):
        return _packed(folder, videos(folder.parent, "files", scale), kind.split()[0])
    numbers, side = range(scale.samples), scale.stored[0]
    if kind == "files":
        picture = photo(side + 3 * _FRAMES, side + 3 * _FRAMES, grain=_GRAIN)
        for number in numbers:
            write_pan(picture, number % 2, folder / "videos", number, Random(number), side, _FRAMES)
        return folder / "videos"
    frames = stores.repeated(_files("JPEG", scale.stored), _FRAMES)
    if kind == "foreign LMDB":
        # Copies, since pickle would store a repeated object once.
        records = [(_FRAMES, *(f.file[:1] + f.file[1:] for f in frames), n % 2) for n in numbers]
        return stores.write_lmdb(folder / "videos", stores.numbered_records(records, pickle.dumps))
    write_files(folder, ((f"v{n}/{frame.name}", frame.file) for n in numbers for frame in frames))
    (folder / "list.txt").write_text("".join(f"v{n} 0 {_FRAMES - 1} {n % 2}\n" for n in numbers))
    return folder / "list.txt"


@_once
def scenes(folder: Path, kind: str, format: str, scale: Scale) -> Path:
    if kind == "pack":
        return _packed(folder, scenes(folder.parent, "files", format, scale))
    blocks = Image.fromarray(np.random.default_rng(0).integers(0, 5, (12, 12), np.uint8))
    mask = encoded(blocks.resize(scale.stored[::-1], Image.Resampling.NEAREST), "PNG")
    files = [("classes.txt", b"a\nb\nc\nd\ne")]
    for item in stores.repeated(_files(format, scale.stored), scale.samples, FORMATS[format][0]):
        files += [(f"images/{item.name}", item.file), (f"masks/{Path(item.name).stem}.png", mask)]
    return write_files(folder / "scenes", files)


@_once
def people(folder: Path, kind: str, format: str, scale: Scale) -> Path:
    """One person in each photo, in a box of half its sides."""
    if kind == "pack":
        return _packed(folder, people(folder.parent, "files", format, scale))
    items = stores.repeated(_files(format, scale.stored), scale.samples, FORMATS[format][0])
    height, width = scale.stored
    rng, box, photos, annotations = np.random.default_rng(0), np.array([width, height]) / 2, [], []
    for number, item in enumerate(items):
        corner = rng.random(2) * box
        joints = np.column_stack([corner + rng.random((17, 2)) * box, np.full(17, 2)])
        photos.append({"id": number, "file_name": item.name, "height": height, "width": width})
        person = {"bbox": [*corner, *box], "keypoints": joints.ravel().tolist()}
        annotations.append({"id": number, "image_id": number, "category_id": 1, **person})
    names = ["nose", *(f"{side}_{number}" for number in range(8) for side in ("left", "right"))]
    categories = [{"id": 1, "name": "person", "keypoints": names}]
    coco = json.dumps({"images": photos, "annotations": annotations, "categories": categories})
    files = [("people.json", coco.encode()), *((item.name, item.file) for item in items)]
    return write_files(folder / "people", files) / "people.json"
