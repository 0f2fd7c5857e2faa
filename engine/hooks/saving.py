"""Checkpoints, written by a thread while training goes on."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..checkpoint import Checkpoint, snapshot, write_checkpoint
from ..journal import Journal
from ..run_folder import BEST, LAST, is_improvement
from ..state import State
from . import Hook

log = logging.getLogger(__name__)


class Saver(Hook):
    def __init__(self, journal: Journal, saved_step: int) -> None:
        self._journal = journal
        self._saved_step = saved_step
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def after_step(self, state: State) -> None:
        if self._writing and self._writing.done():
            self.wait()
        is_due = state.clock.is_due(state.config.run.save_every, state.step)
        if is_due and state.step != self._saved_step:
            self.save(state)

    def save_now(self, state: State) -> None:
        """Return once this step is on disk. A launcher kills all ranks when the first one exits."""
        if state.step != self._saved_step:
            self.save(state)
        state.world.from_leader(self.wait)
        log.info("Stopped and saved at step %d. The same command resumes the run", state.step)

    def save(self, state: State, scored: Checkpoint | None = None) -> None:
        """The step waits for a copy in host memory, and for a write that is still going on."""
        state.check_finite()
        self.wait()
        shared, ranks = state.state_dict(), state.world.gather(snapshot(state.own_state_dict()))
        self._saved_step = state.step
        directory = Path(state.config.run.dir)
        if scored and state.world.leads and not (directory / BEST).exists():
            state.best = None  # It was deleted during the run.
        is_best = bool(scored) and is_improvement(state.history[-1], state.best)
        if is_best:
            state.best = state.history[-1]
        if state.world.leads:
            checkpoint = snapshot(shared | {"scored": scored})
            checkpoint["fingerprint"] = state.feed.fingerprint
            checkpoint |= {"ranks": ranks, "metric_lines": self._journal.lines}
            paths = [directory / name for name in [BEST] * is_best + [LAST]]
            self._writing = self._thread.submit(_write, checkpoint, paths)

    def wait(self) -> None:
        """Finish the write in progress, and raise its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()


def _write(checkpoint: Checkpoint, paths: list[Path]) -> None:
    for path in paths:
        write_checkpoint(checkpoint, path)
