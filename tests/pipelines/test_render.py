from random import Random

import numpy as np
import pytest
import torch
from drawn import centre_crop, encoded, grey_levels_apart, photo, sample_view, upright
from PIL import Image, ImageOps
from torchvision.transforms import RandomResizedCrop as TorchvisionCrop

from headrace.pipelines import CenterCrop, PadCrop, RandomResizedCrop
from headrace.pipelines.crops import Axis, View
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_picture
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.pictures import DecodedPicture, open_picture
from headrace.pipelines.render import Renderer


def window(top, left, shape, size):
    return View(Axis(top, shape[0], size[0]), Axis(left, shape[1], size[1]))


def render(picture, view, size, interpolation="bilinear"):
    guarded = np.full((3, *size, 3), 7, np.uint8)
    Renderer(interpolation).render(picture, view, guarded[1])
    assert (guarded[::2] == 7).all()
    return guarded[1]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resizing_matches_pillow_at_any_size(interpolation):
    rng = Random(0)
    for seed in range(150):
        height, width, *size = (rng.randint(1, rng.choice([6, 60, 200])) for _ in range(4))
        # Away from 0 and 255, since Pillow clips bicubic overshoot between its two passes.
        image = photo(height + 5, width + 9, seed).point(lambda value: 30 + value * 3 // 4)
        view = window(5, 3, (height, width), size)
        expected = image.crop((3, 5, 3 + width, 5 + height))
        expected = expected.resize(size[::-1], Image.Resampling[interpolation.upper()])
        if seed % 2:
            view, expected = view.flip(), ImageOps.mirror(expected)
        pixels = render(DecodedPicture(np.asarray(image)), view, size, interpolation)
        assert np.abs(pixels.astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("shape", [(75, 100), (101, 67), (33, 33), (20, 300), (400, 41)])
def test_centre_crop_matches_torchvision(shape):
    image = photo(*shape)
    view = sample_view(CenterCrop(), shape, (28, 28))
    pixels = render(DecodedPicture(np.asarray(image)), view, (28, 28))
    expected = centre_crop(image, 32, 28).permute(1, 2, 0)
    assert np.abs(pixels.astype(int) - expected.numpy()).max() <= 1


def test_pad_crop_is_a_window_of_the_padded_image():
    image = np.asarray(photo(32, 32))
    padded, seen = np.pad(image, ((4, 4), (4, 4), (0, 0))), set()
    for seed in range(700):
        view = sample_view(PadCrop(4), (32, 32), (32, 32), seed)
        top, left = view.rows.offset + 4, view.columns.offset + 4
        if (top, left) not in seen:
            seen.add((top, left))
            pixels = render(DecodedPicture(image), view, (32, 32))
            assert np.array_equal(pixels, padded[top : top + 32, left : left + 32])
    assert seen == {(top, left) for top in range(9) for left in range(9)}


@pytest.mark.parametrize("shape", [(375, 500), (40, 900)])
def test_random_crops_are_distributed_as_torchvision_s(shape):
    torch.manual_seed(0)
    crop, blank = RandomResizedCrop(), torch.empty(0, *shape)
    theirs = [TorchvisionCrop.get_params(blank, crop.area, crop.ratio) for _ in range(1500)]
    views = [sample_view(crop, shape, (8, 8), seed) for seed in range(1500)]
    ours = [(rows.start, columns.start, rows.length, columns.length) for rows, columns in views]
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)]
    assert (np.abs(quantiles[0] - quantiles[1]) <= 0.05 * np.array(shape * 2)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_gives_the_upright_picture_s_view(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    file = encoded(photo(57, 90), exif=exif)
    picture, reference = open_picture(file), DecodedPicture(np.asarray(upright(file)))
    for seed, crop in enumerate([RandomResizedCrop(), CenterCrop(), PadCrop()] * 2):
        view = sample_view(crop, picture.upright_size, (20, 31), seed)
        view = view.flip() if seed % 2 else view
        ours, expected = (render(source, view, (20, 31)) for source in (picture, reference))
        assert np.abs(ours.astype(int) - expected).max() <= 1


def test_a_very_large_photo_is_decoded_smaller_and_still_matches():
    image = photo(300, 370).resize((3701, 3003), Image.BICUBIC)
    file = encoded(image, quality=85)
    record, _ = ImageEncoder(PackOptions()).encode(file)
    decoded = upright(file)
    for top, left, side in [(1001, 1699, 2002), (0, 3, 1001), (777, 555, 301)]:
        view = window(top, left, (side, side), (64, 64))
        expected = decoded.crop((left, top, left + side, top + side)).resize(
            (64, 64), Image.BILINEAR
        )
        plain, tiled = (
            render(p, view, (64, 64)) for p in (open_picture(file), record_picture(record))
        )
        assert np.array_equal(plain, tiled)
        assert 0 < grey_levels_apart(plain, expected) < 1
