"""Scoring a finished run or pretrained weights: `headrace train --evaluate`."""

import dataclasses
import logging
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from . import run_folder
from .checkpoint import is_checkpoint, read_checkpoint, read_tensors
from .config import PORTABLE_KEYS, Config
from .data import DataConfig, Labels
from .distributed import World, join_world
from .errors import RunError
from .evaluation import Networks, score_networks
from .fingerprint import Fingerprint, compute_fingerprint, validate_same_data
from .journal import append_line, describe
from .methods import Quantised
from .methods.slimmable import Slimmable
from .networks import place
from .pretrained import match_labels
from .section import Section, validate
from .seeding import choose_algorithms
from .state import build_method
from .tasks import TASKS, Row, Task
from .trained import Trained

log = logging.getLogger(__name__)


class _Subject(NamedTuple):
    name: str
    step: int
    networks: Networks
    task: Task
    labels: Labels
    data: DataConfig
    expected_fingerprint: Fingerprint | None = None


def evaluate(config: Config, explicit_keys: Collection[str] = ()) -> list[Row]:
    """Score `data.val`, by default the checkpoint's, and return the lines on the leader.

    A checkpoint brings its own preprocessing and task, except for their keys in `explicit_keys`.
    """
    choose_algorithms(config.run.deterministic)
    with join_world(config.run.device, config.distributed.timeout) as world:
        if path := _find_checkpoint(config):
            # BN statistics that the checkpoint lacks are calibrated on data.train.
            is_moved = "data.train" in explicit_keys and config.data.train
            trained = Trained(path, [f"data.train={config.data.train}"] if is_moved else [])
            subject = _from_checkpoint(trained, config, explicit_keys)
        else:
            subject = _from_pretrained(config, world, explicit_keys)
        for variants in subject.networks.values():
            for network in variants.values():
                place(network, world.device, config.train.channels_last)
        source = subject.data.source("val")
        log.info("Evaluating %s on %s", subject.name, source)
        data = subject.data.model_copy(update={"cache": False})  # There is no second pass.
        with closing(data.eval_loader(source, world, subject.labels)) as loader:
            if expected := subject.expected_fingerprint:
                actual, remedy = compute_fingerprint(loader.source), "To score it, set data.val"
                validate_same_data(expected, actual, f"data.val: {source}", remedy)
            figures = score_networks(subject.networks, subject.task, loader, world)
    if not world.leads:
        return []
    for line in figures:
        log.info("%s", describe(line))
    origin = {"evaluated": subject.name, "data": source}
    lines = [{"phase": "val", "step": subject.step, **line, **origin} for line in figures]
    _record(lines, Path(config.run.dir))
    return lines


def _find_checkpoint(config: Config) -> Path | None:
    """The run's best.pt, unless `model.pretrained` names other weights than the run began with."""
    best, pretrained = Path(config.run.dir, run_folder.BEST), config.model.pretrained
    if not pretrained:
        if not best.exists():
            raise RunError(
                f"nothing to evaluate: {best} does not exist, and model.pretrained is off"
            )
        return best
    if best.exists():
        began = validate(Config, read_checkpoint(best)["config"]).model
        model = config.model
        if "name" not in model.model_fields_set:  # A resume takes the run's name too.
            model = model.model_copy(update={"name": began.name})
        if began.pretrained and began.get_weights_name() == model.get_weights_name():
            return best
        log.info("Passing over %s: that run began with other weights than the recipe names", best)
    path = config.model.get_weights_path()
    return path if path and is_checkpoint(read_tensors(path)) else None


def _from_checkpoint(trained: Trained, config: Config, explicit_keys: Collection[str]) -> _Subject:
    data = _overlay(trained.config.data, config.data, "data", {*PORTABLE_KEYS, *explicit_keys})
    fingerprint = None
    if data.val is None:
        data = data.model_copy(update={"val": trained.config.data.val})
        fingerprint = trained.val_fingerprint
    if data.preprocessing() != config.data.preprocessing():
        log.info("Using the checkpoint's preprocessing; data keys on the command line override it")
    networks = {w: {v: trained.network(w, v) for v in trained.variants} for w in trained.weights}
    task, options = trained.task, _overlay(trained.config.task, config.task, "task", explicit_keys)
    if options != trained.config.task:
        task = options.build("task", Task, TASKS, task.num_classes)
    name, step = str(trained.path), trained.step
    return _Subject(name, step, networks, task, trained.labels, data, fingerprint)


def _overlay(saved: Any, given: Any, key: str, explicit_keys: Collection[str]) -> Any:
    """The checkpoint's value of `key`, with only the explicit keys taken from the recipe's."""
    below = (k.removeprefix(f"{key}.") for k in explicit_keys if k.startswith(f"{key}."))
    names = {k.partition(".")[0] for k in below}
    if not names:
        return given if key in explicit_keys else saved
    if type(saved) is not type(given) or getattr(saved, "kind", "") != getattr(given, "kind", ""):
        return given
    is_crop = dataclasses.is_dataclass(type(saved))
    old, new = (dataclasses.asdict(each) if is_crop else dict(each) for each in (saved, given))
    changes = {n: _overlay(old.get(n), new.get(n), f"{key}.{n}", explicit_keys) for n in names}
    if isinstance(saved, Section):
        return saved.model_copy(update=changes)
    return dataclasses.replace(saved, **changes) if is_crop else saved | changes


def _from_pretrained(config: Config, world: World, explicit_keys: Collection[str]) -> _Subject:
    model, metadata = config.model.resolve_for_inference()
    own_data = config.data.model_copy(update=metadata.preprocessing)
    data = _overlay(own_data, config.data, "data", explicit_keys)
    if data.preprocessing() != config.data.preprocessing():
        log.info("Using the weights' preprocessing; data keys on the command line override it")
    config = config.model_copy(update={"data": data})
    source = data.source("val")
    if (
        data.train
        and not metadata.class_names
        and data.eval_loader(source, world, Labels()).classes
    ):
        source = data.train  # It may have classes that the validation set lacks.
    labels = match_labels(metadata, model.count_pretrained_classes(metadata), data, source, world)
    method = build_method(config, model.for_inference(labels), labels.num_classes)
    # Narrower widths would run with the BN statistics of the widest.
    if method.needs_calibration or isinstance(method, Slimmable):
        raise RunError(f"method.kind: {config.method.kind} can only evaluate its own checkpoints")
    if isinstance(method, Quantised):
        raise RunError(
            f"method.kind: {config.method.kind} has seen no data, so there is nothing to evaluate. "
            "Train the recipe first, or add method.kind=plain to score the float weights"
        )
    variants = {v: method.extract(method.network, v).eval() for v in method.eval_variants()}
    task = method.objective.task
    return _Subject(model.get_weights_name(), 0, {"raw": variants}, task, labels, data)


def _record(lines: list[Row], folder: Path) -> None:
    try:
        with run_folder.lock(folder):
            for line in lines:
                append_line(folder, line)
    except (RunError, OSError) as error:
        log.warning("The result is not added to the run folder: %s", error)
