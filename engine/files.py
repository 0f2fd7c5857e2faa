"""File writes that survive a crash, a full disk and a second writer."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import RunError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with translate_write_errors(path), lock_output(path, path.with_name(f".{path.name}.lock")):
        partial.unlink(missing_ok=True)  # Left by a killed process.
        try:
            yield partial
            _flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _flush(path.parent)


@contextmanager
def lock_output(path: Path, lock_path: Path) -> Iterator[None]:
    """Hold `lock_path`, and remove it on exit. Raise RunError if another writer holds it."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a") as file:
        is_locked = False
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have removed the file after it was opened here.
            is_locked = os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
        if not is_locked:
            raise RunError(f"another job is writing {path}")
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    with translate_write_errors(path), path.open("ab") as file:
        file.write(content)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
