"""Small packs, and a comparison of the `triton` backend with `cpu`."""

import os

import torch
from drawn import encoded, epoch_of, photo
from PIL import Image

from headrace.pipelines import ImageLoader
from headrace.pipelines.packing import pack_source


def encode_photo(height, width, seed=0, orientation=1, mode="RGB", **options):
    """Without grain, tiles have few symbols, which keeps the interpreter fast."""
    exif = Image.Exif()
    exif[0x112] = orientation
    image = photo(height, width, seed, grain=0).convert(mode)
    return encoded(image, **{"quality": 40, "exif": exif, **options})


def write_pack(directory, files):
    for index, file in enumerate(files):
        path = directory / "files" / "class" / f"{index:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file)
    pack_source(directory / "files", directory / "pack", workers=1)
    return directory / "pack"


def overwrite_bytes(pack, offset, data):
    with (pack / "data.mdb").open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def create_loader(source, device, loader_class=ImageLoader, **options):
    defaults = {"backend": "triton", "workers": 0, "normalize": False, "cache": False, "size": 20}
    return loader_class(source, device=device, return_index=True, **defaults | options)


def assert_matches_cpu(source, device, loader_class=ImageLoader, tolerance=1, **options):
    """Compare one epoch, and return the `triton` loader's decode counts."""
    with create_loader(source, device, loader_class, **options) as loader:
        pixels, *others = (column.cpu() for column in epoch_of(loader))
    reference = create_loader(source, "cpu", loader_class, **options | {"backend": "cpu"})
    expected_pixels, *expected_others = epoch_of(reference)
    differences = (pixels.int() - expected_pixels.int()).abs()
    assert differences.max() <= tolerance and differences.float().mean() < 0.05 * tolerance
    assert all(map(torch.equal, others, expected_others))
    return +loader.decode_counts
