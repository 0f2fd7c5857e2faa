"""Other image loaders, each set up as its own documentation shows, and giving uint8 batches."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.io import decode_image
from torchvision.transforms import v2

from headrace.pipelines import PadCrop, RandomResizedCrop
from headrace.pipelines.augment import RandAugment, RandomErasing
from headrace.pipelines.packs.options import DEFAULT_QUALITY

from .work import LONG_EPOCH, Batches, Peer, Unavailable, Work, data_loader


class _Files(Dataset):
    def __init__(self, work: Work, load: Callable[[str], Any]) -> None:
        self._files, self._labels, self._load = work.files, work.labels, load

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._load(self._files[index]), self._labels[index]


def _open_rgb(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def _decoder(work: Work, decode: Callable[[str], Any]) -> Callable[[str], Any]:
    """With the cache on, pictures wait decoded in memory, as in torchvision's CIFAR data sets."""
    return {file: decode(file) for file in work.files}.__getitem__ if work.cached else decode


def _torchvision_steps(module: Any, work: Work) -> list:
    work.require_no_augmentation()
    crop, mode = work.data.crop, transforms.InterpolationMode(work.data.interpolation)
    if isinstance(crop, RandomResizedCrop):
        steps = [module.RandomResizedCrop(work.size, crop.area, crop.ratio, mode)]
    elif isinstance(crop, PadCrop):
        steps = [module.Resize(max(work.size), mode), module.RandomCrop(work.size, crop.padding)]
    else:
        raise Unavailable("it is set up for training crops only")
    return steps + [module.RandomHorizontalFlip()] * work.data.flip


def pillow(work: Work) -> Batches:
    steps = [*_torchvision_steps(transforms, work), transforms.PILToTensor()]
    return data_loader(_Files(work, transforms.Compose([_decoder(work, _open_rgb), *steps])), work)


def torchvision(work: Work) -> Batches:
    transform = v2.Compose(_torchvision_steps(v2, work))
    decode = _decoder(work, lambda path: decode_image(path, "RGB"))
    return data_loader(_Files(work, lambda path: transform(decode(path))), work)


def dali(work: Work) -> Batches:
    from .dali_peers.images import start_images

    work.require_no_augmentation()
    work.require_no_cache()
    work.get_resized_crop()
    return start_images(work)


def ffcv(work: Work) -> Batches:
    # As fast as TBB, which at every later fork prints a warning into the report.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    work.require_no_augmentation()
    work.require_no_cache()
    crop, stored = work.get_resized_crop(), work.stored_as
    if stored.short_side:
        raise Unavailable("its files can limit the long side only")
    path, workers = str(work.scratch / "peer.beton"), max(work.workers, 1)
    quality = stored.quality or DEFAULT_QUALITY
    image = fields.RGBImageField("jpg", max_resolution=stored.max_side, jpeg_quality=quality)
    with contextlib.redirect_stderr(io.StringIO()):
        writer = DatasetWriter(
            path, {"image": image, "label": fields.IntField()}, 64 << 20, num_workers=workers
        )
        writer.from_indexed_dataset(_Files(work, _open_rgb))
    steps = [decoders.RandomResizedCropRGBImageDecoder(work.size, crop.area, crop.ratio)]
    steps += [transforms.RandomHorizontalFlip()] * work.data.flip + [transforms.ToTensor()]
    if work.device.type == "cuda":
        steps.append(transforms.ToDevice(work.device, non_blocking=True))
    loader = Loader(
        path,
        work.data.batch_size,
        workers,
        order=OrderOption.RANDOM,
        indices=np.arange(LONG_EPOCH) % len(work.files),
        pipelines={
            "image": [*steps, transforms.ToTorchImage()],
            "label": [decoders.IntDecoder(), transforms.ToTensor()],
        },
    )
    return (inputs for _ in itertools.count() for inputs, _ in loader)


class _TimmFiles(_Files):
    transform: Callable  # timm sets it.

    def __len__(self) -> int:
        return LONG_EPOCH

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = super().__getitem__(index % len(self._files))
        return self.transform(image), label


def timm(work: Work) -> Batches:
    policies = [policy for policy in work.data.augment if not isinstance(policy, RandomErasing)]
    if len(policies) != 1 or not isinstance(rand := policies[0], RandAugment):
        raise Unavailable("it is set up for recipes with RandAugment only")
    settings = f"m{rand.magnitude:g}-mstd{rand.magnitude_std}-n{rand.layers}-p{rand.probability}"
    # Taken before timm normalises and erases, so that it is uint8. That only spares timm work.
    loader = _timm_loader(work, f"rand-{settings}-inc1").loader
    return (inputs.to(work.device, non_blocking=True) for inputs, _ in loader)


def timm_normalised(work: Work) -> Iterator[torch.Tensor]:
    """timm's whole loader, which on a GPU copies and normalises on a side stream."""
    work.require_no_augmentation()
    batches = iter(_timm_loader(work, None))
    return (inputs for inputs, _ in batches)


def _timm_loader(work: Work, auto_augment: str | None) -> Any:
    from timm.data import create_loader

    crop = work.get_resized_crop()
    return create_loader(
        _TimmFiles(work, _decoder(work, _open_rgb)),  # type: ignore[arg-type]
        (3, *work.size),
        work.data.batch_size,
        is_training=True,
        scale=crop.area,
        ratio=crop.ratio,
        hflip=0.5 * work.data.flip,
        color_jitter=0,
        auto_augment=auto_augment,
        interpolation=work.data.interpolation,
        num_workers=max(work.workers, 1),
        pin_memory=work.device.type == "cuda",
        device=work.device,
    )


PEERS: dict[str, Peer] = {peer.__name__: peer for peer in (pillow, torchvision, dali, ffcv, timm)}
