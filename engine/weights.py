"""Loading weights from a file, whichever program wrote it. Nothing is skipped silently."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..models.anatomy import find_head
from .checkpoint import DEFAULT_VARIANT, Checkpoint, is_checkpoint, read_tensors
from .data import Labels
from .errors import RunError

log = logging.getLogger(__name__)

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def load_pretrained(
    network: nn.Module, path: Path, labels: Labels, class_names: list[str] | None, new_head: bool
) -> None:
    """Load every tensor. With `new_head`, a head that is absent or for other classes is left.

    `class_names` are those that the file declares.
    """
    own = network.state_dict()
    weights = read_weights(path, own.keys())
    layer = find_head(network, labels.num_classes or 0)
    head = {
        name: value for name, value in own.items() if name in (f"{layer}.weight", f"{layer}.bias")
    }
    names = normalize_names(labels.names or [])
    other_classes = class_names and normalize_names(class_names)[: len(names)] != names
    if other_classes or any(_is_new(value, weights.get(name)) for name, value in head.items()):
        if not new_head:
            raise RunError(
                f"{path} has no head for these {labels.num_classes} classes; "
                "check the labels, and model.num_classes"
            )
        log.info("%s has no head for these classes, so %s starts afresh", path, layer)
        weights = weights | head | _find_resized_heads(own, weights, f"{layer}.weight")
    load_exactly(network, weights, path)


def read_weights(path: Path, expected_names: Set[str]) -> dict[str, Tensor]:
    """Read a state dict, without the prefixes of wrappers unless `expected_names` have them."""
    weights = _unwrap(read_tensors(path), path)
    if weights.keys() == expected_names:
        return weights
    return {_WRAPPER_PREFIXES.sub("", name): value for name, value in weights.items()}


def get_scored_weights(saved: Checkpoint) -> dict[str, Tensor] | None:
    """Return the plain network that a checkpoint's validation scored, with its BN statistics."""
    if not saved["scored"]:
        return None
    variants = saved["scored"][saved["history"][-1]["weights"]]
    if saved["config"]["method"]["kind"] in ("slimmable", "us_slimmable"):
        return variants[max(variants, key=float)]
    return variants.get(DEFAULT_VARIANT)


def normalize_names(names: Iterable[str]) -> list[str]:
    """macOS and Linux encode accented file names differently."""
    return [unicodedata.normalize("NFC", name) for name in names]


def load_exactly(network: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    own = network.state_dict()
    problems = {
        # Files from before BN had its batch counter are complete without it.
        "lacks": [k for k in own if k not in weights and not k.endswith("num_batches_tracked")],
        "has extra": [k for k in weights if k not in own],
        "has another shape for": [
            k
            for k, v in weights.items()
            if isinstance(own.get(k), Tensor) and v.shape != own[k].shape
        ],
    }
    found = [
        f"{problem} {', '.join(keys[:3])}" + f" and {len(keys) - 3} more" * (len(keys) > 3)
        for problem, keys in problems.items()
        if keys
    ]
    if found:
        raise RunError(f"{origin} does not fit the network: it {'; it '.join(found)}")
    network.load_state_dict(own | dict(weights))


def _is_new(own: Tensor, loaded: Tensor | None) -> bool:
    return loaded is None or (len(loaded) != len(own) and loaded.shape[1:] == own.shape[1:])


def _find_resized_heads(
    own: Mapping[str, Tensor], loaded: Mapping[str, Tensor], head_name: str
) -> dict[str, Tensor]:
    """Return the tensors whose class count changes with the head's, as an auxiliary head's does."""
    if head_name not in loaded:
        return {}
    class_counts = own[head_name].shape[:1], loaded[head_name].shape[:1]
    return {
        name: value
        for name, value in own.items()
        if isinstance(value, Tensor) and name in loaded
        if (value.shape[:1], loaded[name].shape[:1]) == class_counts
        and _is_new(value, loaded[name])
    }


def _unwrap(content: Any, path: Path) -> dict[str, Tensor]:
    if is_checkpoint(content):
        return get_scored_weights(content) or content["model"]
    if isinstance(content, dict):
        if content and all(isinstance(value, Tensor) for value in content.values()):
            return dict(content)
        for wrapper in _WRAPPERS:
            if wrapper in content:
                return _unwrap(content[wrapper], path)
    raise RunError(f"{path} holds no weights, at its top or under {', '.join(_WRAPPERS)}")
