"""Batches of people, with their joints."""

import os
from collections.abc import Sequence
from random import Random
from typing import Any, Literal

import numpy as np
import torch

from ..crops import Size, whole
from ..errors import DataError
from ..loader import BackendName, as_size, require_one_of
from ..packs.images import ImagePack
from ..pictures import Picture
from ..sampling.rng import RandomStreams
from .base import DenseGeometry, DenseLoader, DenseReader
from .people import People, open_people
from .person_crop import PersonCrop
from .skeleton import lower_body, mirror_order


class KeypointReader(DenseReader):
    source: People
    kind, chunk = "keypoints", 32

    def __init__(
        self, source: People, size: Size, crop: PersonCrop, train: bool, flip: bool
    ) -> None:
        self.source, self.shape, self._size = source, (*size, 3), size
        self._crop, self._train = crop, train
        self.pack = source.photos if isinstance(source.photos, ImagePack) else None
        names = source.classes or []
        self.target_bytes = 12 * len(names)
        self._lower = np.array(lower_body(names), bool)
        self._mirror_order = mirror_order(names) if flip else None
        if flip and self._mirror_order is None:
            raise DataError(
                f"the joints in {source.path} cannot be mirrored, because their names do not pair "
                "left with right. Name them as in left_eye and right_eye, or turn flip off"
            )

    def find_records(self, indices: np.ndarray, rng: RandomStreams) -> np.ndarray:
        return super().find_records(self.source.photo_indices[indices], rng)

    def _open_picture(self, index: int) -> Picture:
        return self.source.picture(index)

    def _sample_target(self, index: int, source_size: Size, rng: Random) -> DenseGeometry:
        person = self.source.people[index]
        box, joints, size = person["box"], person["joints"], self._size
        if self._train:
            frame = self._crop.draw(box, joints, self._lower, size, rng)
        else:
            frame = self._crop.frame(box, size)
        if rng.random() < 0.5 and self._mirror_order:
            frame, joints = frame._replace(mirrored=True), joints[self._mirror_order]

        to_photo = frame.matrix()
        target = np.ones(joints.shape, np.float32)
        target[:, :2] = (joints[:, :2] - to_photo[:2, 2]) @ np.linalg.inv(to_photo[:2, :2]).T
        target *= joints[:, 2:] > 0

        # A pack may hold the photo at a smaller size than its annotations refer to.
        down, across = source_size / self.source.sizes[index]
        to_stored = np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2]])
        warp = to_stored @ to_photo / (size[1], size[0], 1)
        return DenseGeometry(whole(size, size), target, warp)

    def targets(self, data: torch.Tensor, index: int) -> torch.Tensor:
        joints = data.new_empty((len(data), self.target_bytes // 12, 3), dtype=torch.float32)
        joints.view(torch.uint8).flatten(1).copy_(data)
        return joints


class KeypointLoader(DenseLoader):
    """Yields `(inputs, joints)` on the device, one person a sample. Joints are N×K×3.

    Each is x and y as fractions of the crop's width and height, then 1; or zeros, if it has no
    label. `options` are the keyword arguments of `Loader`.
    """

    source: People

    def __init__(
        self,
        source: str | os.PathLike,
        batch_size: int = 64,
        size: int | Sequence[int] = (256, 192),
        train: bool = True,
        backend: BackendName = "auto",
        workers: int | None = None,
        seed: int = 0,
        normalize: bool = True,
        cache: Literal["auto"] | bool = "auto",
        *,
        crop: PersonCrop | None = None,
        flip: bool | None = None,
        labelled: bool = True,
        **options: Any,
    ) -> None:
        require_one_of("interpolation", options.get("interpolation", "bilinear"), ["bilinear"])
        people = open_people(source, labelled)
        if people.classes and options.get("num_classes") not in (None, len(people.classes)):
            raise DataError(
                f"{people.path} has {len(people.classes)} joints, "
                f"but the network has {options['num_classes']}"
            )
        self._crop, self._size = crop or PersonCrop(), as_size(size)
        flip = train if flip is None else flip
        reader = KeypointReader(people, self._size, self._crop, train, flip)
        super().__init__(
            reader, batch_size, train, backend, workers, seed, normalize, cache, **options
        )

    def to_photo(self, joints: np.ndarray, indices: Sequence[int]) -> np.ndarray:
        """N×K×3 joints in these samples' evaluation crops, with x and y in their photos' pixels."""
        boxes = self.source.people["box"][list(indices)]
        maps = np.stack([self._crop.frame(box, self._size).matrix()[:2] for box in boxes])
        points = joints[..., :2] @ maps[..., :2].swapaxes(1, 2) + maps[:, None, :, 2]
        return np.concatenate([points, joints[..., 2:]], axis=2)
