"""Text logs with one printable line per record, whatever a file name contains."""

import logging
from pathlib import Path

from ..pipelines.errors import escape_unprintable
from .files import append_bytes


class EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


class LogFileHandler(logging.Handler):
    """Raises RunError for a failed write, where `logging.FileHandler` prints a traceback."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.setFormatter(EscapingFormatter("%(asctime)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        append_bytes(self._path, f"{self.format(record)}\n".encode(errors="backslashreplace"))
