"""Tells the user, once, that the loader holds the run back."""

import logging
import time

from ..advice import loader_advice
from ..state import State
from .base import Hook

log = logging.getLogger(__name__)

_WORTH_SAYING = 0.2
_MIN_STEPS, _MIN_SECONDS = 10, 1.0


class DataWait(Hook):
    """It judges at log lines, since only there has the host waited for the device."""

    def __init__(self) -> None:
        self._has_spoken = False
        self._judges_from = self._steps = 0
        self._seconds = self._waited = 0.0

    def on_start(self, state: State) -> None:
        self._judges_from = state.step + 2  # The first step waits for the workers to start.
        self._first_epoch_ends = state.step + state.clock.steps_per_epoch

    def after_step(self, state: State) -> None:
        feed = state.feed
        fills_a_cache = feed.loader.caches and state.step <= self._first_epoch_ends
        if self._has_spoken or fills_a_cache or state.step < self._judges_from:
            return
        self._steps += 1
        self._seconds += time.perf_counter() - feed.asked_at
        self._waited += feed.delivered_at - feed.asked_at
        has_seen_enough = self._steps >= _MIN_STEPS and self._seconds >= _MIN_SECONDS
        if has_seen_enough and state.clock.is_due(state.config.run.log_every, state.step):
            self._judge(state)

    def _judge(self, state: State) -> None:
        share = self._waited / self._seconds
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        if share >= _WORTH_SAYING:
            self._has_spoken = True
            log.warning(
                "Training waits for data %.0f%% of the time: %s. `headrace bench` tells more",
                *(100 * share, loader_advice(state.feed.loader)),
            )
