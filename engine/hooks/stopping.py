"""Turning a signal to any rank into a stop of all ranks at the same point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..distributed import World
from ..errors import Stopped
from ..state import State
from . import Hook

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stopper(Hook):
    def __init__(self, world: World, on_stop: Callable[[], None]) -> None:
        self._world, self._on_stop = world, on_stop
        self._received = 0
        self._vote = torch.zeros(1, dtype=torch.int32)
        self._voting: dist.Work | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may set handlers. In another, signals belong to the calling program.
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def after_step(self, state: State) -> None:
        if state.step < state.clock.total_steps:
            self.poll()

    def poll(self) -> None:
        """Raise Stopped if a signal has come. All ranks must poll at the same points.

        Each poll starts a vote and reads the previous one, so no rank waits for the network.
        """
        if self._voting:
            self._voting.wait()
        number = int(self._vote) if self._world.size > 1 else self._received
        if number:
            self._on_stop()
            raise Stopped(signal.Signals(number))
        if self._world.size > 1:
            self._vote[0] = self._received
            self._voting = dist.all_reduce(
                self._vote, dist.ReduceOp.MAX, self._world.group, async_op=True
            )

    def _note(self, number: int, frame: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        self._received = number
