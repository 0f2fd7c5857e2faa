"""What training minimises: the task's loss, blended with a teacher's when distilling."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import PositiveFloat, model_validator
from torch import Tensor

from ..models.outputs import get_auxiliary_outputs, get_main_output
from .batch import Batch
from .networks import ModelConfig
from .section import Section, Share
from .tasks import Task

AUXILIARY_LOSS_WEIGHT = 0.4  # The customary value for Inception v3 and PSPNet.


class DistillConfig(Section):
    teacher: ModelConfig
    weight: Share = 0.5
    temperature: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _refuse_random_teacher(self) -> Self:
        if not self.teacher.pretrained:
            raise ValueError("teacher.pretrained must be true, or a checkpoint's path")
        return self


@dataclass(frozen=True)
class Objective:
    task: Task
    distill: DistillConfig | None = None

    def __call__(self, outputs: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the detached figures to log."""
        outputs, auxiliary_outputs = get_main_output(outputs), get_auxiliary_outputs(outputs)
        loss = self.task.loss(outputs, batch.targets)
        if self.distill and batch.teacher_outputs is not None:
            imitation = self.task.distillation_loss(
                outputs, batch.teacher_outputs, self.distill.temperature
            )
            loss = (1 - self.distill.weight) * loss + self.distill.weight * imitation
        for auxiliary in auxiliary_outputs:
            loss = loss + AUXILIARY_LOSS_WEIGHT * self.task.loss(auxiliary, batch.targets)
        return loss, {"loss": loss.detach(), **self.task.measure(outputs.detach(), batch.targets)}
