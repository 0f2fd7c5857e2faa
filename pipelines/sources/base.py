"""What every source of samples provides."""

import os
import shlex
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from ..errors import DataError
from ..pictures import Picture, open_picture

UNLABELLED = -1


class Names:
    """Many names in two arrays. A list's reference counts would copy it into every worker."""

    def __init__(self, text: np.ndarray, bounds: np.ndarray) -> None:
        self.text, self.bounds = text, bounds

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        text, bounds = bytearray(), array("q", [0])
        for name in names:
            try:
                text += os.fsencode(name)
            except UnicodeEncodeError:  # A name from a UTF-8 list, under an ASCII locale.
                text += name.encode(errors="surrogatepass")
            bounds.append(len(text))
        return cls(np.frombuffer(text, np.uint8), np.frombuffer(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.text[self.bounds[index] : self.bounds[index + 1]].tobytes())


class Source:
    """Named, labelled samples in a fixed order. It is pickled or forked into workers."""

    def __init__(
        self, path: Path, names: Names, labels: np.ndarray, classes: list[str] | None
    ) -> None:
        self.path, self.names, self.labels, self.classes = path, names, labels, classes

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The sample's name within the source."""
        return self.names[index]

    def describe(self, index: int) -> str:
        """The sample, as a message should name it."""
        return f"{self.name(index)} in {self.path}"

    def identity(self, index: int) -> str:
        """A text that only samples with the same content share, within this source."""
        return self.name(index)

    def stamp(self, index: int) -> str:
        """A text that changes when the sample's content does."""
        return file_stamp(self.path)

    def advise(self, indices: Sequence[int]) -> None:
        """Start fetching these samples from storage, without waiting for them."""

    def check_present(self) -> None:
        """Raise DataError if a sample is known to be missing."""


class ImageSource(Source, ABC):
    random_access: ClassVar[bool] = True
    """Otherwise samples are quick to read only in rising order."""

    @abstractmethod
    def read(self, index: int) -> bytes:
        """The bytes of the sample's image file."""

    def picture(self, index: int) -> Picture:
        return open_picture(self.read(index))


def file_stamp(path: str | Path) -> str:
    status = Path(path).stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headrace")


def needs_packing(path: Path, reason: str) -> DataError:
    return DataError(
        f"{path} {reason}, so a loader cannot read it at random. "
        f"Convert it once with: headrace pack {shlex.quote(str(path))} DEST"
    )
