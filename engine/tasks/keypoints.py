"""A heatmap for each of a person's joints."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ...pipelines import KeypointLoader
from ...pipelines.dense.coco import is_labelled
from ...pipelines.dense.skeleton import mirror_order
from ...pipelines.loader import Loader
from ..errors import RunError
from .base import Listing, Row, Scores, Task
from .coco_ap import COCO_SIGMAS, average_precision, instance_scores
from .heatmaps import decode_heatmaps, draw_heatmaps, pck, pck_hits


class Keypoints(Task):
    """Outputs are N×K heatmaps of any size, and targets are a KeypointLoader's N×K×3 joints."""

    ranks_classes = False
    _loader: KeypointLoader

    def __init__(
        self,
        num_classes: int,
        *,
        sigma: PositiveFloat = 2.0,
        flip_test: bool = False,
        joint_weights: tuple[NonNegativeFloat, ...] = (),
        oks_sigmas: tuple[PositiveFloat, ...] = (),
    ) -> None:
        super().__init__(num_classes)
        for key, values in (("joint_weights", joint_weights), ("oks_sigmas", oks_sigmas)):
            if values and len(values) != num_classes:
                raise RunError(f"task.{key} has {len(values)} values, for {num_classes} joints")
        self.sigma, self.flip_test = sigma, flip_test
        self.oks_sigmas = oks_sigmas or (COCO_SIGMAS if num_classes == len(COCO_SIGMAS) else ())
        self.monitor = "ap" if self.oks_sigmas else "pck"
        self._joint_weights = torch.tensor(joint_weights) if joint_weights else None

    def place(self, device: torch.device) -> None:
        if self._joint_weights is not None:
            self._joint_weights = self._joint_weights.to(device)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, self._heatmaps(outputs, targets)).mean()

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"pck": pck(*pck_hits(outputs, self._heatmaps(outputs, targets)))}

    def distillation_loss(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        if temperature != 1 or outputs.shape != teacher.shape:
            raise RunError("distill: heatmaps need a temperature of 1, and a teacher of their size")
        return 0.5 * F.mse_loss(outputs.float(), teacher.float())

    def begin(self, loader: Loader) -> None:
        assert isinstance(loader, KeypointLoader)
        self._loader, self._mirror_order = loader, mirror_order(loader.classes or ())
        if self.flip_test and not self._mirror_order:
            raise RunError("task.flip_test: the joints' names do not pair left with right")

    def infer(self, network: nn.Module, inputs: Tensor) -> Tensor:
        outputs = super().infer(network, inputs)
        if not self.flip_test:
            return outputs
        mirrored = super().infer(network, inputs.flip(3)).flip(3)[:, self._mirror_order]
        # A heatmap's pixel stands for the left edge of its inputs, which mirroring moves.
        return (outputs + torch.cat([mirrored[..., :1], mirrored[..., :-1]], 3)) / 2

    def score(self, outputs: Tensor, targets: Tensor) -> Scores:
        heatmaps = self._heatmaps(outputs, targets)
        hits, counted = pck_hits(outputs, heatmaps)
        losses, joints = self._losses(outputs, heatmaps), decode_heatmaps(outputs)
        return {"loss": losses, "hits": hits, "counted": counted, "joints": joints}

    def summarise(self, scores: Scores) -> dict[str, float]:
        found = pck(scores["hits"], scores["counted"])
        return {"loss": scores["loss"].double().mean().item(), "pck": found.item()}

    def summarise_set(self, scores: Scores, indices: Tensor) -> dict[str, float]:
        source = self._loader.source
        labelled = is_labelled(source.people[indices.numpy()])
        scores = {name: rows[labelled] for name, rows in scores.items()}
        figures = self.summarise(scores)
        if not self.oks_sigmas:
            return figures
        people, joints = self._in_photos(scores["joints"], indices[labelled])
        sigmas = np.array(self.oks_sigmas)
        return figures | average_precision(source.everyone, people, joints, sigmas)

    def predict(
        self, outputs: Tensor, targets: Tensor, indices: Tensor, listing: Listing
    ) -> tuple[list[Row], Scores | None]:
        """A row for each person, with the keys of COCO's results."""
        people, joints = self._in_photos(decode_heatmaps(outputs), indices)
        columns = (people, joints, instance_scores(people, joints).tolist())
        rows = [
            {
                "image_id": int(person["photo"]),
                "bbox": person["box"].tolist(),
                "score": score,
                "keypoints": points.ravel().tolist(),
            }
            for person, points, score in zip(*columns, strict=True)
        ]
        return rows, self.score(outputs, targets) if targets.any() else None

    def _in_photos(self, joints: Tensor, indices: Tensor) -> tuple[np.ndarray, np.ndarray]:
        chosen = indices.tolist()
        people = self._loader.source.people[chosen]
        return people, self._loader.to_photo(joints.cpu().numpy(), chosen)

    def _heatmaps(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return draw_heatmaps(targets, (outputs.shape[2], outputs.shape[3]), self.sigma)

    def _losses(self, outputs: Tensor, heatmaps: Tensor) -> Tensor:
        """Each sample's. A joint that is unlabelled, or out of reach of the map, has no weight."""
        errors = (outputs - heatmaps).square().mean((2, 3)) * (heatmaps.amax((2, 3)) > 0)
        if self._joint_weights is not None:
            errors = errors * self._joint_weights.to(errors.device).square()
        return 0.5 * errors.mean(1)
