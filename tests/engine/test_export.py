import csv
import json
import shutil
import time

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from runs import Run
from safetensors import safe_open
from safetensors.torch import load_file, save
from torchvision import transforms

from headrace.engine.files import replacing
from headrace.engine.tasks import Classification
from headrace.engine.trained import Trained
from headrace.models import CifarResNet
from headrace.tools import export, plot, predict


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    keys = ["model.name=resnet8", "ema.decay=0.9", "val.calibration_batches=2", "data.size=14"]
    run = Run(data / "recipe.yaml", tmp_path_factory.mktemp("run"), keys)
    run.train()
    run.best = str(run.folder / "best.pt")
    won = run.load("best.pt")["history"][-1]
    [run.logged] = [
        v for v in run.lines("val") if (v["step"], v["weights"]) == (won["step"], won["weights"])
    ]
    return run


def as_a_stranger_would(metadata, folder):
    """Inputs and labels, made by torchvision from the exported file's metadata alone."""
    steps, classes = (json.loads(metadata[key]) for key in ("preprocessing", "classes"))
    size = steps["input_shape"][-1]
    prepare = transforms.Compose(
        [
            transforms.Resize(round(size / steps["crop_fraction"])),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(steps["mean"], steps["std"]),
        ]
    )
    files = sorted(folder.glob("*/*.jpg"))
    labels = np.array([classes.index(path.parent.name) for path in files])
    return torch.stack([prepare(Image.open(path)) for path in files]), labels


def test_onnx_runtime_reproduces_the_logits_and_the_score(run, data, tmp_path):
    export.main([run.best, str(tmp_path / "net.onnx")])
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
    export.main([run.best, str(tmp_path / "net.onnx")])  # It replaces its own output.
    assert b"cifar_resnet.py" not in (tmp_path / "net.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    inputs, labels = as_a_stranger_would(session.get_modelmeta().custom_metadata_map, data / "val")
    [logits] = session.run(None, {"inputs": inputs.numpy()})
    expected = Trained(run.folder / "best.pt").network(run.logged["weights"], "default")(inputs)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-5)
    assert 100 * np.mean(logits.argmax(1) == labels) == pytest.approx(run.logged["top1"])


def test_safetensors_hold_the_scored_network(run, data, tmp_path):
    path = tmp_path / "net.safetensors"
    export.main([run.best, str(path)])
    network = CifarResNet(3, depth=8).eval()
    network.load_state_dict(load_file(path))
    inputs, labels = as_a_stranger_would(safe_open(path, "pt").metadata(), data / "val")
    loss = torch.nn.functional.cross_entropy(network(inputs), torch.tensor(labels))
    assert loss.item() == pytest.approx(run.logged["loss"], abs=5e-3)


def test_predictions_agree_with_the_logged_score(run, data, tmp_path):
    predict.main([run.best, str(data / "val"), str(tmp_path / "out.jsonl"), "--logits", "--top=2"])
    rows, classes = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for name in ("out.jsonl", "out.classes.jsonl")
    )
    assert len(rows) == 23 and all(row["label"] in row["file"] for row in rows)
    assert 100 * np.mean([r["class"][0] == r["label"] for r in rows]) == pytest.approx(
        run.logged["top1"]
    )
    top = torch.tensor([row["logit"] for row in rows]).softmax(1).topk(2).values
    np.testing.assert_allclose([row["probability"] for row in rows], top, atol=1e-6)
    for result, name in zip(classes, ("a_red", "b_green", "c_blue"), strict=True):
        hits = [row["class"][0] == name for row in rows if row["label"] == name]
        assert (result["class"], result["samples"]) == (name, len(hits))
        assert result["top1"] == pytest.approx(100 * np.mean(hits))


def test_unlabelled_files_with_awkward_names_stay_text_in_csv(run, data, tmp_path):
    names = ['a, "b".jpg', "=1+1.jpg", "猫.jpg"]
    (tmp_path / "loose").mkdir()
    for name in names:
        shutil.copy(data / "val/a_red/0.jpg", tmp_path / "loose" / name)
    predict.main([run.best, str(tmp_path / "loose"), str(tmp_path / "out.csv")])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["file"] for row in rows} == {'a, "b".jpg', "'=1+1.jpg", "猫.jpg"}
    assert {row["label"] for row in rows} == {""} and "probability_3" in rows[0]
    assert not (tmp_path / "out.classes.csv").exists()


