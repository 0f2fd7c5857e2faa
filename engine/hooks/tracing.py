"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

import logging
from pathlib import Path

from torch import profiler

from ..files import replacing
from ..run_folder import TRACE
from ..state import State
from .base import Hook

log = logging.getLogger(__name__)

_WARM_STEPS = 10


class Tracer(Hook):
    """Records `run.profile` steps, once compiling and the workers' start are over."""

    def __init__(self) -> None:
        self._steps = range(0)
        self._profile: profiler.profile | None = None

    def on_start(self, state: State) -> None:
        count, total = state.config.run.profile, state.clock.total_steps
        first = max(min(state.step + _WARM_STEPS, total - count), state.step)
        self._steps = range(first, min(first + count, total))
        self.after_step(state)

    def after_step(self, state: State) -> None:
        if self._steps and state.step == self._steps.start:
            self._profile = profiler.profile(record_shapes=True)
            self._profile.start()
        elif self._profile and state.step == self._steps.stop:
            profile, path = self._profile, Path(state.config.run.dir, TRACE)
            self.close()
            with replacing(path) as partial:
                profile.export_chrome_trace(str(partial))
            log.info("Wrote a trace of %d steps to %s", len(self._steps), path)

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
        self._profile = None
