"""Matches the label files of WebDataset shards to their images."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ..errors import DataError
from .tars import MAX_SIDE_FILE_BYTES, Member

MAX_LABEL_FILE_BYTES = 16 << 20
MAX_LABEL_LENGTH = 1024
LABEL_SUFFIXES = (".cls", ".json")
_STANDARD_FIELDS = ("cls", "json")


class ShardLabels:
    """Collects one shard's label files at a time, and checks that all shards use one field."""

    def __init__(self, labelled: bool) -> None:
        self._labelled = labelled
        self._samples: dict[tuple[int, str], dict[str, str | DataError | None]] = {}
        """By archive offset and key: each field's label. Errors matter only if it is selected."""
        self._examples: dict[str, str] = {}
        """By selected field: one of its files."""
        self._has_conflict = False

    def read_label_file(self, file: Path, member: Member, stream: IO[bytes]) -> None:
        key, field = split_name(member.name)
        # A large JSON file may be unrelated. Beyond this size, skipping it would be slow too.
        member.validate_size(MAX_SIDE_FILE_BYTES)
        label: str | DataError | None
        try:
            label = _parse_label(field, member.read(stream, MAX_LABEL_FILE_BYTES))
        except (ValueError, RecursionError) as error:
            label = DataError(f"cannot read {member.name} in {file}: {error}")
        self._samples.setdefault((member.archive_offset, key), {})[field] = label

    def pop_labels(
        self, file: Path, directory: str, names: Sequence[str], archives: Sequence[int]
    ) -> list[str]:
        """Return the label of each image below `directory` in `file`, or "" if it has none."""
        samples, self._samples = self._samples, {}
        if not samples:
            return [""] * len(names)
        labels, seen = [], dict[tuple[int, str], str]()
        duplicate = None
        for name, archive in zip(names, archives, strict=True):
            key, image_field = split_name(directory + name)
            if (archive, key) in seen:
                duplicate = duplicate or (seen[archive, key], name)
            seen[archive, key] = name
            fields = samples.get((archive, key), {})
            labels.append(self._select_label(file, key, image_field, fields))
        if duplicate and any(labels):
            raise DataError(f"{file}: {' and '.join(duplicate)} are two images of one sample")
        return labels

    def _select_label(
        self, file: Path, key: str, image_field: str, fields: dict[str, str | DataError | None]
    ) -> str:
        # The common case cannot conflict, once the field has been recorded.
        if len(fields) == 1 and "cls" in self._examples and isinstance(fields.get("cls"), str):
            return str(fields["cls"])
        labels = {field: label for field, label in fields.items() if label is not None}
        # A file name may contain dots: the label of a.v2.jpg is a.v2.cls.
        infix = image_field[: image_field.rfind(".") + 1]
        standard = [prefix + field for field in _STANDARD_FIELDS for prefix in ("", infix)]
        candidates = [field for field in standard if field in labels][:1] or sorted(labels)
        if not candidates or (len(candidates) > 1 and not self._labelled):
            return ""
        if len(candidates) > 1:
            names = ", ".join(f"{key}.{field}" for field in candidates)
            raise DataError(f"{file}: {names} are several label fields. Name one of them {key}.cls")
        label = labels[candidates[0]]
        if isinstance(label, DataError):
            raise label
        self._has_conflict |= labels.get("json", label) != label
        self._examples.setdefault(
            candidates[0].removeprefix(infix), f"{key}.{candidates[0]} in {file}"
        )
        if len(self._examples) > 1 and (
            self._has_conflict or self._examples.keys() != set(_STANDARD_FIELDS)
        ):
            examples = " and ".join(self._examples.values())
            raise DataError(f"{examples} are different label fields. Give each image a .cls file")
        return label


def _parse_label(field: str, content: bytes) -> str | None:
    if field.endswith("cls"):
        label = content.decode("utf-8-sig").strip()
    else:
        document = json.loads(content)
        value = document.get("label") if isinstance(document, dict) else None
        if value is None:
            return None
        if isinstance(value, list | dict):
            raise ValueError("its label is neither one number nor one name")
        label = str(value)
    if len(label) > MAX_LABEL_LENGTH:
        raise ValueError(f"its label exceeds the limit of {MAX_LABEL_LENGTH:,} characters")
    return sys.intern(label)


def split_name(name: str) -> tuple[str, str]:
    """WebDataset splits a name into key and field at the first dot of the base name."""
    directory, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return directory + slash + stem, field.lower()
