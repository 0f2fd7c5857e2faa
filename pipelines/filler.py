"""The workers' job: fill some rows of a batch."""

from contextlib import suppress

import numpy as np

from .backends.base import Backend, BatchRequest
from .errors import SAMPLE_ERRORS, DataError, SourceChangedError, bad_sample
from .plan import Plan
from .reader import Reader
from .ring import Ring, narrowed, shared_array
from .sampling.rng import RandomStreams
from .workers import Job, Progress, Report

LEFT_OUT = -1
_MAX_STAND_INS = 100


class Filler:
    def __init__(
        self, plan: Plan, reader: Reader, backend: Backend, ring: Ring, skip_bad: bool
    ) -> None:
        self._plan, self._reader, self._backend = plan, reader, backend
        self._ring, self._skip_bad = ring, skip_bad
        self.prefetches = not backend.staging_bytes
        self._checked = shared_array((len(reader),), np.bool_)
        self.contents = shared_array((*ring.rows.shape[:2], 2), np.int64)
        """For each row of the ring: the sample in it, or LEFT_OUT, and whether it is mirrored."""

    def expect(self, job: Job, progress: Progress) -> None:
        if not self.prefetches:
            return
        indices = self._plan.indices(job.epoch, job.positions).tolist()
        progress.start(indices[0])
        with suppress(*SAMPLE_ERRORS):  # Reading reports them.
            self._reader.advise(indices, self._plan.create_streams(job.epoch, job.positions))

    def do(self, job: Job, progress: Progress) -> None:
        backend = (job.spare and self._backend.spare) or self._backend
        positions, rows = job.positions, slice(job.first_row, job.first_row + job.rows)
        pixels = narrowed(self._ring.rows[job.slot], backend.row_bytes)[rows]
        contents = self.contents[job.slot, rows]
        contents[:, 0] = indices = self._plan.indices(job.epoch, positions)
        streams = self._plan.create_streams(job.epoch, positions)

        def load_row(row: int, error: Exception | None = None) -> None:
            report = Report(job.slot, row=job.first_row + row)
            sample = indices.item(row), streams.select_row(row), pixels[row]
            contents[row] = self._fill_row(backend, *sample, progress, report, error)

        progress.start(indices.item(0))
        buffers = pixels, self._ring.staging[job.slot], contents[:, 1]
        backend.load_batch(
            BatchRequest(job.epoch, positions, indices, streams.copy(), *buffers, load_row)
        )

    def _fill_row(
        self,
        backend: Backend,
        index: int,
        rng: RandomStreams,
        row: np.ndarray,
        progress: Progress,
        report: Report,
        known_error: Exception | None,
    ) -> tuple[int, bool]:
        for _ in range(_MAX_STAND_INS):
            progress.start(index)
            try:
                if known_error:
                    raise known_error
                sample = self._reader.read(index, rng)
                if not backend.finds_damage and not self._checked[index]:
                    for picture in sample.pictures:
                        picture.check()
                    self._checked[index] = len(sample.pictures) == 1  # A clip's frames vary.
                backend.load_sample(sample, rng, row)
                return index, sample.view.columns.mirrored
            except SourceChangedError:
                raise
            except SAMPLE_ERRORS as error:
                failure, known_error = bad_sample(self._reader.describe(index), error), None
            if not self._skip_bad:
                raise failure
            progress.send(report._replace(text=str(failure), skipped=index))
            if not self._plan.train:
                backend.skip_sample(row)
                return LEFT_OUT, False
            # Another sample stands in, so that every rank keeps full batches and equal steps.
            position, epoch = rng.integers(self._plan.samples).item(), rng.integers(1 << 30).item()
            index = int(self._plan.indices(epoch, range(position, position + 1))[0])
        raise DataError(f"{_MAX_STAND_INS} samples in a row are bad. The last: {failure}")
