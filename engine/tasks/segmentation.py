"""One class per pixel."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...pipelines.dense.masks import IGNORE
from .base import Listing, Row, Scores, Task

# Logits are enlarged this many classes at a time: ADE20K's 150 at once can take gigabytes.
_CLASSES_AT_ONCE = 32


class Segmentation(Task):
    """Outputs are N×K logits of any size, and targets are N×H×W labels or IGNORE."""

    monitor = "miou"
    ranks_classes = False
    predicts_masks = True

    def __init__(self, num_classes: int, *, mean_over: Literal["labelled", "all"] = "labelled"):
        super().__init__(num_classes)
        self.mean_over = mean_over

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = _resize(outputs, targets.shape[1:])
        losses = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
        if self.mean_over == "all":
            return losses.mean()
        return losses.sum() / (targets != IGNORE).sum().clamp(min=1)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """At the logits' size, which is near enough for a log, and spares a second enlargement."""
        labels = F.interpolate(targets[:, None].float(), outputs.shape[2:], mode="nearest-exact")
        hits = (outputs.argmax(1, keepdim=True) == labels).sum()
        return {"pixel_accuracy": 100 * hits / (labels != IGNORE).sum().clamp(min=1)}

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        return self.count(classify(outputs, targets.shape[1:]), targets)

    def count(self, masks: Tensor, targets: Tensor) -> Scores:
        """N×K pixel counts: the diagonal and the two margins of each sample's confusion matrix."""
        classes = self.num_classes
        cells = targets.clamp(max=classes) * classes + masks  # The ignored get a row of their own.
        counts = [each.flatten().bincount(minlength=(classes + 1) * classes) for each in cells]
        confusion = torch.stack(counts).view(-1, classes + 1, classes)[:, :classes]
        return {
            "hits": confusion.diagonal(dim1=1, dim2=2).clone(),
            "labelled": confusion.sum(2),
            "predicted": confusion.sum(1),
        }

    def summarise(self, scores: Scores) -> dict[str, float]:
        iou, accuracy = _per_class(scores)
        return {
            "miou": iou.nanmean().item(),
            "pixel_accuracy": (
                100 * scores["hits"].sum().double() / scores["labelled"].sum()
            ).item(),
            "class_accuracy": accuracy.nanmean().item(),
        }

    def predict(
        self, outputs: Tensor, targets: Tensor, indices: Tensor, listing: Listing
    ) -> tuple[list[Row], Scores | None]:
        masks = classify(outputs, targets.shape[1:])
        rows = [{"mask": mask} for mask in masks.byte().cpu().numpy()]
        return rows, self.count(masks, targets) if (targets != IGNORE).any() else None

    def per_class(self, scores: Scores, names: Sequence[str]) -> list[Row]:
        columns = (scores["labelled"].sum(0), *_per_class(scores))
        return [
            {"class": name, "pixels": pixels, "iou": iou, "accuracy": accuracy}
            for name, pixels, iou, accuracy in zip(names, *map(Tensor.tolist, columns), strict=True)
        ]

    def distillation_loss(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        pair = (outputs, _resize(teacher, outputs.shape[2:]))
        student, teacher = (F.log_softmax(logits.float() / temperature, 1) for logits in pair)
        divergence = F.kl_div(student, teacher, reduction="none", log_target=True)
        return temperature**2 * divergence.sum(1).mean()


def classify(outputs: Tensor, size: Sequence[int]) -> Tensor:
    """N×H×W: the best class at each pixel, once the logits are resized to `size`."""
    masks = []
    for logits in outputs.split(1):
        best, mask = _resize(logits[:, :_CLASSES_AT_ONCE], size).max(1)
        for first in range(_CLASSES_AT_ONCE, logits.shape[1], _CLASSES_AT_ONCE):
            values, places = _resize(logits[:, first : first + _CLASSES_AT_ONCE], size).max(1)
            best, mask = best.maximum(values), (first + places).where(values > best, mask)
        masks.append(mask)
    return torch.cat(masks)


def _resize(logits: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(logits.float(), tuple(size), mode="bilinear", align_corners=False)


def _per_class(scores: Scores) -> tuple[Tensor, Tensor]:
    """IoU and accuracy in percent. They are NaN for a class that has nothing to divide by."""
    hits, labelled, predicted = (
        scores[name].sum(0).double() for name in ("hits", "labelled", "predicted")
    )
    return 100 * hits / (labelled + predicted - hits), 100 * hits / labelled
