"""What pretrained weights declare about their network, preprocessing and classes."""

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..models import BACKBONE_NETWORKS, NETWORKS, Fpn
from ..models.video import VideoResNet
from .checkpoint import Checkpoint, is_checkpoint, read_tensors
from .data import DataConfig
from .errors import RunError
from .section import validate
from .weights import get_scored_weights

_PREPROCESSING_KEYS = ("mean", "std", "size", "val_size", "val_crop", "interpolation", "video")
_TIMM_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class WeightsMetadata:
    """Fields that the weights do not declare are None or empty."""

    name: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    num_classes: int | None = None
    class_names: list[str] | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    """Validated values of the recipe's `data` keys."""
    is_imagenet_1k: bool = False
    """Whether the outputs are ImageNet's classes, in the order of their WordNet ids."""
    needs_calibration: bool = False
    """Whether the run scored its network with BN statistics that the file lacks."""


def is_timm_location(name: object) -> bool:
    return isinstance(name, str) and name.startswith(("hf-hub:", "local-dir:"))


def validate_stored_name(name: str, origin: object) -> str:
    """Files store resolved names, so that opening one never starts a download."""
    if is_timm_location(name):
        raise RunError(f"{origin}: its model.name must be a network's name, not {name}")
    return name


def read_published_metadata(name: str, args: Mapping[str, Any]) -> WeightsMetadata:
    """Describe the weights that `pretrained=true` loads for `name`, without downloading them."""
    import timm

    network_class = NETWORKS.get(name)
    has_backbone = network_class in BACKBONE_NETWORKS
    if has_backbone:
        parameters = inspect.signature(Fpn if network_class is Fpn else VideoResNet).parameters
        name = str(args.get("backbone", parameters["backbone"].default))
    # `ModelConfig.create` reports names without published weights.
    if ":" in name or not timm.is_model(name):
        return WeightsMetadata()
    with _explain_errors(name):
        published = timm.get_pretrained_cfg(name)
        metadata = _parse_timm_config(published.to_dict()) if published else WeightsMetadata()
    return WeightsMetadata(preprocessing=metadata.preprocessing) if has_backbone else metadata


def read_timm_metadata(location: str) -> WeightsMetadata:
    """Read the config.json of `hf-hub:REPOSITORY` or `local-dir:PATH`."""
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    scheme, _, identifier = location.partition(":")
    load_config = load_model_config_from_hf if scheme == "hf-hub" else load_model_config_from_path
    with _explain_errors(location):
        published, name, args = load_config(identifier)
        if published.get("fixed_input_size"):  # timm builds the network at its weights' size.
            args = {"img_size": list(published["input_size"][1:])} | args
        name = validate_stored_name(name, location)
        return dataclasses.replace(_parse_timm_config(published), name=name, args=args)


def read_file_metadata(path: Path) -> WeightsMetadata:
    """Read a checkpoint, an export, or the config.json beside a downloaded timm weights file."""
    if path.suffix == ".safetensors" and path.is_file():
        from safetensors import SafetensorError, safe_open

        with _explain_errors(path, SafetensorError), safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if {"classes", "preprocessing", "model"} <= header.keys():
                return _parse_export_header(header, path)
    elif is_checkpoint(content := read_tensors(path)):
        return parse_checkpoint(content, path)
    config_path = path.with_name("config.json")
    if path.name in _TIMM_WEIGHT_FILES and config_path.is_file():
        with _explain_errors(config_path):
            is_timm_config = "architecture" in json.loads(config_path.read_bytes())
        if is_timm_config:
            return read_timm_metadata(f"local-dir:{path.parent}")
    return WeightsMetadata()


def parse_checkpoint(saved: Checkpoint, path: Path) -> WeightsMetadata:
    with _explain_errors(path):
        config = saved["config"]
        is_calibrated = get_scored_weights(saved) is not None
        return WeightsMetadata(
            name=validate_stored_name(config["model"]["name"], path),
            args=config["model"]["args"] | saved["architecture"],
            num_classes=saved["num_classes"],
            class_names=saved["classes"],
            preprocessing=_validate_preprocessing(
                {key: config["data"].get(key) for key in _PREPROCESSING_KEYS}, f"{path}: "
            ),
            needs_calibration=bool(config["val"]["calibration_batches"]) and not is_calibrated,
        )


def _parse_export_header(header: Mapping[str, str], path: Path) -> WeightsMetadata:
    classes, steps, model = (json.loads(header[k]) for k in ("classes", "preprocessing", "model"))
    values = {key: steps[key] for key in ("mean", "std", "interpolation", "video") if key in steps}
    values |= {"size": steps["input_shape"][-2:], "val_size": None}
    if "crop_fraction" in steps:
        values["val_crop"] = {"fraction": steps["crop_fraction"]}
    # An export of a run with label numbers lists those numbers as its classes.
    has_names = classes != [str(label) for label in range(len(classes))]
    return WeightsMetadata(
        name=validate_stored_name(str(model["name"]), path),
        args=dict(model["args"]),
        num_classes=len(classes),
        class_names=[str(name) for name in classes] if has_names else None,
        preprocessing=_validate_preprocessing(values, f"{path}: "),
    )


def _parse_timm_config(published: Mapping[str, Any]) -> WeightsMetadata:
    names, num_classes = published.get("label_names"), published.get("num_classes")
    if isinstance(names, Mapping):  # Keyed by label, with gaps for unused outputs.
        names = {str(label): name for label, name in names.items()}
        names = [names.get(str(label), str(label)) for label in range(num_classes or len(names))]
    values = {key: published[key] for key in ("mean", "std") if key in published}
    return WeightsMetadata(
        num_classes=num_classes,
        class_names=[str(name) for name in names] if names else None,
        preprocessing=_validate_preprocessing(values, "pretrained_cfg: "),
        is_imagenet_1k=num_classes == 1000 and "in1k" in (published.get("tag") or ""),
    )


def _validate_preprocessing(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    data = validate(DataConfig, dict(values), prefix)
    return {key: getattr(data, key) for key in values}


@contextmanager
def _explain_errors(origin: object, *other_errors: type[Exception]) -> Iterator[None]:
    errors = (OSError, LookupError, TypeError, ValueError, RuntimeError, AttributeError)
    handled: tuple[type[Exception], ...] = (*errors, *other_errors)
    try:
        yield
    except handled as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise RunError(f"{origin}: cannot read the metadata of the weights ({cause})") from error
