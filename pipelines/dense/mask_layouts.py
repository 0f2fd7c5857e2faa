"""Finds the mask of each image."""

import os
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..sources.files import IMAGE_SUFFIXES
from ..sources.folders import find_samples, scan_tree, visible
from ..sources.labels import SPLITS, compose_unicode
from .legends import CLASSES_FILE, Legend, ade20k_legend, cityscapes_legend, listed_legend

_CITYSCAPES = "leftimg8bit"
# By the name of the images' folder, those that its masks may be in. All in lower case.
_MASK_FOLDERS = {"images": ("masks", "annotations"), _CITYSCAPES: ("gtfine",)}
_MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm")


class Layout(NamedTuple):
    root: Path
    """The folder that holds the trees of images and of masks."""
    images: Path
    masks: Path

    def pair_up(self) -> tuple[list[str], list[str], Legend]:
        """The images, each one's mask, and the meaning of the masks' values."""
        images = find_samples(self.images, IMAGE_SUFFIXES).samples
        masks: dict[str, list[str]] = {}
        for mask in scan_tree(self.masks, _MASK_SUFFIXES).samples:
            masks.setdefault(_stem(mask), []).append(mask)
        paired = []
        for image in images:
            stem = _stem(image).replace(f"_{_CITYSCAPES}", "_gtfine_labelids")
            found = masks.get(stem, []) or masks.get(f"{stem}_mask", [])
            if len(found) != 1:
                count = f"several masks ({', '.join(found)})" if found else "no mask"
                raise DataError(f"{self.images / image} has {count} in {self.masks}")
            paired += found
        return images, paired, self._legend(paired[0])

    def _legend(self, first_mask: str) -> Legend:
        if _stem(first_mask).endswith("_gtfine_labelids"):
            return cityscapes_legend()
        if Path(first_mask).name.startswith("ADE_"):
            return ade20k_legend(self.root)
        file = _child(self.root, CLASSES_FILE) or self.root.parent / CLASSES_FILE
        return listed_legend(file) if file.exists() else Legend(None)


def find_layout(path: Path) -> Layout | None:
    """`path` holds images/ beside masks/, is that images/, or is a split within it."""
    if not path.is_dir():
        return None
    images = _child(path, "images") or path
    for tree in (images, images.parent):
        for name in _MASK_FOLDERS.get(tree.name.lower(), ()):
            masks = _child(tree.parent, name)
            if masks and _holds_masks(masks := masks / images.relative_to(tree)):
                _refuse_splits(images)
                return Layout(tree.parent, images, masks)
    return None


def _refuse_splits(images: Path) -> None:
    if splits := [entry.name for entry in visible(images) if entry.name.lower() in SPLITS]:
        raise DataError(f"{images} holds splits. Name one of them, as in {images / splits[-1]}")


def _holds_masks(folder: Path) -> bool:
    """Other data sets keep boxes or captions in a folder of the same name."""
    return any(file.suffix.lower() in _MASK_SUFFIXES for file in folder.rglob("*"))


def _child(folder: Path, name: str) -> Path | None:
    """The entry with this lower-case name, in whatever case it was saved."""
    return next((Path(entry) for entry in visible(folder) if entry.name.lower() == name), None)


def _stem(name: str) -> str:
    return compose_unicode(os.path.splitext(name)[0].lower())  # noqa: PTH122
