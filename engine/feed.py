"""The training batches of a whole run, from any step, across epochs and crop sizes."""

import time
from collections.abc import Iterator

from torch import Tensor
from torch.profiler import record_function

from .config import Config
from .data import Labels, Loader, Size
from .distributed import World
from .fingerprint import compute_fingerprint, compute_shared_fingerprint, validate_same_data


class Feed:
    def __init__(self, config: Config, world: World, class_names: list[str] | None = None) -> None:
        self._config, self._world = config, world
        self._size = config.data.size
        self._batches: Iterator[tuple[Tensor, ...]] | None = None
        self.loader = self._open(Labels(config.model.num_classes, class_names))
        self.labels = Labels(
            config.model.num_classes or self.loader.num_classes, self.loader.classes
        )
        self.fingerprint = compute_shared_fingerprint(self.loader.source, world, "data.train")
        self.samples = self.loader.samples
        self.clock = config.clock(self.samples)
        self.asked_at = self.delivered_at = 0.0
        """For the latest batch, by `time.perf_counter`."""

    def next(self, step: int) -> tuple[Tensor, ...]:
        """The inputs and targets of `step`. The first call may name any step; the rest follow."""
        self.asked_at = time.perf_counter()
        if (size := self._size_at(step)) != self._size:
            self.close()
            self._size, self._batches = size, None
            self.loader = self._open(self.labels)
            validate_same_data(
                self.fingerprint,
                compute_fingerprint(self.loader.source),
                f"data.train: {self._config.data.train}, reopened for data.stages at step {step},",
                "Restore the data, and resume",
            )
        if self._batches is None:
            self.loader.set_epoch(*divmod(step, self.clock.steps_per_epoch))
            self._batches = _endless(self.loader)
        with record_function("wait for data"):
            batch = next(self._batches)
        self.delivered_at = time.perf_counter()
        return batch

    def close(self) -> None:
        self.loader.close()

    def _open(self, labels: Labels) -> Loader:
        config = self._config
        return config.data.train_loader(self._world, labels, config.run.seed, self._size)

    def _size_at(self, step: int) -> Size:
        data = self._config.data
        ahead = [stage for stage in data.stages if step < self.clock.steps(stage.until)]
        return min(ahead, key=lambda s: self.clock.steps(s.until)).size if ahead else data.size


def _endless(loader: Loader) -> Iterator[tuple[Tensor, ...]]:
    while True:
        yield from loader
