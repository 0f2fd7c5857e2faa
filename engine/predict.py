"""Each file's predictions, and per-class results where there are labels: `headrace predict`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from ..pipelines import VideoLoader
from .data import Loader
from .distributed import World, choose_device
from .errors import RunError
from .evaluation import concatenate
from .files import lock_output
from .journal import describe
from .mask_files import lock_mask_directory, write_masks
from .networks import place
from .tables import SUFFIXES, read_fields, write_table
from .tasks import TASKS, Listing, Row, Scores, Task
from .trained import Trained
from .video import Outputs, whole_videos

log = logging.getLogger(__name__)

CLASSES_TABLE = "classes.csv"
_CLASS_FIELDS = ({"class", "samples", "loss", "top1", "top5"}, {"class", "samples", "ap"})


def predict(
    checkpoint: Path,
    source: str,
    dest: Path,
    *,
    top: int | None = None,
    logits: bool = False,
    variant: str | None = None,
    weights: str | None = None,
    overrides: Sequence[str] = (),
) -> None:
    if dest.resolve() == Path(source).resolve():
        raise RunError(f"{dest} is the source; write the predictions to another file")
    if top is not None and top < 1:
        raise RunError("--top must be at least 1")
    trained = Trained(checkpoint, overrides)
    names, config = trained.class_names, trained.local
    task = config.task.build("task", Task, TASKS, trained.task.num_classes)
    if task.predicts_masks == (dest.suffix in SUFFIXES):
        table = f"the name must end in {' or '.join(SUFFIXES)}"
        raise RunError(f"{dest}: {'masks need a folder' if dest.suffix in SUFFIXES else table}")
    if (top or logits) and not task.ranks_classes:
        raise RunError(f"--top and --logits do not apply to task.kind={config.task.kind}")
    world = World(choose_device(config.run.device))
    network = trained.network(*trained.choose(weights, variant))
    place(network, world.device, config.train.channels_last)
    loader = config.data.eval_loader(source, world, trained.labels, labelled=False)
    listing = Listing(names, top or 5, logits)
    scores: list[Scores] = []

    def rows() -> Iterator[Row]:
        for outputs, targets, indices in _outputs(task, network, loader):
            predicted, scored = task.predict(outputs, targets, indices, listing)
            if scored:
                scores.append(scored | {"index": indices})
            for index, row in zip(indices.tolist(), predicted, strict=True):
                yield {"file": loader.source.name(index), **row}

    # One lock covers the predictions and the per-class table, so that both come from one job.
    if task.predicts_masks:
        class_table, lock = dest / CLASSES_TABLE, lock_mask_directory(dest)
    else:
        class_table = dest.with_suffix(f".classes{dest.suffix}")
        lock = lock_output(dest, dest.with_name(f".{dest.name}.job"))
    with closing(loader), lock, torch.no_grad():
        replaces_table = dest.is_file()
        task.begin(loader)
        if task.predicts_masks:
            write_masks(rows(), loader.source.names, dest)
        else:
            write_table(rows(), dest)
        log.info("Wrote %s: %d predictions", dest, len(loader.source) - len(loader.skipped))
        if scores:
            _report(task, concatenate(scores), names, class_table)
        elif replaces_table and class_table.is_file() and read_fields(class_table) in _CLASS_FIELDS:
            class_table.unlink()  # It describes the predictions that were replaced.


def _outputs(task: Task, network: nn.Module, loader: Loader) -> Iterator[Outputs]:
    batches = (
        (task.infer(network, inputs), targets, indices)
        for inputs, targets, indices in tqdm(loader, unit="batch", disable=None)
    )
    if isinstance(loader, VideoLoader):
        return whole_videos((o.cpu(), t.cpu(), i.cpu()) for o, t, i in batches)
    return batches


def _report(task: Task, scores: Scores, names: Sequence[str], table: Path) -> None:
    indices = scores.pop("index")
    log.info("%s", describe(task.summarise_set(scores, indices)))
    if rows := task.per_class(scores, names):
        write_table(rows, table)
        log.info("Wrote %s", table)
