import re
import shutil
from random import Random

import numpy as np
import pytest
import torch
from dense_data import SHAPES, TINTS, save
from PIL import Image

from headrace.pipelines import DataError, ImageLoader, ScaledCrop, SegmentationLoader
from headrace.pipelines.crops import whole
from headrace.pipelines.dense.lossless import LosslessPicture, lossless_record
from headrace.pipelines.dense.masks import Mask
from headrace.pipelines.dense.scaled_crop import fitted
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.pictures import Scratch

LABELS = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3
BLACK = np.zeros((6, 8, 3), np.uint8)


def load(source, **options):
    options = {"size": 64, "workers": 0, "normalize": False, "train": False} | options
    with SegmentationLoader(source, **options) as loader:
        return list(loader)


def pair(root, mask, name="a.png", classes="x\ny\nz"):
    save(BLACK, root / "images" / "a.jpg")
    save(mask, root / "masks" / name)
    (root / "classes.txt").write_text(classes, encoding="utf-8-sig")
    return root


def test_a_masks_crop_matches_resizing_padding_and_flipping_its_pixels():
    rng = Random(0)
    for seed in range(200):
        size, resized, crop = ((rng.randint(1, 40), rng.randint(1, 40)) for _ in range(3))
        pixels = np.random.default_rng(seed).choice(np.uint8([0, 7, 255]), size, p=[0.8, 0.1, 0.1])
        top, left = (rng.randint(1 - crop[axis], resized[axis] - 1) for axis in (0, 1))
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(size, resized, strict=True)
        )
        padded = np.pad(pixels[rows][:, columns], 40, constant_values=255)
        expected = padded[40 + top :, 40 + left :][: crop[0], : crop[1]]
        view, out = whole(size, resized, top, left), np.empty(crop, np.uint8)
        mask = Mask.from_record(Mask.of(pixels).record())
        counts = mask.render(view.flip() if seed % 2 else view, out)
        assert np.array_equal(out, expected[:, ::-1] if seed % 2 else expected)
        assert (counts[0], counts[7]) == ((out == 0).sum(), (out == 7).sum())
    image = Image.fromarray(np.random.default_rng(0).integers(0, 4, (31, 45), dtype=np.uint8))
    resized = Mask.of(np.asarray(image)).pixels((17, 77))
    assert np.array_equal(resized, image.resize((77, 17), Image.NEAREST))


def test_masks_stay_on_their_pixels_in_training(scenes):
    pixels, masks = load(scenes / "train", train=True, batch_size=32)[0]
    pixels = pixels.movedim(1, -1).int()
    nearest = (pixels[..., None, :] - torch.from_numpy(TINTS)).abs().sum(-1).argmin(-1)
    assert (nearest == masks)[masks != 255].float().mean() > 0.99
    padding = pixels.sum(-1) == 0
    assert padding.any()
    assert (masks[padding] == 255).all()


def test_crops_of_mostly_one_class_are_drawn_again(scenes):
    def dominated(max_share):
        crop = ScaledCrop((128, 128), (1, 1), max_share)
        masks = load(scenes / "train", train=True, batch_size=32, size=48, crop=crop)[0][1]
        counts = torch.stack([mask[mask != 255].bincount(minlength=4) for mask in masks])
        return (counts.amax(1) > 0.75 * counts.sum(1)).sum()

    assert dominated(0.75) <= 1 < 8 <= dominated(1)


def test_evaluation_takes_whole_images_and_masks_at_their_own_size(scenes):
    batches = load(scenes / "val", size=(64, 256), batch_size=4, normalize=True, mean=[0], std=[1])
    assert len(batches) == 7
    for index, (pixels, masks) in enumerate(batches):
        image = Image.open(scenes / "val/images" / f"{index:02}.png")
        assert min(pixels.shape[2:]) == 64
        expected = np.asarray(image.resize(pixels.shape[:1:-1], Image.BILINEAR))
        assert np.abs(255 * pixels[0].movedim(0, -1).numpy() - expected).max() < 1.01
        assert np.array_equal(masks[0], Image.open(scenes / "val/masks" / f"{index:02}.png"))


