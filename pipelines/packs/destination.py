"""Locks a pack's output directory, and verifies that the packer wrote everything in it."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import lmdb

from ..errors import DataError
from . import layout
from .tables import Tables
from .trailer import read_trailer

_REQUIRED_DATABASES = {layout.RECORDS, layout.TABLES, layout.JOURNAL}


class Destination:
    def __init__(self, directory: Path, overwrite: bool) -> None:
        self._directory, self._overwrite = directory, overwrite
        self.partial_file = directory / layout.PARTIAL_FILE
        self._data_file = directory / layout.DATA_FILE
        self._spool_directory = directory / layout.SPOOL_FOLDER
        if directory.exists() and not directory.is_dir():
            raise DataError(f"{directory} exists and is not a pack. Choose another destination")
        directory.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(directory, os.O_RDONLY)
        try:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"{directory} is being written by another process") from None
            # Only under the lock: until then, another packer can still publish its file.
            self._validate_entries()
            self._validate_data_file()
            self._validate_partial_file()
        except BaseException:
            os.close(self._lock)
            raise

    def validate_unmoved(self) -> None:
        """The lock follows the inode, so a new directory at this path is another process's."""
        if not self._is_unmoved():
            raise DataError(f"{self._directory} was moved or deleted during packing")

    def publish_file(self) -> None:
        self.validate_unmoved()
        self._validate_data_file()
        self._remove_spool()
        self.partial_file.replace(self._data_file)
        os.fsync(self._lock)

    def close(self) -> None:
        if self._is_unmoved():
            self._remove_spool()
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # Forked processes may share the descriptor.
        os.close(self._lock)

    def _is_unmoved(self) -> bool:
        directory = self._directory
        return directory.exists() and os.path.samestat(directory.stat(), os.fstat(self._lock))

    def _remove_spool(self) -> None:
        with suppress(OSError):  # It is absent, or holds files that the packer did not write.
            for file in filter(_is_spool_file, self._spool_directory.iterdir()):
                file.unlink()
            self._spool_directory.rmdir()

    def _validate_entries(self) -> None:
        for entry in self._directory.iterdir():
            if entry == self._spool_directory and entry.is_dir() and not entry.is_symlink():
                is_resumed = self.partial_file.exists()
                is_valid = all(is_resumed and _is_spool_file(file) for file in entry.iterdir())
            elif entry == self.partial_file:
                is_valid = entry.is_file() and not entry.is_symlink()
            else:
                is_valid = entry.name in (layout.DATA_FILE, "lock.mdb") and entry.is_file()
            if not is_valid:
                raise self._make_foreign_error(entry)

    def _validate_data_file(self) -> None:
        if not self._data_file.exists():
            return
        with self._data_file.open("rb") as stream:
            has_trailer = read_trailer(stream.fileno()) is not None
        if not has_trailer:
            try:
                Tables(self._directory)
            except DataError as error:
                raise DataError(
                    f"{error}. --overwrite replaces only a pack, so delete {self._data_file} "
                    "or choose another destination"
                ) from None
        if not self._overwrite:
            raise DataError(
                f"{self._directory} already holds a finished pack. --overwrite replaces it"
            )

    def _validate_partial_file(self) -> None:
        if not self.partial_file.exists() or not self.partial_file.stat().st_size:
            return
        try:
            with (
                layout.read_environment(self.partial_file) as environment,
                environment.begin() as transaction,
            ):
                entry_count = environment.stat()["entries"]
                has_databases = all(map(transaction.get, _REQUIRED_DATABASES))
        except lmdb.Error as error:
            raise DataError(f"cannot resume {error}. Delete it to start over") from None
        if entry_count and not has_databases:
            raise self._make_foreign_error(self.partial_file)

    def _make_foreign_error(self, entry: Path) -> DataError:
        return DataError(
            f"{self._directory} exists and is not a pack: the packer did not write {entry.name}. "
            "Choose another destination"
        )


def _is_spool_file(path: Path) -> bool:
    return path.name.isdecimal() and path.is_file()
