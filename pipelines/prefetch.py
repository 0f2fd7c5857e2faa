"""Keeps the workers a few batches ahead of the consumer, across the ends of epochs."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .backends.base import Backend, Batch
from .errors import DataError
from .filler import Filler
from .plan import Plan
from .reader import Reader
from .ring import LENDABLE_SLOTS, Ring
from .workers import MAX_JOBS_A_BATCH, InlineWorker, Job, Workers

log = logging.getLogger(__name__)

# The share of a batch that goes to a spare backend rises slowly, and falls faster.
_SHARE_RISE, _SHARE_FALL, _MAX_SHARE = 1 / 64, 1 / 32, 7 / 8


def count_staging_slots(workers: int) -> int:
    """Return the ring's size for a backend whose workers each load a whole batch."""
    return 2 + workers + LENDABLE_SLOTS


@dataclass
class _Order:
    """A batch that the workers have been asked for."""

    slot: int
    epoch: int
    positions: range
    rows_left: int
    spare_rows: int
    texts: defaultdict[tuple[int, int | None], str] = field(
        default_factory=lambda: defaultdict(str)
    )
    """What went wrong, by row and by the sample that was skipped for it."""


class Prefetcher:
    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        backend: Backend,
        workers: int,
        skipped: dict[int, str] | None,
        timeout: float,
        niceness: int,
    ) -> None:
        """`skipped` collects bad samples and their causes. Without it, the first is an error."""
        self._plan, self._skipped = plan, skipped
        self._max_skipped = max(len(reader) // 100, 10)
        rows = min(plan.batch_size, plan.samples)
        if backend.staging_bytes:
            self._chunk, self._depth = rows, count_staging_slots(workers) - LENDABLE_SLOTS
        else:
            # Several workers share a batch, so that the first comes soon and few are in memory.
            chunk = max(min(reader.chunk, rows // max(workers, 1)), -(-rows // MAX_JOBS_A_BATCH))
            self._chunk = chunk + -chunk % reader.together
            self._depth = 2 + -(-2 * workers * self._chunk // rows)
        self._has_spare, self._spare_share = backend.spare is not None, 0.0
        self.ring = Ring(self._depth, rows, backend.row_bytes, backend.staging_bytes)
        self._filler = Filler(plan, reader, backend, self.ring, skipped is not None)
        self._workers = (
            Workers(workers, self._filler, reader.describe, timeout, niceness)
            if workers
            else InlineWorker(self._filler)
        )
        self._orders: deque[_Order] = deque()

    @property
    def ready(self) -> int:
        self._collect(wait=False)
        return sum(order.rows_left == 0 for order in self._orders)

    def stream(self, first_step: int) -> Iterator[Batch[np.ndarray]]:
        """Batches from the given one onwards, without end. An earlier stream must not be used."""
        while self._orders:
            self.ring.release(self._next_done().slot)
        count = len(self._plan)
        steps = (divmod(step, count) for step in itertools.count(first_step))
        while True:
            while len(self._orders) < self._depth:
                self._place(*next(steps))
            if self._has_spare:
                self._adjust_share()
            order = self._next_done()
            indices, mirrored = self._filler.contents[order.slot, : len(order.positions)].T.copy()
            rows, staging = self.ring.lend(order.slot, len(order.positions))
            self._place(*next(steps))
            self._review(order)
            batch = Batch(rows, indices, mirrored, order.epoch, order.positions)
            yield batch._replace(spare_rows=order.spare_rows, staging=staging)
            del rows, batch

    def close(self) -> None:
        self._workers.close()

    def _adjust_share(self) -> None:
        """Give the workers more while they are idle, so that they are never what the run waits for.

        That also takes work off an accelerator that is the limit because of its network.
        """
        change = _SHARE_RISE if self.ready == len(self._orders) else -_SHARE_FALL
        self._spare_share = min(max(self._spare_share + change, 0), _MAX_SHARE)

    def _place(self, epoch: int, batch: int) -> None:
        positions = self._plan.positions(batch)
        count = len(positions)
        spare_rows = int(self._spare_share * count)
        order = _Order(self.ring.reserve(), epoch, positions, count, spare_rows)
        self._orders.append(order)
        bounds = sorted({*range(0, count, self._chunk), spare_rows, count})
        self._workers.submit(
            [
                Job(order.slot, epoch, positions[row], row, end - row, row < spare_rows)
                for row, end in itertools.pairwise(bounds)
            ]
        )

    def _next_done(self) -> _Order:
        while self._orders[0].rows_left:
            self._collect(wait=True)
        return self._orders.popleft()

    def _collect(self, wait: bool) -> None:
        orders = {order.slot: order for order in self._orders}
        for report in self._workers.collect(wait):
            order = orders[report.slot]
            order.rows_left -= report.rows_done
            if report.text:
                order.texts[report.row, report.skipped] += report.text

    def _review(self, order: _Order) -> None:
        for (_, index), text in sorted(order.texts.items(), key=lambda item: item[0][0]):
            if index is None or self._skipped is None:
                raise DataError(text)
            if index not in self._skipped:
                self._skipped[index] = text
                log.warning("Skipping bad sample %d: %s", len(self._skipped), text)
                if len(self._skipped) > self._max_skipped:
                    raise DataError(f"more than {self._max_skipped} samples are bad. Last: {text}")
