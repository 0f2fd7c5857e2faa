"""Compares tiled JPEG records with Pillow's decoding of the original file."""

import io

import numpy as np
from PIL import Image

from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_picture
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.pictures import Scratch, TiledPicture, open_picture

SCRATCH = Scratch()


def assert_crops_equal_pillow(file, rng, crops):
    expected = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    record, _ = ImageEncoder(PackOptions()).encode(file)
    tiled = record_picture(record)
    assert isinstance(tiled, TiledPicture)
    height, width, _ = expected.shape
    boxes = [(0, 0, height, width), (height - 1, width - 1, height, width), (0, 0, 1, 1)]
    for _ in range(crops):
        top, left = rng.randrange(height), rng.randrange(width)
        boxes.append((top, left, rng.randint(top + 1, height), rng.randint(left + 1, width)))
    for picture in (tiled, open_picture(file)):
        for top, left, bottom, right in boxes:
            pixels, y, x = picture.decode(top, left, bottom, right, SCRATCH)
            crop = pixels[top - y : bottom - y, left - x : right - x]
            assert np.array_equal(crop, expected[top:bottom, left:right])
