import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import torchrun_environment

from headrace.engine.distributed import World
from headrace.engine.errors import RunError
from headrace.engine.feed import Feed
from headrace.engine.fingerprint import compute_fingerprint, validate_same_data
from headrace.pipelines.dense.people import open_people
from headrace.pipelines.dense.scenes import open_scenes
from headrace.pipelines.packing import pack_source
from headrace.pipelines.sources.opening import open_images
from headrace.pipelines.video.opening import open_videos

TESTS = Path(__file__).parents[1]


def compare(expected, source):
    validate_same_data(expected, compute_fingerprint(source), "source", "")


def swap_files(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_run_resumes_on_a_lossless_pack_but_not_on_other_images(make_run, data, tmp_path, split):
    run = make_run("train.epochs=0.2")
    run.train()
    other = shutil.copytree(data / split, tmp_path / "other")
    swap_files(other / "a_red/0.jpg", other / "b_green/1.jpg")
    with pytest.raises(RunError, match=rf"data\.{split}: .*other has other sample content"):
        run.train(f"data.{split}={other}")
    pack_source(data / split, tmp_path / "pack", workers=1)
    assert run.train(f"data.{split}={tmp_path}/pack", "train.epochs=0.5").step == 3


def test_a_changed_label_is_detected_and_absolute_paths_may_move(data, tmp_path):
    def open_list(root, first_label):
        paths = sorted(root.glob("*/*.jpg"))
        labels = [first_label] + [index % 2 for index in range(1, len(paths))]
        rows = [f"{path} {label}\n" for path, label in zip(paths, labels, strict=True)]
        (tmp_path / "list.txt").write_text("".join(rows))
        return open_images(tmp_path / "list.txt")

    expected = compute_fingerprint(open_list(data / "val", 0))
    compare(expected, open_list(shutil.copytree(data / "val", tmp_path / "moved"), 0))
    with pytest.raises(RunError, match="other file names or labels"):
        compare(expected, open_list(data / "val", 1))


def test_an_unreadable_file_may_be_repaired(data, tmp_path):
    damaged = shutil.copytree(data / "val", tmp_path / "damaged")
    (damaged / "a_red/0.jpg").write_bytes(b"damaged")
    compare(compute_fingerprint(open_images(damaged)), open_images(data / "val"))


@pytest.mark.parametrize(
    ("name", "open_source"),
    [
        ("pipelines/pack_v1", open_images),
        ("dense/keypoints_v1", open_people),
        ("dense/segmentation_v1", open_scenes),
        ("video/h264_v1", open_videos),
        ("video/jpeg_v1", open_videos),
    ],
)
def test_a_version_1_pack_matches_its_upgrade(tmp_path, name, open_source):
    expected = compute_fingerprint(open_source(TESTS / name))
    assert expected["checksums"] and None not in expected["checksums"]
    pack_source(TESTS / name, tmp_path / "upgraded", workers=1)
    compare(expected, open_source(tmp_path / "upgraded"))


def test_a_changed_mask_is_detected(tmp_path):
    root, rng = tmp_path / "scenes", np.random.default_rng(0)
    for directory, shape in (("images", (8, 12, 3)), ("masks", (8, 12))):
        (root / directory).mkdir(parents=True)
        for index in range(2):
            pixels = rng.integers(0, 3, shape, np.uint8)
            Image.fromarray(pixels).save(root / directory / f"{index}.png")
    expected = compute_fingerprint(open_scenes(root))
    pack_source(root, tmp_path / "pack", workers=1)
    compare(expected, open_scenes(tmp_path / "pack"))
    swap_files(root / "masks/0.png", root / "masks/1.png")
    with pytest.raises(RunError, match="other sample content"):
        compare(expected, open_scenes(root))


def test_a_source_that_is_replaced_between_stages_is_refused(make_run, data, tmp_path):
    pack = tmp_path / "pack"
    pack_source(data / "train", pack, workers=1)
    config = make_run(f"data.train={pack}", "data.stages=[{size: 12, until: 1 step}]").config()
    with closing(Feed(config, World(torch.device("cpu")))) as feed:
        feed.next(0)
        pack_source(data / "val", pack, workers=1, overwrite=True)
        with pytest.raises(RunError, match=r"data\.train: .*pack, reopened .* at step 1"):
            feed.next(1)


def test_ranks_with_different_data_are_refused(make_run, data, tmp_path):
    for rank in range(2):
        shutil.copytree(data / "train", tmp_path / str(rank) / "train")
    swap_files(tmp_path / "1/train/a_red/0.jpg", tmp_path / "1/train/b_green/1.jpg")

    def make_environment(rank, size, port):
        return torchrun_environment(rank, size, port) | {"HOME": tmp_path / str(rank)}

    run = make_run("data.train=~/train").start(2, environment=make_environment)
    assert run.wait(30) == [1, 1]
    assert "train on rank 1 has other sample content" in run.errors()
