"""Target columns and text fields: optional tables with one value per sample."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..errors import DataError
from ..sources.base import Names
from .tables import Tables

_TARGET, _FIELD_TEXT, _FIELD_BOUNDS = b"target_%d", b"field_text_%d", b"field_bounds_%d"


class TextField(Names):
    """UTF-8 strings, whereas `Names` uses the file system's encoding."""

    def __getitem__(self, index: int) -> str:
        return self.text[self.bounds[index] : self.bounds[index + 1]].tobytes().decode()


@dataclass(frozen=True)
class Columns:
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Boolean or numeric arrays whose first axis is the sample."""
    fields: Mapping[str, Sequence[str] | TextField] = field(default_factory=dict)

    @classmethod
    def read_tables(cls, tables: Tables) -> Self:
        targets = {
            name: np.load(io.BytesIO(tables[_TARGET % index].data))
            for index, name in enumerate(tables.manifest.get("target_columns", ()))
        }
        fields = {
            name: TextField(tables[_FIELD_TEXT % index], tables[_FIELD_BOUNDS % index].view("<i8"))
            for index, name in enumerate(tables.manifest.get("text_fields", ()))
        }
        return cls(targets, fields)

    def validate_values(self, sample_count: int) -> None:
        for name, values in (*self.targets.items(), *self.fields.items()):
            if len(values) != sample_count:
                raise DataError(f"column {name!r} has {len(values)} rows, expected {sample_count}")
        for name, array in self.targets.items():
            if array.dtype.kind not in "biuf":
                raise DataError(f"target column {name!r} has the non-numeric dtype {array.dtype}")

    def get_manifest_entries(self) -> dict[str, list[str]]:
        return {"target_columns": list(self.targets), "text_fields": list(self.fields)}

    def encode_tables(self, indices: np.ndarray) -> dict[bytes, bytes]:
        """Return the tables that hold the samples at `indices`."""
        tables = {}
        for index, array in enumerate(self.targets.values()):
            np.save(stream := io.BytesIO(), np.ascontiguousarray(array[indices]))
            tables[_TARGET % index] = stream.getvalue()
        for index, values in enumerate(self.fields.values()):
            encoded = [values[row].encode() for row in indices.tolist()]
            tables[_FIELD_TEXT % index] = b"".join(encoded)
            tables[_FIELD_BOUNDS % index] = np.cumsum(
                [0, *map(len, encoded)], dtype="<i8"
            ).tobytes()
        return tables
