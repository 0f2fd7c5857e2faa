"""Completes a recipe with the network, preprocessing and classes of its pretrained weights."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import run_folder
from .checkpoint import read_checkpoint
from .config import Config
from .data import DataConfig, Labels
from .distributed import World
from .errors import RunError
from .section import Section
from .weights_metadata import WeightsMetadata, is_timm_location, parse_checkpoint

log = logging.getLogger(__name__)

_NORMALIZATION_KEYS = ("mean", "std")


class ResolvedRecipe(NamedTuple):
    config: Config
    class_names: list[str] | None = None
    """The names that the pretrained head imposes on the data. None lets the data decide."""


def resolve_recipe(config: Config, world: World) -> ResolvedRecipe:
    """Fill the keys that `config` leaves unset from `model.pretrained`.

    A run that updates no weights, such as post-training quantization, also takes the classes and
    the rest of the preprocessing, since it cannot adapt to others.
    """
    if not (config.model.pretrained or is_timm_location(config.model.name)):
        return ResolvedRecipe(config)

    def resolve_changes() -> tuple[dict[str, Any], dict[str, Any], list[str] | None]:
        resolved, class_names = _resolve(config, world)
        model_changes = _get_changes(config.model, resolved.model)
        return model_changes, _get_changes(config.data, resolved.data), class_names

    # Only the leader reads run.dir. It sends the changes alone, since paths may differ by machine.
    model_changes, data_changes, class_names = world.from_leader(resolve_changes)
    model = config.model.model_copy(update=model_changes)
    data = config.data.model_copy(update=data_changes)
    return ResolvedRecipe(config.model_copy(update={"model": model, "data": data}), class_names)


def _get_changes(old: Section, new: Section) -> dict[str, Any]:
    return {key: value for key, value in new if value != getattr(old, key)}


def _resolve(config: Config, world: World) -> ResolvedRecipe:
    for name in (run_folder.LAST, run_folder.BEST):
        if (path := Path(config.run.dir, name)).exists():
            return _resolve_from_run(config, path)

    model = config.model.resolve_location()
    metadata = model.read_metadata()
    class_names, is_frozen = None, not config.optimizer.updates_weights
    model = model.apply_metadata(metadata, inherits_args=is_frozen)
    data = _apply_preprocessing(config, metadata.preprocessing)
    if is_frozen or config.train.freeze_bn:
        _validate_frozen_weights(config, data, metadata)
    if is_frozen and model.pretrained:
        num_classes = model.count_pretrained_classes(metadata)
        labels = match_labels(metadata, num_classes, data, data.source("train"), world)
        model, class_names = model.model_copy(update={"num_classes": num_classes}), labels.names
    if (data.mean, data.std) != (config.data.mean, config.data.std):
        log.info("Using the data.mean=%s and data.std=%s of model.pretrained", data.mean, data.std)
    return ResolvedRecipe(config.model_copy(update={"model": model, "data": data}), class_names)


def match_labels(
    metadata: WeightsMetadata, num_classes: int | None, data: DataConfig, source: str, world: World
) -> Labels:
    """Name the outputs of a pretrained head, so that loaders number `source` as the head does."""
    if metadata.class_names:
        return Labels(num_classes, metadata.class_names)
    loader = data.eval_loader(source, world, Labels())
    names, num_classes = loader.classes, num_classes or loader.num_classes
    if not names:
        return Labels(num_classes)
    if metadata.is_imagenet_1k:
        from timm.data import ImageNetInfo

        if not set(wordnet_ids := ImageNetInfo().label_names()).isdisjoint(names):
            return Labels(num_classes, list(wordnet_ids))
    if len(names) == num_classes:
        return Labels(num_classes, names)
    if all(name.isdecimal() for name in names):
        numbered = {int(name): name for name in names}
        return Labels(num_classes, [numbered.get(i, str(i)) for i in range(num_classes)])
    raise RunError(
        f"model.pretrained has no head for these {len(names)} classes of {source}: it has "
        f"{num_classes} outputs, and no names to match them to. Use a list file with label numbers"
    )


def _resolve_from_run(config: Config, path: Path) -> ResolvedRecipe:
    """A resumed run keeps its values, even if the pretrained weights have changed or are gone."""
    saved = read_checkpoint(path)
    metadata, saved_model = parse_checkpoint(saved, path), saved["config"]["model"]
    metadata = dataclasses.replace(metadata, args=saved_model["args"])
    model, is_frozen = config.model, not config.optimizer.updates_weights
    if is_timm_location(model.name):
        is_same_location = model.pretrained is True and model.name == saved_model["pretrained"]
        model = model.resolve_location(metadata if is_same_location else None)
    model = model.apply_metadata(metadata, inherits_args=is_frozen)
    if is_frozen and model.num_classes is None:
        model = model.model_copy(update={"num_classes": saved_model["num_classes"]})
    data = _apply_preprocessing(config, metadata.preprocessing)
    resolved = config.model_copy(update={"model": model, "data": data})
    return ResolvedRecipe(resolved, metadata.class_names if is_frozen else None)


def _apply_preprocessing(config: Config, preprocessing: Mapping[str, Any]) -> DataConfig:
    data = config.data
    keys = set(_NORMALIZATION_KEYS if config.optimizer.updates_weights else preprocessing)
    keys -= data.model_fields_set
    if "size" in data.model_fields_set:  # The recipe's val_size follows its own size.
        keys.discard("val_size")
    return data.model_copy(update={k: v for k, v in preprocessing.items() if k in keys})


def _validate_frozen_weights(config: Config, data: DataConfig, metadata: WeightsMetadata) -> None:
    """Training adapts weights and BN statistics to new inputs, unless they are frozen."""
    cause = "train.freeze_bn" if config.optimizer.updates_weights else "optimizer.lr=0"
    if metadata.needs_calibration and config.train.freeze_bn:
        raise RunError(
            f"model.pretrained: {config.model.pretrained} has no calibrated BN statistics for "
            "train.freeze_bn to keep; use best.pt, or the file that `headrace export` makes of it"
        )
    if data.video and data.video.modality == "flow" and "video" not in metadata.preprocessing:
        return  # The statistics of a backbone's RGB images do not describe optical flow.
    for key in _NORMALIZATION_KEYS:
        actual = getattr(data, key)
        expected = metadata.preprocessing.get(key, actual)
        if not _are_close(actual, expected):
            raise RunError(
                f"data.{key}={list(actual)} differs from the {list(expected)} of model.pretrained, "
                f"and {cause} keeps the network from adapting; set data.mean=null data.std=null"
            )


def _are_close(actual: tuple[float, ...], expected: tuple[float, ...]) -> bool:
    """Compare per-channel statistics, where a single value applies to all channels."""
    is_comparable = len(actual) == len(expected) or 1 in (len(actual), len(expected))
    return is_comparable and np.allclose(actual, expected, atol=1e-3)