def test_the_published_evaluation_sizes():
    assert fitted((1024, 2048), (1024, 2048)) == (1024, 2048)
    assert fitted((512, 683), (512, 2048)) == (512, 672)
    assert fitted((400, 200), (512, 2048)) == (1024, 512)
    assert fitted((100, 1000), (512, 2048)) == (192, 2048)


@pytest.mark.parametrize("train", [True, False])
def test_a_pack_gives_the_same_samples(scenes, tmp_path, train):
    pack_source(scenes / "val", tmp_path / "first", workers=1)
    pack_source(tmp_path / "first", tmp_path / "pack", workers=1)
    packed = load(tmp_path / "pack", train=train, workers=2, batch_size=3)
    for ours, theirs in zip(packed, load(scenes / "val", train=train, batch_size=3), strict=True):
        assert all(map(torch.equal, ours, theirs))
    assert SegmentationLoader(tmp_path / "pack").classes == SHAPES


def test_lossless_tiles_give_any_rectangle_exactly_and_notice_damage():
    rng, scratch = np.random.default_rng(0), Scratch()
    pixels = rng.integers(0, 256, (257, 300, 3), dtype=np.uint8)
    record = lossless_record(pixels)
    for _ in range(50):
        (top, bottom), (left, right) = (
            sorted(rng.choice(n, 2, False).tolist()) for n in (258, 301)
        )
        data, y, x = LosslessPicture(record).decode(top, left, bottom, right, scratch)
        found = data[top - y : bottom - y, left - x : right - x]
        assert np.array_equal(found, pixels[top:bottom, left:right])
    for damaged in (record[:5], record[:20], record[:-1], record[:900] + bytes(4) + record[904:]):
        with pytest.raises(ValueError):
            LosslessPicture(damaged).decode(0, 0, 257, 300, scratch)


def test_a_smaller_pack_shrinks_the_masks_too(scenes, tmp_path):
    pack_source(scenes / "val", tmp_path / "pack", PackOptions(short_side=25), workers=1)
    for _, masks in load(tmp_path / "pack"):
        assert min(masks.shape[1:]) == 25
        assert {0} < set(masks.unique().tolist()) <= {0, 1, 2, 3, 255}


def test_cityscapes_label_ids_become_train_ids(tmp_path):
    ids = np.arange(34, dtype=np.uint8)[None]
    for name in ("ulm_000000_000019", "ulm_000001_000019"):
        save(
            np.zeros((1, 34, 3), np.uint8), tmp_path / f"leftImg8bit/val/ulm/{name}_leftImg8bit.png"
        )
        for kind, pixels in (("labelIds", ids), ("instanceIds", ids + 100), ("color", BLACK)):
            save(pixels, tmp_path / f"gtFine/val/ulm/{name}_gtFine_{kind}.png")
    [(_, masks)] = load(tmp_path / "leftImg8bit/val")
    x = 255
    expected = [*[x] * 7, 0, 1, x, x, 2, 3, 4, x, x, x, 5, x, *range(6, 16), x, x, 16, 17, 18]
    assert masks.tolist() == [[expected]] * 2
    with pytest.raises(DataError, match="holds splits"):
        load(tmp_path / "leftImg8bit")


def test_ade20k_ignores_zero(tmp_path):
    save(np.zeros((1, 3, 3), np.uint8), tmp_path / "images/validation/ADE_val_00000001.jpg")
    save(np.uint8([[0, 1, 150]]), tmp_path / "annotations/validation/ADE_val_00000001.png")
    (tmp_path / "objectInfo150.txt").write_text(
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t9\t2\twall\n"
    )
    assert load(tmp_path / "images/validation")[0][1].tolist() == [[[255, 0, 149]]]
    classes = SegmentationLoader(tmp_path / "images/validation").classes
    assert (classes[0], len(classes)) == ("wall", 150)


