"""The distillation teacher, adapted to the student's normalization and class order."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn

from ..models.outputs import get_main_output
from .batchnorm import running_statistics
from .data import DataConfig, Labels
from .errors import RunError
from .networks import ModelConfig
from .trained import Trained
from .weights import normalize_names
from .weights_metadata import WeightsMetadata

KEY = "distill.teacher"


class Teacher(nn.Module):
    """Takes the student's inputs, and returns outputs in the student's class order."""

    scale: Tensor | None
    shift: Tensor
    class_order: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        data: DataConfig,
        metadata: WeightsMetadata,
        class_order: list[int] | None,
    ) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("class_order", torch.tensor(class_order) if class_order else None)
        student = data.mean, data.std
        own = tuple(metadata.preprocessing.get(key, getattr(data, key)) for key in ("mean", "std"))
        channel_count = data.example_inputs(1).shape[1]
        if not {len(values) for values in own} <= {1, channel_count}:
            raise RunError(f"{KEY}: its mean and std {own} are not for {channel_count} channels")
        shape = (-1, 1, 1, 1) if data.video else (-1, 1, 1)
        student_mean, student_std, mean, std = (
            torch.tensor(values).view(shape) for values in (*student, *own)
        )
        self.register_buffer("scale", None if own == student else student_std / std)
        self.register_buffer("shift", (student_mean - mean) / std)
        # Calibrated statistics vary with the device and the thread count.
        calibrated = running_statistics(network) if metadata.needs_calibration else {}
        self.fingerprint = _hash_state(self, {f"network.{name}" for name in calibrated})

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scale is not None:
            inputs = torch.addcmul(self.shift, inputs, self.scale)
        outputs = get_main_output(self.network(inputs))
        return outputs if self.class_order is None else outputs[:, self.class_order]


def load_teacher(model: ModelConfig, data: DataConfig, labels: Labels) -> Teacher:
    model, metadata = model.resolve_for_inference()
    if metadata.num_classes not in (None, labels.num_classes):
        raise RunError(
            f"{KEY}.pretrained: {model.get_weights_name()} has no head for these "
            f"{labels.num_classes} classes; it was trained on {metadata.num_classes} classes"
        )
    class_order = _get_class_order(metadata.class_names, labels)
    if metadata.needs_calibration:
        trained = Trained(Path(str(model.pretrained)))
        network = trained.network(*trained.choose(None, None))
    else:
        network = model.for_inference(Labels(labels.num_classes), KEY)
    return Teacher(network, data, metadata, class_order).eval()


def _hash_state(module: nn.Module, excluded_names: set[str]) -> str:
    digest = hashlib.sha256()
    for name, value in module.state_dict().items():
        is_excluded = name in excluded_names or name.endswith("num_batches_tracked")
        if isinstance(value, Tensor) and not is_excluded:
            digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _get_class_order(teacher: list[str] | None, labels: Labels) -> list[int] | None:
    """Return the teacher's output index for each student class, or None if they are aligned."""
    if not (teacher and labels.names):
        return None
    teacher, student = normalize_names(teacher), normalize_names(labels.names)
    if teacher[: len(student)] == student:
        return None
    indices = {name: index for index, name in enumerate(teacher)}
    if unknown := [name for name in student if name not in indices]:
        raise RunError(
            f"{KEY}.pretrained has no head for these classes: {unknown[0]!r} is not one of "
            f"its {len(teacher)} classes"
        )
    order = [indices[name] for name in student]
    return order + sorted(set(range(labels.num_classes or 0)) - set(order))
