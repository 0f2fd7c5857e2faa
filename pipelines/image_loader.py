"""Batches of images from packs, class folders and list files."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from .cache import budget
from .cache.pictures import KeptPictures
from .cache.resident import OddShape, ResidentImages, resident_bytes
from .crops import CenterCrop, Crop, PadCrop, RandomResizedCrop
from .errors import Unsuited
from .loader import BackendName, Loader, as_size
from .reader import ImageReader
from .sources.base import ImageSource
from .sources.labels import drop_foreign_labels
from .sources.opening import open_images
from .supply import Supply


class ImageLoader(Loader):
    """Yields `(inputs, targets)` on the device, with inputs shaped N×3×H×W.

    Training shuffles, takes random resized crops and flips them. Evaluation keeps the source's
    order and takes centre crops. `options` are the keyword arguments of `Loader`.
    """

    source: ImageSource
    _reader: ImageReader
    _has_odd_shapes = False

    def __init__(
        self,
        source: str | os.PathLike | ImageSource,
        batch_size: int = 64,
        size: int | Sequence[int] = 224,
        train: bool = True,
        backend: BackendName = "auto",
        workers: int | None = None,
        seed: int = 0,
        normalize: bool = True,
        cache: Literal["auto"] | bool = "auto",
        *,
        crop: Crop | None = None,
        flip: bool | None = None,
        labelled: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(source, ImageSource):
            source = open_images(source, labelled)
            if not labelled:
                drop_foreign_labels(
                    source, options.get("classes"), options.get("num_classes"), train
                )
        reader = ImageReader(
            source,
            as_size(size),
            crop or (RandomResizedCrop() if train else CenterCrop()),
            train if flip is None else flip,
        )
        super().__init__(
            reader, batch_size, train, backend, workers, seed, normalize, cache, **options
        )

    def _open_supply(self) -> Supply:
        settings = self._settings
        if not (settings.cache and self._plan.train and self.backend == "cpu"):
            return super()._open_supply()
        plan, reader = self._plan, self._reader
        size = resident_bytes(plan.samples, reader.size)
        if self._can_be_resident() and (
            claim := budget.claim(size, self.device, settings.device_cache_fraction)
        ):
            return ResidentImages(plan, reader, settings.interpolation, claim, self._decoder)
        # Each of several ranks would decode every picture whole, for a share of the use.
        if plan.world_size == 1 and (
            pictures := KeptPictures.if_they_fit(self.source, plan.subset())
        ):
            decoder = self._decoder(reader.through(pictures), settings.create_cpu_backend())
            decoder.claim = pictures.claim
            return decoder
        return super()._open_supply()

    def _can_be_resident(self) -> bool:
        # Augmenting in torch would hold up the training thread.
        transforms = self._settings.transform or self._settings.augment
        needs_workers = transforms or self._skip_bad or self._has_odd_shapes
        return type(self._reader.crop) is PadCrop and not needs_workers

    def _fall_back(self, fault: Unsuited) -> bool:
        if isinstance(fault, OddShape):
            self._has_odd_shapes = True
            return True
        return super()._fall_back(fault)
