"""COCO's keypoint annotations, as arrays."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError

MAX_FILE_BYTES = 2 << 30
MAX_JOINTS = 100_000_000
"""Over all annotations. Each has a slot for every joint, even if the file gives it none."""


class Annotations(NamedTuple):
    files: list[str]
    photos: np.ndarray
    """Each file's id, height and width."""
    people: np.ndarray
    """Records of `person_type`, crowds and people without a labelled joint included."""
    joints: list[str]


def person_type(joints: int) -> np.dtype:
    """A box is x, y, width and height. A joint is x, y and COCO's visibility, 0 if unlabelled."""
    return np.dtype(
        [
            ("photo", "<i8"),
            ("box", "<f8", (4,)),
            ("area", "<f8"),
            ("score", "<f8"),
            ("crowd", "?"),
            ("joints", "<f4", (joints, 3)),
        ]
    )


def is_labelled(people: np.ndarray) -> np.ndarray:
    return ~people["crowd"] & (people["joints"][..., 2] > 0).any(1)


def is_coco(path: Path) -> bool:
    """Whether `path` holds a JSON object. Other data sets' JSON files are lists."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(256).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def read_coco(path: Path) -> Annotations:
    """The file's one category with keypoints, or else its people, and the photos that show them."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise DataError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        # Outlines are most of the file, so they are dropped as it is parsed.
        document = json.loads(path.read_bytes(), object_hook=_without_outline)
        with np.errstate(over="ignore"):  # An overflow is reported as a non-finite number.
            return _parse(document)
    except KeyError as error:
        raise DataError(f"{path} is not in COCO's format: an entry lacks {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{path} is not in COCO's keypoint format: {error}") from None


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


def _parse(document: dict[str, Any]) -> Annotations:
    category = _category(document["categories"])
    joints = [str(name) for name in category.get("keypoints", ())]
    category_ids = {int(each["id"]) for each in document["categories"]}
    entries = []
    for index, entry in enumerate(document["annotations"]):
        if (category_id := int(entry["category_id"])) not in category_ids:
            name = entry.get("id", index)
            raise ValueError(f"annotation {name}: there is no category with the id {category_id}")
        if category_id == int(category["id"]):
            entries.append(entry)
    if len(entries) * len(joints) > MAX_JOINTS:
        raise ValueError(
            f"{len(entries):,} annotations of {len(joints):,} joints exceed the limit of "
            f"{MAX_JOINTS:,} joints"
        )
    images = {int(image["id"]): image for image in document["images"]}
    if len(images) < len(document["images"]):
        raise ValueError("two images have the same id")
    people = np.zeros(len(entries), person_type(len(joints)))
    for index, entry in enumerate(entries):
        try:
            people[index] = _person(entry, len(joints))
            if int(entry["image_id"]) not in images:
                raise ValueError(f"there is no image with the id {entry['image_id']}")
        except (ValueError, TypeError) as error:
            raise ValueError(f"annotation {entry.get('id', index)}: {error}") from None

    sound = np.isfinite(people["box"]).all(1) & np.isfinite(people["joints"]).all((1, 2))
    sound &= np.isfinite(people["area"]) & np.isfinite(people["score"])
    sound &= ~is_labelled(people) | (people["box"][:, 2:].max(1) > 0)
    if not sound.all():
        index = int(sound.argmin())
        name = entries[index].get("id", index)
        raise ValueError(f"annotation {name}: its box is empty, or a number is not finite")
    shown = np.unique(people["photo"]).tolist()
    photos = [(key, images[key]["height"], images[key]["width"]) for key in shown]
    files = [str(images[key]["file_name"]).replace("\\", "/") for key in shown]
    if invalid := next((file for file in files if "\0" in file), None):
        raise ValueError(f"the file name {invalid!r} holds a null character")
    return Annotations(files, np.array(photos, np.int64).reshape(-1, 3), people, joints)


def _category(categories: list[dict[str, Any]]) -> dict[str, Any]:
    found = (
        [each for each in categories if each.get("keypoints")]
        or [each for each in categories if each["name"] == "person"]
        or categories
    )
    if len(found) != 1:
        raise ValueError(f"it must have one category with keypoints, but has {len(found)}")
    return found[0]


def _person(entry: dict[str, Any], joints: int) -> tuple:
    _, _, width, height = entry["bbox"]
    numbers = entry.get("keypoints") or [0] * (3 * joints)
    if len(numbers) != 3 * joints:
        raise ValueError(
            f"it has {len(numbers)} keypoint numbers, not 3 for each of {joints} names"
        )
    return (
        int(entry["image_id"]),
        entry["bbox"],
        entry.get("area") or width * height,
        entry.get("score", 1),
        int(entry.get("iscrowd") or 0),  # The string "0" would be true.
        np.reshape(numbers, (joints, 3)),
    )
