"""Where figures go: metrics.jsonl, TensorBoard and the text log."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from tqdm.contrib.logging import logging_redirect_tqdm

from .errors import RunError
from .files import append_bytes, replacing
from .text_log import LogFileHandler

if TYPE_CHECKING:
    from .event_file import EventFile

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_FORMATS = {
    "epoch": "epoch {:.2f}",
    "weights": "{}",
    "variant": "{}",
    "phase": "{}",
    "protocol": "({})",
    "top1": "top1 {:.2f}",
    "top5": "top5 {:.2f}",
    "samples_per_second": "{:.0f}/s",
    "data_wait": "wait {:.0%}",
    "prefetched": "ready {:.1f}",
}


def describe(figures: Mapping[str, Any]) -> str:
    return "  ".join(
        _FORMATS[name].format(value)
        if name in _FORMATS
        else f"{name} {value:{'.4g' if isinstance(value, float) else ''}}"
        for name, value in figures.items()
    )


def to_json(line: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    )


def append_line(folder: Path, line: Mapping[str, Any]) -> None:
    append_bytes(folder / METRICS, f"{to_json(line)}\n".encode())


class Journal:
    """Silent until it is opened, which only the leader does."""

    def __init__(self, folder: Path) -> None:
        self.lines = 0
        self._folder = folder
        self._text = LogFileHandler(folder / "log.txt")
        self._board: EventFile | None = None

    @contextmanager
    def open(self, step: int, lines: int) -> Iterator[None]:
        """Carry on from a checkpoint, and forget what was logged after it."""
        from .event_file import EventFile  # tensorboardX is slow to import.

        self._keep_first(lines)
        logger = logging.getLogger("headrace")
        logger.setLevel(logger.level or logging.INFO)
        self._board = EventFile(self._folder, step + 1)
        with logging_redirect_tqdm():
            logger.addHandler(self._text)
            try:
                yield
            except Exception as error:
                with suppress(RunError):  # A full disk must not replace the first error.
                    self._note(f"error: {error}")
                raise
            finally:
                logger.removeHandler(self._text)

    def write(self, line: Mapping[str, Any], on_console: bool = True) -> None:
        if self._board is None:
            return
        append_line(self._folder, line)
        self.lines += 1
        tag = "/".join(line[key] for key in ("phase", "weights", "variant") if key in line)
        scalars = {f"{tag}/{k}": value for k, value in line.items() if isinstance(value, float)}
        self._board.add_scalars(scalars, line["step"])
        if on_console:
            log.info("%s", describe(line))
        else:
            self._note(describe(line))

    def show(self, tag: str, pixels: np.ndarray, step: int) -> None:
        """Send a height x width x 3 picture to TensorBoard."""
        if self._board is not None:
            self._board.add_image(tag, pixels, step)

    def histogram(self, tag: str, values: Tensor, step: int) -> None:
        """Send a distribution to TensorBoard. Reads the device."""
        if self._board is not None:
            self._board.add_histogram(tag, values.detach().cpu().numpy(), step)

    def _note(self, message: str) -> None:
        """Add to the text log alone."""
        self._text.handle(logging.makeLogRecord({"msg": message}))

    def _keep_first(self, count: int) -> None:
        """Keep the run's first lines, and those that --evaluate has added."""
        path = self._folder / METRICS
        kept = []
        for text in path.read_bytes().splitlines() if path.exists() else []:
            try:
                by_evaluate = "evaluated" in json.loads(text)
            except ValueError:  # Cut short by a crash.
                continue
            if by_evaluate or self.lines < count:
                kept.append(text + b"\n")
                self.lines += not by_evaluate
        with replacing(path) as partial:
            partial.write_bytes(b"".join(kept))
