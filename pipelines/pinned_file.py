"""Detects that a file has changed since its index was built."""

import os
import weakref

from .errors import SourceChangedError


class PinnedFile:
    """A file and its status at construction. `storage` validates it after each read."""

    def __init__(self, path: str | os.PathLike, descriptor: int | None = None) -> None:
        self.path = os.fspath(path)
        self.handle = self.path if descriptor is None else descriptor
        """What `storage` reads. An open descriptor is not affected by a rename over `path`."""
        status = os.stat(self.handle)  # noqa: PTH116
        self._size, self._mtime = status.st_size, status.st_mtime_ns
        self._inode, self._ctime = status.st_ino, status.st_ctime_ns

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"handle": self.path}

    def keep_open(self) -> None:
        """Save an `open` per read, and keep reading this file if it is renamed or deleted."""
        self.handle = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.handle)
        self.validate_unchanged()

    @property
    def stamp(self) -> str:
        return f"{self._size}:{self._mtime}:{self._inode}"

    def validate_unchanged(self, descriptor: int | None = None) -> None:
        """Call after a read, with the `descriptor` that was read if it is not `handle`."""
        try:
            status = os.stat(self.handle if descriptor is None else descriptor)  # noqa: PTH116
        except FileNotFoundError:
            raise SourceChangedError(f"{self.path} was deleted while it was in use") from None
        # Neither suffices alone: chmod changes the ctime, and FUSE may renumber inodes.
        is_replaced = status.st_ino != self._inode and status.st_ctime_ns != self._ctime
        if is_replaced or status.st_mtime_ns != self._mtime or status.st_size != self._size:
            raise SourceChangedError(f"{self.path} was replaced or modified while it was in use")
