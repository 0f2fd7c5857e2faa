"""Tasks: what a network's outputs mean, and how they are scored."""

from .base import Listing, Row, Scores, Task
from .classification import Classification
from .keypoints import Keypoints
from .multi_label import MultiLabel
from .segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multi_label": MultiLabel,
    "keypoints": Keypoints,
    "segmentation": Segmentation,
}

__all__ = [
    "TASKS",
    "Classification",
    "Keypoints",
    "Listing",
    "Row",
    "Scores",
    "Segmentation",
    "Task",
]
