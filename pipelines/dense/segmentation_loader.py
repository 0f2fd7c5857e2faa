"""Batches of images, with their masks."""

import logging
import math
import os
from collections.abc import Sequence
from random import Random
from typing import Any, Literal

import numpy as np
import torch

from ..backends.base import Batch
from ..crops import Size, whole
from ..errors import DataError
from ..loader import BackendName, as_size, require
from ..packs.images import ImagePack
from ..pictures import Picture, upright_size
from ..sources.base import ImageSource
from .base import DenseGeometry, DenseLoader, DenseReader
from .legends import CLASSES_FILE
from .masks import IGNORE, Mask
from .scaled_crop import ScaledCrop, fitted
from .scenes import Scenes, open_scenes
from .sizes import all_sizes, check_size

log = logging.getLogger(__name__)

_DRAWS = 10
# Masks keep their own size in evaluation, so large ones make the batch smaller.
_MASK_PIXELS_A_BATCH = 1 << 25


class _SceneReader(DenseReader):
    source: ImageSource
    kind, chunk = "masks", 4

    def __init__(self, source: ImageSource, size: Size, num_classes: int) -> None:
        self.source, self._size, self._num_classes = source, size, num_classes
        self.pack = source if isinstance(source, ImagePack) else None

    def _open_picture(self, index: int) -> Picture:
        return self.source.picture(index)

    def _read_mask(self, index: int, source_size: Size) -> Mask:
        assert isinstance(self.source, Scenes)
        mask = self.source.mask(index)
        check_size(source_size, mask.size, "its mask")
        highest = mask.labels.max(where=mask.labels != IGNORE, initial=0)
        if highest >= self._num_classes:
            raise ValueError(
                f"its mask has the label {highest}, which is out of range for "
                f"{self._num_classes} classes, numbered from 0"
            )
        return mask


class CropReader(_SceneReader):
    def __init__(
        self, source: ImageSource, size: Size, num_classes: int, crop: ScaledCrop, flip: bool
    ) -> None:
        super().__init__(source, size, num_classes)
        self.shape, self.target_bytes = (*size, 3), math.prod(size)
        self._crop, self._flip = crop, flip

    def _sample_target(self, index: int, source_size: Size, rng: Random) -> DenseGeometry:
        mask = self._read_mask(index, source_size)
        flipped = rng.random() < 0.5 and self._flip
        resized = self._crop.resized(mask.size, self._size, rng)
        labels = np.empty(self._size, np.uint8)
        for _ in range(_DRAWS):  # No pixel of the image is decoded for a crop that is turned down.
            view = self._crop.view(mask.size, resized, self._size, rng)
            view = view.flip() if flipped else view
            counts = mask.render(view, labels)[:IGNORE]
            if 0 < counts.max() <= self._crop.max_share * counts.sum():
                break
        return DenseGeometry(view, labels)

    def targets(self, data: torch.Tensor, index: int) -> torch.Tensor:
        return data.unflatten(1, self._size)


class WholeReader(_SceneReader):
    """Each image whole, fitted within the size, and its mask at its own size."""

    def __init__(self, source: ImageSource, size: Size, num_classes: int) -> None:
        super().__init__(source, size, num_classes)
        self._has_masks = isinstance(source, Scenes)
        self._sizes = all_sizes(self._measure, len(source))
        distinct = [tuple(each) for each in np.unique(self._sizes, axis=0).tolist() if min(each)]
        self.sizes_differ = len(distinct) > 1
        inputs = [fitted(each, size) for each in distinct] or [size]
        widest = max(width for _, width in inputs)
        self.shape = (-(-max(map(math.prod, inputs)) // widest), widest, 3)
        self.mask_pixels = int(self._sizes.prod(1).max(initial=1))
        self.target_bytes = self.mask_pixels * self._has_masks

    def get_size(self, index: int) -> Size:
        return fitted(self._own_size(index), self._size)

    def _sample_target(self, index: int, source_size: Size, rng: Random) -> DenseGeometry:
        labels = np.empty(0, np.uint8)
        if self._has_masks:
            labels = self._read_mask(index, source_size).pixels()
        check_size(source_size, self._own_size(index), "the header read at the start")
        return DenseGeometry(whole(source_size, self.get_size(index)), labels)

    def targets(self, data: torch.Tensor, index: int) -> torch.Tensor:
        size = self._own_size(index)
        if not self._has_masks:
            return data.new_full((), IGNORE).expand(len(data), *size)
        return data[:, : math.prod(size)].unflatten(1, size)

    def _own_size(self, index: int) -> Size:
        return self._sizes.item(index, 0), self._sizes.item(index, 1)

    def _measure(self, index: int) -> Size:
        source = self.source
        return (
            source.size(index) if isinstance(source, Scenes) else upright_size(source.read(index))
        )


class SegmentationLoader(DenseLoader):
    """Yields `(inputs, masks)` on the device. Masks are N×H×W, with 255 where ignored.

    They are int64, as losses want them, or uint8 without `normalize`.
    Training takes scaled crops of `size`. Evaluation fits each whole image within `size`, and keeps
    its mask at its own size; where the images' sizes differ, each batch holds one. `options` are
    the keyword arguments of `Loader`.
    """

    def __init__(
        self,
        source: str | os.PathLike,
        batch_size: int = 16,
        size: int | Sequence[int] = 512,
        train: bool = True,
        backend: BackendName = "auto",
        workers: int | None = None,
        seed: int = 0,
        normalize: bool = True,
        cache: Literal["auto"] | bool = "auto",
        *,
        crop: ScaledCrop | None = None,
        flip: bool | None = None,
        labelled: bool = True,
        num_classes: int | None = None,
        **options: Any,
    ) -> None:
        scenes = open_scenes(source, labelled or train)
        num_classes = num_classes or len(scenes.classes or options.get("classes") or ())
        if not num_classes:
            raise DataError(
                f"{scenes.path} does not say how many classes it has. List their names in "
                f"{CLASSES_FILE} beside the masks' folder, or give num_classes (model.num_classes)"
            )
        require("num_classes", num_classes, num_classes <= IGNORE, f"{IGNORE} at most")
        if scenes.classes and len(scenes.classes) > num_classes:
            raise DataError(
                f"{scenes.path} has {len(scenes.classes)} classes, "
                f"but the network has {num_classes}"
            )
        reader: DenseReader
        if train:
            flip = flip is not False
            reader = CropReader(scenes, as_size(size), num_classes, crop or ScaledCrop(), flip)
        elif crop or flip:
            raise DataError("crop and flip are for training only: evaluation takes whole images")
        else:
            reader = whole_reader = WholeReader(scenes, as_size(size), num_classes)
            batch_size = min(batch_size, max(_MASK_PIXELS_A_BATCH // whole_reader.mask_pixels, 1))
            if whole_reader.sizes_differ:
                log.info("The images in %s differ in size, so each is a batch", scenes.path)
                # Each row has room for the largest sample, so a cache would be mostly gaps.
                batch_size, cache = min(batch_size, 1), False if cache == "auto" else cache
        options["num_classes"] = num_classes
        super().__init__(
            reader, batch_size, train, backend, workers, seed, normalize, cache, **options
        )

    def _deliver(self, batch: Batch[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        inputs, masks, *indices = super()._deliver(batch)
        return inputs, masks.long() if self._normalise else masks, *indices
