"""Videos that are folders of numbered images."""

import os
import re
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .. import storage
from ..crops import Size
from ..errors import DataError, SourceChangedError
from ..pictures import Picture, open_picture
from ..ring import shared_array
from ..sources.base import file_stamp
from ..sources.files import IMAGE_SUFFIXES, Files
from ..sources.folders import Listing, visible
from .base import PICTURES_A_FRAME, Modality, Video, VideoSource

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*\.\w+)")
_AXIS = re.compile(r"(?<![a-z])x(?![a-z])")


class ImageSequence(Video):
    """A video whose every picture stands alone."""

    def __init__(self, length: int, modality: Modality) -> None:
        self.length, self._per_frame = length, PICTURES_A_FRAME[modality]

    def parts(self, numbers: Sequence[int]) -> list[int]:
        """The place of each of these frames' pictures among the video's."""
        return [n * self._per_frame + axis for n in numbers for axis in range(self._per_frame)]


class FrameFiles(ImageSequence):
    """Each picture is an image file."""

    _size: Size | None = None

    @abstractmethod
    def file(self, part: int) -> str: ...

    @abstractmethod
    def read(self, part: int) -> bytes: ...

    @property
    def size(self) -> Size:
        return self._size or self.picture(0, self.read(0)).upright_size

    def times(self) -> np.ndarray:
        return np.empty(0)

    def pictures(self, numbers: Sequence[int]) -> Sequence[Picture]:
        parts = self.parts(numbers)
        opened = {part: self.picture(part, self.read(part)) for part in set(parts)}
        return [opened[part] for part in parts]

    def picture(self, part: int, file: bytes) -> Picture:
        try:
            picture = open_picture(file)
            self._size = self._size or picture.upright_size
            if picture.upright_size != self._size:
                raise ValueError("its size differs from that of the other frames")
        except ValueError as error:
            raise ValueError(f"{Path(self.file(part)).name}: {error}") from None
        return picture


class FrameFolder(FrameFiles):
    def __init__(
        self, templates: list[str], folder: str, first: int, length: int, fingerprint: np.ndarray
    ) -> None:
        """`fingerprint` is one shared value, which is 0 until a process has read the video."""
        super().__init__(length, "flow" if len(templates) > 1 else "rgb")
        self._templates, self._folder, self._first = templates, folder, first
        self._fingerprint = fingerprint

    def pictures(self, numbers: Sequence[int]) -> Sequence[Picture]:
        self._validate_unchanged()
        return super().pictures(numbers)

    def _validate_unchanged(self) -> None:
        """Check the first frame. The directory's own mtime changes with any added file."""
        try:
            fingerprint = zlib.crc32(file_stamp(self.file(0)).encode()) + 1
        except FileNotFoundError:
            fingerprint = -1
        if self._fingerprint[0] not in (0, fingerprint):
            raise SourceChangedError(f"{self._folder} was replaced or modified while it was in use")
        self._fingerprint[0] = fingerprint

    def file(self, part: int) -> str:
        number, axis = divmod(part, self._per_frame)
        video = self._folder.rstrip("/").rpartition("/")[2]
        return f"{self._folder}/{self._templates[axis].format(self._first + number, video=video)}"

    def read(self, part: int) -> bytes:
        try:
            return storage.read(self.file(part))
        except OSError as error:
            raise ValueError(f"{Path(self.file(part)).name}: {error.strerror}") from None


class FrameFolders(Files, VideoSource):
    codec, timed = "jpeg", False

    def __init__(
        self, path: Path, listing: Listing, ranges: np.ndarray, modality: Modality
    ) -> None:
        """`ranges` has each video's first and last frame. A first of -1 is that of the files."""
        super().__init__(path, listing)
        self.modality = modality
        folder = next(filter(os.path.isdir, map(self.file, range(len(self)))), None)
        if folder is None:
            raise DataError(f"{self.file(0)} is listed in {path}, but is no folder of frames")
        self._templates, lowest = _frame_names(Path(folder), modality)
        self._fingerprints = shared_array((len(self), 1), np.int64)
        firsts, lasts = ranges.T
        self._firsts = np.where(firsts < 0, lowest, firsts)
        # Lists count the RGB frames, and flow lies between them.
        self._lengths = np.where(firsts < 0, lasts, lasts - firsts + 1) - (modality == "flow")

    def video(self, index: int) -> FrameFolder:
        if (length := int(self._lengths[index])) < 1:
            raise ValueError("it has no frames")
        first, fingerprint = int(self._firsts[index]), self._fingerprints[index]
        return FrameFolder(self._templates, self.file(index), first, length, fingerprint)

    def advise_frames(self, index: int, choose: Callable[[Video], Sequence[int]]) -> None:
        video = self.video(index)
        for part in set(video.parts(choose(video))):
            storage.advise(video.file(part))

    def lengths(self, workers: int) -> np.ndarray:
        return self._lengths

    def identity(self, index: int) -> str:
        return f"{self.name(index)} {self._firsts[index]} {self._lengths[index]}"

    def stamp(self, index: int) -> str:
        return f"{file_stamp(self.file(index))} {file_stamp(self.video(index).file(0))}"


def _frame_names(folder: Path, modality: Modality) -> tuple[list[str], int]:
    """The pattern of the frames' names, or of x and of y, and the lowest number."""
    found: dict[tuple[str, str], list[str]] = {}
    for entry in visible(folder):
        if entry.name.lower().endswith(IMAGE_SUFFIXES) and (m := _NUMBERED.fullmatch(entry.name)):
            before, after = (text.replace("{", "{{").replace("}", "}}") for text in (m[1], m[3]))
            if before.startswith(folder.name):
                before = "{video}" + before.removeprefix(folder.name)
            found.setdefault((before, after), []).append(m[2])

    def y_of(pattern: tuple[str, str]) -> tuple[str, str]:
        return _AXIS.sub("y", pattern[0]), _AXIS.sub("y", pattern[1])

    pairs = {x: y_of(x) for x in found if y_of(x) != x and y_of(x) in found}
    plain = [pattern for pattern in found if pattern not in {*pairs, *pairs.values()}]
    counts = Counter({p: len(found[p]) for p in (pairs if modality == "flow" else plain)})
    if not counts:
        example = "x_00001.jpg and y_00001.jpg" if modality == "flow" else "00001.jpg"
        hint = ". It holds flow: set the modality" if pairs else ""
        raise DataError(f"{folder} has no {modality} frames with names like {example}{hint}")
    (pattern, most), *others = counts.most_common()
    if others and others[0][1] == most:
        names = " and ".join(f"{a}N{b}" for a, b in (pattern, others[0][0]))
        raise DataError(f"{folder} holds two series of frames, {names}. Keep one in each folder")
    width = min(map(len, found[pattern]))
    patterns = [pattern, pairs[pattern]] if modality == "flow" else [pattern]
    templates = [f"{before}{{0:0{width}d}}{after}" for before, after in patterns]
    return templates, min(*map(int, found[pattern]), 1)