def palette(labels):
    image = Image.fromarray(labels)
    image.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    return image


@pytest.mark.parametrize(
    ("mask", "name", "classes", "expected"),
    [
        (palette(LABELS), "a.png", "x\r\ny\r\nz\r\n\r\n", LABELS),
        (np.dstack([LABELS] * 3), "A.PNG", "x\ny\nz", LABELS),
        (LABELS.astype(np.uint16), "a_mask.tif", "x\ny\nz", LABELS),
        (LABELS == 1, "a.png", "x\ny", LABELS == 1),
        (LABELS, "a.png", 'id;name\n"2";"z"\n1;y\n0;x;;', 2 - LABELS),
        (LABELS, "a.png", "Class,Value\nz,2\ny,1\nx,0", 2 - LABELS),
        (LABELS, "a.png", "grade 3\ngrade 2\ngrade 1", LABELS),
        (np.uint8(255) * (LABELS == 1), "a.bmp", "0 ground\n255 crack", LABELS == 1),
        (LABELS.astype(np.uint16) * 500, "a.png", "1000: z\n500: y\n0: x", 2 - LABELS),
    ],
)
def test_masks_as_people_save_them(tmp_path, mask, name, classes, expected):
    assert np.array_equal(load(pair(tmp_path, mask, name, classes))[0][1][0], expected)


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (LABELS, "b.png", r"images/a\.jpg has no mask"),
        (LABELS[:5], "a.png", r"a\.jpg: it has 8 x 6 pixels, but its mask has 8 x 5"),
        (LABELS + 1, "a.png", r"masks/a\.png: it has the value 3, which is none of the 3 classes"),
        (TINTS[LABELS], "a.png", r"masks/a\.png: it has colours"),
        (np.uint8(255) * (LABELS == 1), "a.png", "only 0 and 255"),
    ],
)
def test_bad_masks_are_named_by_the_loader_and_the_packer(tmp_path, caplog, mask, name, message):
    source = pair(tmp_path / "source", mask, name)
    for train in (True, False):
        with pytest.raises(DataError, match=message):
            load(source, train=train)
    with pytest.raises(DataError) as error:
        pack_source(source, tmp_path / "pack", workers=1)
    assert re.search(message, f"{error.value} {caplog.text}")


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("name\nx\ny\nz", "'name' could be a header"),
        ("My classes\n0 x\n1 y\n2 z", "expected a value and a name.*'My classes'"),
        ("x\n" * 300, "from 1 to 255 classes"),
    ],
    ids=["header", "title", "too many"],
)
def test_ambiguous_class_files_are_refused(tmp_path, classes, message):
    with pytest.raises(DataError, match=message):
        load(pair(tmp_path, LABELS, classes=classes))


def test_without_names_the_number_of_classes_is_needed_and_checked(tmp_path):
    (pair(tmp_path, LABELS) / "classes.txt").unlink()
    with pytest.raises(DataError, match="how many classes"):
        load(tmp_path)
    with pytest.raises(DataError, match=r"a\.jpg: its mask has the label 2, which is out of range"):
        load(tmp_path, num_classes=2)


def test_a_bad_sample_can_be_skipped(scenes, tmp_path):
    shutil.copytree(scenes / "val", tmp_path / "val")
    (tmp_path / "val/masks/00.png").write_bytes(b"")
    batches = load(tmp_path / "val", skip_bad=True, return_index=True)
    assert [int(index) for *_, index in batches] == [1, 2, 3, 4, 5, 6]


def test_images_and_masks_are_not_taken_for_two_classes(scenes):
    with pytest.raises(DataError, match=r"task\.kind=segmentation"):
        ImageLoader(scenes / "val")
