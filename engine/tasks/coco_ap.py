"""COCO's average precision for keypoints, through pycocotools."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from ...pipelines.dense.coco import is_labelled

COCO_SIGMAS = tuple(Params("keypoints").kpt_oks_sigmas.tolist())
_FIGURES = ("ap", "ap50", "ap75", "ap_medium", "ap_large", "ar")
_CONFIDENT, _DUPLICATE = 0.2, 0.9


def instance_scores(people: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Each box's score, times the mean of its confident peaks."""
    confident = joints[..., 2] > _CONFIDENT
    return people["score"] * (joints[..., 2] * confident).sum(1) / confident.sum(1).clip(min=1)


def average_precision(
    everyone: np.ndarray, people: np.ndarray, joints: np.ndarray, sigmas: np.ndarray
) -> dict[str, float]:
    """In percent, for the N×K×3 `joints` found in the boxes of `people`, in their photos' pixels.

    `everyone` has the crowds and the unlabelled too: a match with one of those is no mistake.
    """
    scores = instance_scores(people, joints)
    results = [
        {
            "image_id": int(people["photo"][index]),
            "category_id": 1,
            "keypoints": joints[index].ravel().tolist(),
            "score": float(scores[index]),
        }
        for index in _without_duplicates(people, joints, scores, sigmas)
    ]
    with redirect_stdout(io.StringIO()):
        truth = _as_coco(everyone[np.isin(everyone["photo"], people["photo"])])
        evaluation = COCOeval(truth, truth.loadRes(results), "keypoints")
        evaluation.params.kpt_oks_sigmas = sigmas
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    figures = zip(_FIGURES, evaluation.stats.tolist(), strict=False)
    return {
        name: 100 * value for name, value in figures if value >= 0
    }  # Else none is of that size.


def _without_duplicates(
    people: np.ndarray, joints: np.ndarray, scores: np.ndarray, sigmas: np.ndarray
) -> list[int]:
    """Greedy suppression by object keypoint similarity, within each photo."""
    kept: dict[int, list[int]] = defaultdict(list)
    for index in np.argsort(-scores, kind="stable").tolist():
        better = kept[people["photo"][index]]
        distances = np.square(joints[better, :, :2] - joints[index, :, :2]).sum(2)
        areas = (people["area"][better, None] + people["area"][index]) / 2
        similarity = np.exp(-distances / (2 * (areas + np.spacing(1)) * (2 * sigmas) ** 2)).mean(1)
        if not (similarity > _DUPLICATE).any():
            better.append(index)
    return sorted(index for indices in kept.values() for index in indices)


def _as_coco(people: np.ndarray) -> COCO:
    annotations: list[dict[str, Any]] = [
        {
            "id": number,
            "image_id": int(person["photo"]),
            "category_id": 1,
            "bbox": person["box"].tolist(),
            "area": float(person["area"]),
            "iscrowd": int(person["crowd"]),
            "keypoints": person["joints"].ravel().tolist(),
            "num_keypoints": int(labelled),  # Only read to see whether it is zero.
        }
        for number, (person, labelled) in enumerate(
            zip(people, is_labelled(people), strict=True), 1
        )
    ]
    coco = COCO()
    images = [{"id": photo} for photo in np.unique(people["photo"]).tolist()]
    coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    coco.dataset["info"] = {}  # pycocotools 2.0.9 requires the key.
    coco.createIndex()
    return coco
