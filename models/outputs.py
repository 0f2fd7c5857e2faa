"""Selects the predictions from a network that returns several tensors."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def get_main_output(outputs: Any) -> Tensor:
    """Return the tensor itself, or the first tensor of a tuple, list or mapping."""
    return outputs if isinstance(outputs, Tensor) else _list_tensors(outputs)[0]


def get_auxiliary_outputs(outputs: Any) -> list[Tensor]:
    """Return the other per-class predictions. Tensors of other shapes are features."""
    main, *others = _list_tensors(outputs)
    return [x for x in others if x.ndim == main.ndim and x.shape[:2] == main.shape[:2]]


def _list_tensors(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Tensor):
        return [outputs]
    if isinstance(outputs, Mapping):
        # torchvision and transformers name the main output, whatever its position.
        names = sorted(outputs, key=lambda name: name not in ("out", "logits"))
        outputs = [outputs[name] for name in names]
    return [tensor for value in outputs if value is not None for tensor in _list_tensors(value)]
