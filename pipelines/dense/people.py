"""Sources of people: a COCO file with its photos, a pack of them, or images of one person each."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..crops import Size
from ..errors import DataError
from ..packs.images import ImagePack
from ..pictures import Picture, upright_size
from ..sources.base import UNLABELLED, ImageSource, Names, Source, file_stamp
from ..sources.files import ImageFiles
from ..sources.opening import locate, open_images, pack_kind
from .coco import is_coco, is_labelled, person_type, read_coco
from .sizes import all_sizes, check_size

PEOPLE_TABLE = b"people"


class CocoPhotos(ImageFiles):
    """The photos that a COCO file names. Their labels are their id, height and width."""

    def __init__(self, path: Path) -> None:
        files, photos, self.people, joints = read_coco(path)
        if not files:
            raise DataError(f"{path} annotates nobody")
        Source.__init__(self, path, Names.of(files), photos, joints)
        self._root = str(_photo_folder(path, files))

    def picture(self, index: int) -> Picture:
        picture = super().picture(index)
        self.check(index, picture.upright_size)
        return picture

    def check(self, index: int, size: Size) -> None:
        _, height, width = self.labels[index].tolist()
        check_size(size, (height, width), f"its entry in {self.path}")

    def stamp(self, index: int) -> str:
        return f"{super().stamp(index)} {file_stamp(self.path)}"


class KeypointPack(ImagePack):
    """Each photo once, labelled as in `CocoPhotos`, and a table of the people."""

    kind = "keypoints"

    @property
    def people(self) -> np.ndarray:
        people = self.tables[PEOPLE_TABLE].view(person_type(len(self.classes or ())))
        return people[np.isin(people["photo"], self.labels[:, 0])]  # Some may have been skipped.


class People(Source):
    """One sample for each person. Its classes are the joints."""

    def __init__(
        self,
        photos: ImageSource,
        facts: np.ndarray,
        everyone: np.ndarray,
        joints: list[str] | None,
        labelled: bool,
    ) -> None:
        """`facts` has each photo's id, in rising order, and the size that its labels refer to."""
        self.photos, self.everyone = photos, everyone
        boxed = ~everyone["crowd"] & (everyone["box"][:, 2:].max(1) > 0)
        self.people = everyone[is_labelled(everyone) if labelled else boxed]
        if not len(self.people):
            raise DataError(f"{photos.path} has no person with a {'joint' if labelled else 'box'}")
        self.photo_indices = facts[:, 0].searchsorted(self.people["photo"])
        self.sizes = facts[self.photo_indices, 1:]
        names = Names.of(map(photos.name, self.photo_indices.tolist()))
        super().__init__(photos.path, names, np.full(len(names), UNLABELLED), joints or None)

    def picture(self, index: int) -> Picture:
        return self.photos.picture(self.photo_indices.item(index))

    def describe(self, index: int) -> str:
        return self.photos.describe(self.photo_indices.item(index))

    def advise(self, indices: Sequence[int]) -> None:
        self.photos.advise(np.unique(self.photo_indices[list(indices)]).tolist())

    def check_present(self) -> None:
        self.photos.check_present()


def open_photos(path: Path) -> CocoPhotos | KeypointPack | None:
    """The annotated photos at `path`, if that is what it holds."""
    if is_coco(path):
        return CocoPhotos(path)
    return KeypointPack(path) if pack_kind(path) == KeypointPack.kind else None


def open_people(source: str | os.PathLike, labelled: bool = True) -> People:
    """Without `labelled`, every box is a sample, and so is each image of any other source."""
    if photos := open_photos(locate(source)):
        return People(photos, photos.labels, photos.people, photos.classes, labelled)
    if labelled:
        raise DataError(f"{source} has no keypoints. Give a COCO annotation file, or a pack of one")
    images = open_images(source, labelled=False)
    sizes = all_sizes(lambda index: upright_size(images.read(index)), len(images)).clip(min=1)
    people = np.zeros(len(images), person_type(0))
    people["photo"], people["box"][:, 2:], people["score"] = range(len(images)), sizes[:, ::-1], 1
    return People(images, np.column_stack([people["photo"], sizes]), people, None, labelled)


def _photo_folder(path: Path, files: Sequence[str]) -> Path:
    """Beside the file, or as COCO has it: annotations/person_keypoints_val2017.json, val2017/."""
    split = path.stem.rpartition("_")[2]
    roots = (path.parent, path.parent.parent)
    folders = [root / name for name in (split, f"images/{split}", "", "images") for root in roots]
    for file in files[:100]:  # The first may be the one that is missing.
        for folder in folders:
            if os.path.exists(folder / file):  # noqa: PTH110 (no error for a long name)
                return folder
    places = ", ".join(map(str, folders))
    raise DataError(f"{files[0]}, named in {path}, is in none of {places}")
