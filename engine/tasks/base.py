"""The interface between the engine and a kind of labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...models.outputs import get_main_output
from ...pipelines.loader import Loader
from ..errors import RunError

Scores = dict[str, Tensor]
Row = dict[str, Any]


class Listing(NamedTuple):
    """What `headrace predict` was asked for: the `top` classes, by name, and perhaps the logits."""

    names: Sequence[str]
    top: int
    logits: bool


class Task(ABC):
    """A loss and its metrics. Keyword-only constructor arguments are the recipe's `task` keys."""

    monitor: str
    """The figure of `summarise` that picks best.pt. Higher is better."""
    ranks_classes = True
    """Whether a Listing's `top` and `logits` mean anything for its predictions."""
    predicts_masks = False
    """Whether each prediction is a `mask` of bytes, to be saved as an image and not in a table."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes

    def place(self, device: torch.device) -> None:  # noqa: B027
        """Move any tensors that `loss` uses, before the first step."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The training loss, as a mean over the batch."""

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Scalars to log beside the training loss. They must stay on the device."""
        return {}

    def begin(self, loader: Loader) -> None:  # noqa: B027
        """Called with an evaluation's loader, before its first batch."""

    def infer(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """The outputs to score. Override it to merge several views of a sample."""
        return get_main_output(network(inputs))

    @abstractmethod
    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        """What evaluation keeps of a batch: tensors with one row per sample."""

    def summarise(self, scores: Scores) -> dict[str, float]:
        """The figures of a whole evaluation, from all ranks' rows in source order."""
        return {name: rows.double().mean().item() for name, rows in scores.items()}

    def summarise_set(self, scores: Scores, indices: Tensor) -> dict[str, float]:
        """`summarise`, for a task that must know which of the source's samples each row is."""
        return self.summarise(scores)

    def soft_targets(self, targets: Tensor) -> Tensor:
        """The targets as N×K floats that `loss` accepts and that can be blended."""
        raise self._lacks("mixup or CutMix")

    def distillation_loss(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        raise self._lacks("distillation")

    def predict(
        self, outputs: Tensor, targets: Tensor, indices: Tensor, listing: Listing
    ) -> tuple[list[Row], Scores | None]:
        """For `headrace predict`: a row per sample, and the batch's scores if it is labelled."""
        outputs, targets = outputs.float().cpu(), targets.cpu()
        labels = [self.label(target, listing.names) for target in targets]
        predictions = self.predictions(outputs, listing.names, listing.top)
        rows = [
            {"label": label, **prediction, **({"logit": own.tolist()} if listing.logits else {})}
            for label, prediction, own in zip(labels, predictions, outputs, strict=True)
        ]
        return rows, None if None in labels else self.score(outputs, targets)

    def predictions(self, outputs: Tensor, names: Sequence[str], top: int) -> list[Row]:
        """One row per sample, for `predict`."""
        raise self._lacks("prediction")

    def label(self, target: Tensor, names: Sequence[str]) -> Any:
        """One sample's target as it stands in a row of predictions. None if it is unlabelled."""
        return None

    def per_class(self, scores: Scores, names: Sequence[str]) -> list[Row]:
        return []

    def _lacks(self, feature: str) -> RunError:
        return RunError(f"task.kind: {type(self).__name__} does not support {feature}")
