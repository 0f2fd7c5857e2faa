"""Decodes every sample of a source, and sums up what it finds."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from .errors import DataError, escape_unprintable
from .parallel import map_samples
from .sources.base import UNLABELLED, Source

Measure = Callable[[int], dict[str, float]]
"""Decodes a sample in full, and returns its figures by name."""

_MAX_CLASSES_SHOWN = 40


@dataclass(frozen=True)
class Survey:
    source: Source
    figures: dict[str, np.ndarray]
    """For each sample. A bad one has NaN."""
    bad: list[str]
    """What is wrong with each bad sample, by name."""

    @property
    def good(self) -> np.ndarray:
        """The indices of the samples that can be read."""
        return np.flatnonzero(np.isfinite(next(iter(self.figures.values()), [])))

    def __str__(self) -> str:
        lines = [f"{self.source.path}: {len(self.source):,} samples, {len(self.bad):,} bad"]
        for section in filter(None, (list(self._classes()), list(self._figures()), self.bad)):
            lines += ["", *section]
        return "\n".join(map(escape_unprintable, lines))

    def _classes(self) -> Iterator[str]:
        labels, names = self.source.labels, self.source.classes
        if (labels == UNLABELLED).all():
            yield "No labels"
            return
        counts = np.bincount(labels[labels != UNLABELLED], minlength=len(names or ()))
        yield (
            f"{len(counts):,} classes, of {counts.min():,} to {counts.max():,} samples"
            + (f"; {empty:,} of them empty" if (empty := (counts == 0).sum()) else "")
        )
        shown = np.arange(len(counts))
        if len(counts) > _MAX_CLASSES_SHOWN:
            yield "The smallest and the largest:"
            shown = counts.argsort(kind="stable")[np.r_[:5, -5:0]]
        yield f"{'label':>8}{'samples':>12}  {'class' if names else ''}".rstrip()
        for label in shown.tolist():
            yield f"{label:8}{counts[label]:12,}  {names[label] if names else ''}".rstrip()

    def _figures(self) -> Iterator[str]:
        if self.figures:
            yield f"{'':8}{'least':>12}{'median':>12}{'most':>12}"
        for name, values in self.figures.items():
            spread = np.nanpercentile(values, [0, 50, 100], method="nearest")
            yield f"{name:8}" + "".join(f"{value:12,.0f}" for value in spread)


def survey(source: Source, measure: Measure, workers: int, chunk: int) -> Survey:
    figures: dict[str, np.ndarray] = {}
    bad = []
    with closing(map_samples(source, measure, np.arange(len(source)), workers, chunk)) as outcomes:
        for index, outcome in tqdm(outcomes, "decoding", len(source), False, unit="", disable=None):
            if isinstance(outcome, DataError):
                bad.append(str(outcome))
                continue
            for name, value in outcome.items():
                if name not in figures:
                    figures[name] = np.full(len(source), np.nan)
                figures[name][index] = value
    return Survey(source, figures, bad)
