import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from headrace.benchmarks.compare import compare
from headrace.benchmarks.diagnosis import diagnose
from headrace.engine import plugins
from headrace.engine.config import load_config
from headrace.engine.errors import RunError
from headrace.engine.evaluate import evaluate
from headrace.engine.export import export
from headrace.engine.predict import predict
from headrace.engine.recipes import overridden_keys
from headrace.engine.train import train
from headrace.engine.trained import Trained
from headrace.models import Fpn
from headrace.pipelines import DataError
from headrace.pipelines.inspection import inspect_source

plugins.allow("dense_toys")
SMALL = ["model.name=dense_toys:Tiny", "model.args=null", "data.workers=0", "run.device=cpu"]


def last_validation(config):
    with open(f"{config.run.dir}/metrics.jsonl") as lines:  # noqa: PTH123
        return [line for line in map(json.loads, lines) if line["phase"] == "val"][-1]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def segmenter(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    data = [f"data.train={scenes}/train", f"data.val={scenes}/val", "data.batch_size=8"]
    settings = [*SMALL, *data, "val.every=10 epochs", "optimizer.lr=0.05", f"run.dir={folder}"]
    config = load_config("shapes_segmentation", settings)
    train(config)
    return config, folder / "best.pt", last_validation(config)


@pytest.fixture(scope="module")
def poser(people, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poser")
    data = [f"data.train={people}", f"data.val={people}", "data.size=[128,96]", "data.batch_size=6"]
    schedule = ["train.epochs=100", "val.every=100 epochs", "optimizer.lr=0.6", "task.sigma=1"]
    others = ["data.flip=false", "task.flip_test=false", f"run.dir={folder}"]
    others.append("data.crop={scale: 0, rotation: 0, half_body: 0}")
    config = load_config("coco/keypoints", [*SMALL, *data, *schedule, *others])
    train(config)
    return config, folder / "best.pt", last_validation(config)


def test_segmentation_learns_and_its_score_is_that_of_the_written_masks(
    segmenter, scenes, tmp_path
):
    config, checkpoint, logged = segmenter
    assert logged["miou"] > 80
    assert evaluate(config)[0]["miou"] == logged["miou"]

    predict(checkpoint, str(scenes / "val"), tmp_path / "labelled")
    shutil.copytree(scenes / "val/images", tmp_path / "photos")
    predict(checkpoint, str(tmp_path / "photos"), tmp_path / "unlabelled")
    truth, found, unlabelled = (
        np.concatenate(
            [np.asarray(Image.open(file)).ravel() for file in sorted(folder.glob("*.png"))]
        )
        for folder in (scenes / "val/masks", tmp_path / "labelled", tmp_path / "unlabelled")
    )
    assert np.array_equal(found, unlabelled)
    found, truth = found[truth != 255], truth[truth != 255]
    ious = [
        ((found == n) & (truth == n)).sum() / ((found == n) | (truth == n)).sum() for n in range(4)
    ]
    assert logged["miou"] == pytest.approx(100 * np.mean(ious))
    assert f"circle,{(truth == 1).sum()}," in (tmp_path / "labelled/classes.csv").read_text()

    with pytest.raises(RunError, match="not an empty folder"):
        predict(checkpoint, str(scenes / "val"), scenes / "val/masks")
    with pytest.raises(RunError, match="masks need a folder"):
        predict(checkpoint, str(scenes / "val"), tmp_path / "masks.csv")


def test_keypoints_are_learnt_and_predicted_in_the_photos_pixels(poser, people, tmp_path):
    config, checkpoint, logged = poser
    assert logged["pck"] > 60
    assert evaluate(config)[0]["ap"] == logged["ap"]
    flipping = config.model_copy(
        update={"task": config.task.model_copy(update={"flip_test": True})}
    )
    assert evaluate(flipping, ["task.flip_test"])[0]["loss"] != logged["loss"]
    # The recipe's own sigma is not the run's, and one key must not bring the others with it.
    keys = ["task={flip_test: false}", f"data.val={people}", f"run.dir={checkpoint.parent}"]
    again = evaluate(load_config("coco/keypoints", keys), overridden_keys(keys))
    assert again[0]["loss"] == pytest.approx(logged["loss"])

    predict(checkpoint, str(people), tmp_path / "poses.jsonl")
    entries = [e for e in json.loads(people.read_text())["annotations"] if not e["iscrowd"]]
    poses = rows(tmp_path / "poses.jsonl")
    assert [(p["image_id"], p["bbox"]) for p in poses] == [
        (e["image_id"], e["bbox"]) for e in entries
    ]
    found, truth = (
        np.reshape([e["keypoints"] for e in each], (-1, 3)) for each in (poses, entries)
    )
    assert np.median(np.hypot(*(found - truth)[truth[:, 2] > 0, :2].T)) < 9

    predict(checkpoint, str(people.parents[1] / "val2017/0.jpg"), tmp_path / "one.jsonl")
    [pose] = rows(tmp_path / "one.jsonl")
    assert (pose["file"], pose["bbox"], len(pose["keypoints"])) == ("0.jpg", [0, 0, 300, 200], 51)
    with pytest.raises(RunError, match="--logits do not apply"):
        predict(checkpoint, str(people), tmp_path / "poses.jsonl", logits=True)


def test_an_exported_segmenter_takes_any_size(segmenter, tmp_path):
    _, checkpoint, _ = segmenter
    export(checkpoint, tmp_path / "net.onnx")
    inputs = torch.randn(1, 3, 96, 32)
    [outputs] = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(
        None, {"inputs": inputs.numpy()}
    )
    expected = Trained(checkpoint).network("raw", "default")(inputs).detach()
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("coco/keypoints", "mix.mixup=0.2", "cannot blend"),
        ("ade20k/segmentation", "data.val_crop.fraction=1", "val_crop has no effect"),
        ("cityscapes/segmentation", "data.crop.kind=pad", "needs data.crop.kind=scaled"),
        ("quickstart", "data.crop.kind=person", "gives dense labels"),
    ],
)
def test_conflicting_settings_are_refused(recipe, override, message):
    with pytest.raises(RunError, match=message):
        load_config(recipe, [override])


def test_the_task_chooses_the_crop():
    assert load_config("imagenet/resnet18", ["task.kind=keypoints"]).data.crop.kind == "person"


def test_bench_diagnoses_a_dense_recipe(scenes):
    keys = [f"data.train={scenes / 'train'}", "data.batch_size=2", "data.workers=1"]
    config = load_config("shapes_segmentation", keys)
    assert list(compare(config, rounds=1, seconds=0.01)["results"]) == ["headrace"]
    report = diagnose(config, rounds=1, seconds=0.01)
    assert report["stage_ms"]["resize"] > 0 and min(report["rates"].values()) > 0


def test_inspect_refuses_dense_labels(people, scenes, tmp_path):
    for source in (people, scenes / "val"):
        with pytest.raises(DataError, match="has keypoints or masks"):
            inspect_source(source, tmp_path / "sheet.png")


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext"])
def test_the_baseline_network_has_stride_four(backbone):
    assert Fpn(5, backbone, 8).eval()(torch.zeros(1, 3, 96, 64)).shape == (1, 5, 24, 16)
