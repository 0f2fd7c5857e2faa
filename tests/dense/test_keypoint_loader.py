import json
from random import Random

import cv2
import numpy as np
import pytest
import torch
from dense_data import DOTS, JOINTS, write_people
from PIL import Image, ImageOps

from headrace.pipelines import DataError, KeypointLoader, PersonCrop
from headrace.pipelines.augment import ColorJitter, RandAugment
from headrace.pipelines.dense.people import open_people
from headrace.pipelines.dense.person_crop import Frame
from headrace.pipelines.dense.skeleton import lower_body, mirror_order
from headrace.pipelines.dense.warp import WarpedPicture
from headrace.pipelines.packing import pack_source
from headrace.pipelines.packs.image_encoder import ImageEncoder
from headrace.pipelines.packs.images import record_picture
from headrace.pipelines.packs.options import PackOptions
from headrace.pipelines.pictures import Scratch, open_picture

MIRRORED = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def load(source, **options):
    options = {"size": (128, 96), "workers": 0, "normalize": False, "batch_size": 5} | options
    with KeypointLoader(source, **options) as loader:
        return [torch.cat(column) for column in zip(*loader, strict=True)]


def edited(people, tmp_path, change):
    document = json.loads(people.read_text())
    change(document)
    (tmp_path / "images").symlink_to(people.parents[1] / "val2017")
    (tmp_path / "edited.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return tmp_path / "edited.json"


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_warp_matches_opencv_on_the_whole_upright_photo(tmp_path, orientation):
    rng, exif, scratch = Random(orientation), Image.Exif(), Scratch()
    exif[0x112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((203, 150), Image.BICUBIC).save(tmp_path / "a.jpg", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    file = (tmp_path / "a.jpg").read_bytes()
    pictures = open_picture(file), record_picture(ImageEncoder(PackOptions()).encode(file)[0])
    for _ in range(25):
        place = [rng.uniform(-60, 260) for _ in "xy"] + [rng.uniform(4, 250) for _ in "wh"]
        matrix = Frame(*place, rng.uniform(-3, 3), rng.random() < 0.5).matrix() / (36, 48, 1)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        expected = cv2.warpAffine(upright, matrix[:2], (36, 48), flags=flags).astype(int)
        plain, tiled = (
            WarpedPicture(picture, matrix, (48, 36)).decode(0, 0, 48, 36, scratch).data
            for picture in pictures
        )
        assert np.array_equal(plain, tiled)
        # OpenCV 4 rounds positions to 1/32 of a pixel, which shows at the black border.
        assert np.abs(plain - expected).max() <= 8
        assert np.abs(plain - expected).mean() < 0.3


@pytest.mark.parametrize("max_side", [None, 200])
def test_joints_stay_on_their_dots_through_every_augmentation(people, tmp_path, max_side):
    pack_source(people, tmp_path / "pack", PackOptions(max_side), workers=1)
    pixels, joints = load(tmp_path / "pack", repeats=2, seed=3)
    mirrored = []
    for image, person in zip(pixels.permute(0, 2, 3, 1).numpy(), joints.numpy(), strict=True):
        inside = (person[:, 2] > 0) & (np.abs(person[:, :2] - 0.5) < 0.48).all(1)
        x, y = (person[inside, :2] * (96, 128)).round().astype(int).T
        errors = [np.abs(image[y, x] - dots[inside]).max() for dots in (DOTS, DOTS[MIRRORED])]
        assert min(errors) < 40
        mirrored.append(errors[1] < errors[0])
    assert 0 < sum(mirrored) < len(mirrored)


def test_evaluation_pads_each_labelled_persons_box(people):
    entries = [e for e in json.loads(people.read_text())["annotations"] if e["num_keypoints"]]
    truth = np.array([entry["keypoints"] for entry in entries]).reshape(12, 17, 3)
    # A box of 120 x 180 is padded to 135 x 180, and enlarged by a quarter.
    centres = np.array([[entry["bbox"][0] + 60, 100] for entry in entries])[:, None]
    expected = ((truth[..., :2] - centres) / (168.75, 225) + 0.5) * (truth[..., 2:] > 0)
    _, joints = load(people, train=False)
    np.testing.assert_allclose(joints[..., :2], expected, atol=1e-6)
    assert np.array_equal(joints[..., 2], truth[..., 2] > 0)
    back = KeypointLoader(people, train=False).to_photo(joints.numpy(), range(12))
    np.testing.assert_allclose(back[..., :2] * back[..., 2:], truth[..., :2], atol=1e-3)


def test_training_draws_follow_the_published_distributions():
    rng, box, lower = Random(0), np.array([0, 0, 75, 100]), np.array(lower_body(JOINTS))
    assert lower.tolist() == [False] * 11 + [True] * 6
    joints = np.array([(10 + n, 5 * n, 1) for n in range(17)], float)
    frames = [PersonCrop().draw(box, joints, lower, (256, 192), rng) for _ in range(4000)]
    _, y, _, heights, angles, _ = np.array(frames).T
    assert set(y) == {50, 25, 67.5}
    assert np.mean(y != 50) == pytest.approx(0.3, abs=0.03)
    for centre, height in ((50, 125), (25, 75), (67.5, 37.5)):
        scales = heights[y == centre] / height
        assert (scales.min(), scales.max()) == pytest.approx((0.65, 1.35))
    assert np.mean(angles != 0) == pytest.approx(0.6, abs=0.03)
    assert np.degrees(np.abs(angles).max()) == pytest.approx(90)
    assert np.degrees(np.median(np.abs(angles[angles != 0]))) == pytest.approx(30.4, abs=2)


def test_packs_workers_and_ranks_give_the_same_samples(people, tmp_path):
    pack_source(people, tmp_path / "pack", workers=1)
    pack_source(tmp_path / "pack", tmp_path / "again", workers=1)
    options = {"augment": [ColorJitter(0.3, 0.3, 0.3)], "return_index": True}
    expected = load(people, batch_size=12, **options)
    halves = [
        load(tmp_path / name, batch_size=6, rank=rank, world_size=2, workers=2, **options)
        for rank, name in enumerate(("pack", "again"))
    ]
    for whole, *parts in zip(expected, *halves, strict=True):
        assert torch.equal(whole, torch.cat(parts))
    plain = load(people, batch_size=12)
    assert torch.equal(plain[1], expected[1])
    assert not torch.equal(plain[0], expected[0])


def test_a_damaged_photo_is_named_or_skipped_with_its_people(tmp_path):
    file = write_people(tmp_path / "coco", 3)
    (tmp_path / "coco/val2017/1.jpg").write_bytes(b"no image")
    with pytest.raises(DataError, match=r"val2017/1\.jpg: it is not an image"):
        load(file, train=False)
    assert load(file, train=False, skip_bad=True, return_index=True)[2].tolist() == [0, 1, 4, 5]
    pack_source(file, tmp_path / "pack", workers=1, skip_bad=True)
    assert list(open_people(tmp_path / "pack").names) == ["0.jpg", "0.jpg", "2.jpg", "2.jpg"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["images"][0].update(width=200, height=300), "0.jpg: it has 300 x 200 .*EXIF"),
        (lambda d: d["images"][-1].update(file_name="gone.jpg"), "gone.jpg is listed in"),
        (lambda d: d["annotations"][1]["keypoints"].pop(), "annotation 2: it has 50 keypoint"),
        (
            lambda d: d["annotations"][1].update(image_id=7),
            "annotation 2: .*no image with the id 7",
        ),
        (lambda d: d["annotations"][1].update(bbox=[1, 1, 0, 0]), "annotation 2: its box is empty"),
        (lambda d: d["annotations"][1].update(category_id=0), "annotation 2: .*no category"),
        (lambda d: d["annotations"][1].update(area=float("nan")), "annotation 2: .*not finite"),
        (lambda d: d["annotations"][1].pop("bbox"), "edited.json .*lacks 'bbox'"),
        (lambda d: d["categories"][0].update(keypoints=list("abcdefghijkmnopqs")), "turn flip off"),
    ],
)
def test_bad_annotations_are_named(people, tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        load(edited(people, tmp_path, change))


def test_numbers_saved_as_strings_drop_no_person(people, tmp_path):
    def convert_to_strings(document):
        for entry in document["annotations"]:
            entry.update(iscrowd=str(entry["iscrowd"]), category_id="1")

    assert len(open_people(edited(people, tmp_path, convert_to_strings))) == len(
        open_people(people)
    )


def test_oversized_annotation_files_are_refused(people, tmp_path):
    def enlarge(document):
        document["categories"][0]["keypoints"] = ["joint"] * 100_000
        document["annotations"] = document["annotations"][:1] * 1001

    with pytest.raises(DataError, match="limit of 100,000,000 joints"):
        open_people(file := edited(people, tmp_path, enlarge))
    with file.open("r+b") as stream:
        stream.truncate(3 << 30)
    with pytest.raises(DataError, match="the limit is 2,147,483,648"):
        open_people(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "dali"}, "does not load keypoints"),
        ({"augment": [RandAugment()]}, "RandAugment could move"),
        ({"transform": abs}, "would not see the keypoints"),
        ({"balanced": True}, "balanced must be off"),
        ({"interpolation": "bicubic"}, "interpolation must be"),
        ({"num_classes": 16}, "17 joints, but the network has 16"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(people, options, message):
    with pytest.raises(DataError, match=message):
        KeypointLoader(people, **options)


def test_joints_are_paired_by_name():
    assert mirror_order(JOINTS) == MIRRORED
    assert mirror_order(["LEye", "neck", "REye", "paw front l", "Paw_Front_R"]) == [2, 1, 0, 4, 3]
    assert mirror_order(["left_eye", "nose"]) is None
