"""The engine's step as an endless stream, for timing."""

from collections.abc import Iterator
from contextlib import closing

from torch import Tensor

from headrace.engine.config import Config
from headrace.engine.distributed import World
from headrace.engine.feed import Feed
from headrace.engine.hooks.training import training_hooks
from headrace.engine.loop import train_step
from headrace.engine.state import State


class OneBatch(Feed):
    def __init__(self, config: Config, world: World) -> None:
        super().__init__(config, world)
        with closing(self):
            self._batch = super().next(0)

    def next(self, step: int) -> tuple[Tensor, ...]:
        return self._batch


def one_step_forever(state: State, step: int = 0) -> Iterator[Tensor]:
    state.hooks = dict(training_hooks(state))
    for hook in state.hooks.values():
        hook.on_start(state)
    while True:
        state.step = step
        train_step(state)
        yield state.batch.inputs