def test_folders_that_are_no_classes_give_no_labels(run, data, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out.jsonl"
    shutil.copytree(data / "val" / "a_red", photos / "holiday")
    predict.main([run.best, str(photos), str(out)])
    assert [json.loads(line)["label"] for line in out.read_text().splitlines()] == [None] * 8
    shutil.copytree(data / "val" / "a_red", photos / "a_red")
    with pytest.raises(SystemExit, match="'holiday' is not one of the 3 training classes"):
        predict.main([run.best, str(photos), str(out)])


def test_a_failed_prediction_leaves_the_old_file(run, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"not a picture")
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(SystemExit, match=r"bad\.jpg"):
        predict.main([run.best, str(tmp_path / "bad.jpg"), str(tmp_path / "out.csv")])
    assert (tmp_path / "out.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.pt"], "must end in .onnx or .safetensors"),
        (["net.onnx", "--variant=0.5"], "holds no 0.5 network, only default"),
    ],
)
def test_export_refuses_what_it_cannot_do(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        export.main([run.best, *arguments])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.csv", b"file,label\na.jpg,a_red\n"),
        ("val.jsonl", b'{"file": "a.jpg", "label": "a_red"}\n'),
        ("val.jsonl", b"[1, 2]\n"),
        ("out.classes.csv", b"class,description\n"),
        ("model.safetensors", save({"weight": torch.ones(1)}, {"format": "pt"})),
        ("model.onnx", b"\x08\x09\x12\x07pytorch"),
        ("photo.png", b"\x89PNG"),
    ],
)
def test_commands_keep_files_that_they_did_not_write(run, data, tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"{name} exists, and is not an earlier output"):
        if path.suffix in (".csv", ".jsonl"):
            predict.main([run.best, str(data / "val"), str(path).replace(".classes", "")])
        else:
            (plot if path.suffix == ".png" else export).main([run.best, str(path)])
    assert path.read_bytes() == content


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_predict_replaces_its_own_tables(run, data, tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    predict.main([run.best, str(data / "val"), str(path), "--logits"])
    predict.main([run.best, str(data / "val/a_red/0.jpg"), str(path), "--top=1"])
    assert path.read_text().count(".jpg") == 1
    assert list(tmp_path.iterdir()) == [path]  # The per-class table described other predictions.


@pytest.mark.parametrize("name", ["net.safetensors", "plot.png", "plot.svg", "plot.pdf"])
def test_export_and_plot_replace_their_own_output(run, tmp_path, name):
    inodes = []
    for _ in range(2):
        (plot if name.startswith("plot") else export).main([run.best, str(tmp_path / name)])
        inodes.append((tmp_path / name).stat().st_ino)
    assert inodes[0] != inodes[1]


def test_a_second_writer_of_one_destination_is_refused(run, data, tmp_path):
    path = tmp_path / "out.jsonl"
    with replacing(path) as partial:
        partial.write_text("first job")
        with pytest.raises(SystemExit, match=r"another job is writing .*out\.jsonl"):
            predict.main([run.best, str(data / "val"), str(path)])
    assert path.read_text() == "first job" and list(tmp_path.iterdir()) == [path]


def test_per_class_results_for_many_classes():
    class_count = 10_000
    labels = torch.arange(class_count).repeat(20)
    values = torch.rand(len(labels), generator=torch.Generator().manual_seed(0))
    scores = {"loss": values, "top1": values, "top5": values, "label": labels}
    start = time.process_time()
    rows = Classification(class_count).per_class(scores, list(map(str, range(class_count))))
    assert time.process_time() - start < 5  # One mask per class takes over 10 s.
    assert {row["samples"] for row in rows} == {20}
    expected = values.numpy().reshape(20, class_count).mean(0)
    np.testing.assert_allclose([row["loss"] for row in rows], expected, rtol=1e-5)
