"""Runs a conversion: in parallel, resumably, and naming every sample that fails."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..errors import DataError
from ..parallel import map_samples
from ..sources.base import Names, Source
from .columns import Columns
from .layout import SPAN
from .options import PackOptions
from .writer import Entry, PackWriter

log = logging.getLogger(__name__)

Encoded = tuple[Iterable[bytes], dict[str, float]]
"""A sample's records, and figures to add up over the pack."""


@dataclass(frozen=True)
class Job:
    source: Source
    kind: str
    options: PackOptions
    encode: Callable[[int], Encoded]
    chunk: int
    """Samples that a worker takes at a time."""
    tables: dict[bytes, bytes] = field(default_factory=dict)
    """What this kind of pack holds beside the tables of every pack."""
    figure_tables: tuple[str, ...] = ()
    """Figures that become tables too, with each sample's own value."""
    columns: Columns = field(default_factory=Columns)


@dataclass(frozen=True)
class Report:
    samples: int
    skipped: list[str]
    pack_bytes: int
    figures: dict[str, float]


def run_job(job: Job, dest: Path, workers: int, overwrite: bool, skip_bad: bool) -> Report:
    source = job.source
    job.columns.validate_values(len(source))
    spans = np.zeros(len(source), SPAN)
    figures: Counter[str] = Counter()
    figure_tables = {name: np.zeros(len(source), "<i8") for name in job.figure_tables}
    failed = []

    def note(index: int, entry: Entry) -> None:
        spans[index] = (entry.first_record, entry.record_count)
        figures.update(entry.figures)  # type: ignore[arg-type]
        for name, table in figure_tables.items():
            table[index] = entry.figures[name]

    def encode(index: int) -> tuple[str, Encoded]:
        return source.stamp(index), job.encode(index)

    with closing(PackWriter(dest, overwrite)) as writer:
        for index, entry in _resume(job, writer):
            note(index, entry)
        missing = np.flatnonzero(spans["count"] == 0)
        done = len(source) - len(missing)
        with (
            logging_redirect_tqdm(),
            tqdm(desc="packing", total=len(source), initial=done, unit="", disable=None) as bar,
            closing(map_samples(source, encode, missing, workers, job.chunk)) as outcomes,
        ):
            for index, outcome in outcomes:
                bar.update()
                if isinstance(outcome, DataError):
                    log.warning("%s", outcome)
                    failed.append(source.name(index))
                else:
                    stamp, (records, counts) = outcome
                    note(index, writer.add(_identity(job, index), stamp, records, counts))
        writer.commit()

        kept = np.flatnonzero(spans["count"])
        if not len(kept):
            raise DataError(f"none of the files in {source.path} can be read")
        if failed and not skip_bad:
            raise DataError(
                f"{len(failed)} of {len(source)} files cannot be read, first {failed[0]}. Repair "
                "or remove them, or add --skip-bad, and run the command again: the rest is kept"
            )
        manifest = {
            "kind": job.kind,
            "classes": source.classes,
            "options": asdict(job.options),
            "skipped": failed,
            **job.columns.get_manifest_entries(),
        }
        names = Names.of(source.name(index) for index in kept.tolist())
        tables = job.tables | job.columns.encode_tables(kept)
        tables |= {name.encode(): table[kept].tobytes() for name, table in figure_tables.items()}
        size = writer.finish(names, source.labels[kept], spans[kept], manifest, tables)
    return Report(len(kept), failed, size, dict(figures))


def _identity(job: Job, index: int) -> str:
    return f"{job.kind} {job.options} {job.source.identity(index)}"


def _resume(job: Job, writer: PackWriter) -> list[tuple[int, Entry]]:
    """What an earlier attempt stored; nothing, if the source has since lost or changed any."""
    if not writer.stored_samples:
        return []
    stored = []
    for index in range(len(job.source)):
        entry = writer.entry(_identity(job, index))
        try:
            if entry and entry.stamp == job.source.stamp(index):
                stored.append((index, entry))
        except OSError:
            continue
    if len({entry.first_record for _, entry in stored}) == writer.stored_samples:
        log.info("Continuing: %d of %d samples are packed", len(stored), len(job.source))
        return stored
    log.info("The source or the options have changed since the last attempt: starting over")
    writer.start_over()
    return []
