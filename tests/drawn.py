"""Generated pictures, and Pillow's and torchvision's reading of them, for tests to compare with."""

import io

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms import functional

from headrace.benchmarks.drawn import encoded as encoded
from headrace.benchmarks.drawn import photo
from headrace.pipelines.crops import View
from headrace.pipelines.sampling.rng import RandomStreams


def upright(file):
    """The reference picture of a path or of a file's bytes."""
    image = ImageOps.exif_transpose(
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    )
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    return image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")


def centre_crop(image, short_side, size):
    resized = functional.resize(image, short_side)
    return functional.pil_to_tensor(functional.center_crop(resized, size))


def class_folders(root, count, classes=3):
    """Write `count` JPEGs of assorted sizes and samplings. Return their paths in source order."""
    rng = np.random.default_rng(count)
    for index in range(count):
        folder = root / f"class{index % classes}"
        folder.mkdir(parents=True, exist_ok=True)
        image = photo(*rng.integers(40, 120, 2).tolist(), seed=index)
        image.save(folder / f"{index:04}.jpg", quality=90, subsampling=index % 3)
    return sorted(root.glob("*/*.jpg"))


def epoch_of(loader):
    """One pass, with each of the loader's outputs joined over the batches."""
    return [torch.cat(column) for column in zip(*loader, strict=True)]


def grey_levels_apart(a, b):
    a, b = ((x if torch.is_tensor(x) else torch.tensor(np.array(x))).float() for x in (a, b))
    assert a.shape == b.shape
    return (a - b).abs().mean().item()


def sample_view(crop, source_size, size, seed=0):
    rng = RandomStreams.create(seed, range(1))
    return View.from_array(crop.sample_crops(np.array([source_size]), size, rng)[0])
