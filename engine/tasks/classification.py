"""One class per sample."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..section import Share
from .base import Row, Scores, Task


class Classification(Task):
    monitor = "top1"

    def __init__(self, num_classes: int, *, label_smoothing: Share = 0.0) -> None:
        super().__init__(num_classes)
        self.label_smoothing = label_smoothing

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        labels = targets.argmax(1) if targets.ndim > 1 else targets
        return {name: hits.mean() for name, hits in _hits(outputs, labels).items()}

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        loss = F.cross_entropy(outputs, targets, reduction="none")
        return {"loss": loss, **_hits(outputs, targets), "label": targets}

    def summarise(self, scores: Scores) -> dict[str, float]:
        return super().summarise({name: scores[name] for name in ("loss", "top1", "top5")})

    def soft_targets(self, targets: Tensor) -> Tensor:
        return (targets[:, None] == torch.arange(self.num_classes, device=targets.device)).float()

    def distillation_loss(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        student, teacher = (F.log_softmax(x.float() / temperature, 1) for x in (outputs, teacher))
        return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    def predictions(self, outputs: Tensor, names: Sequence[str], top: int) -> list[Row]:
        return likeliest(outputs.softmax(1), names, top)

    def label(self, target: Tensor, names: Sequence[str]) -> str | None:
        return names[int(target)] if target >= 0 else None

    def per_class(self, scores: Scores, names: Sequence[str]) -> list[Row]:
        rows = []
        sorted_labels, order = scores["label"].sort(stable=True)
        labels, counts = sorted_labels.unique_consecutive(return_counts=True)
        for label, members in zip(labels.tolist(), order.split(counts.tolist()), strict=True):
            figures = self.summarise({name: values[members] for name, values in scores.items()})
            rows.append({"class": names[label], "samples": len(members), **figures})
        return rows


def likeliest(probabilities: Tensor, names: Sequence[str], top: int) -> list[Row]:
    probabilities, classes = probabilities.topk(min(top, probabilities.shape[1]))
    return [
        {"class": [names[index] for index in indices], "probability": values}
        for indices, values in zip(classes.tolist(), probabilities.tolist(), strict=True)
    ]


def _hits(outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """100 for each sample whose label is among the top 1 and the top 5, else 0."""
    found = outputs.topk(min(5, outputs.shape[1])).indices == labels[:, None]
    return {"top1": 100.0 * found[:, 0], "top5": 100.0 * found.any(1)}
