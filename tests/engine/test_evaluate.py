import shutil

import pytest
import torch
from toys import Tiny

from headrace.engine.config import load_config
from headrace.engine.errors import RunError
from headrace.engine.evaluate import _overlay
from headrace.engine.recipes import overridden_keys
from headrace.pipelines import DataError


def figures(lines):
    return [[line[key] for key in ("weights", "step", "samples", "top1", "loss")] for line in lines]


@pytest.fixture
def run(make_run):
    run = make_run("ema.decay=0.9", "val.calibration_batches=2")
    run.train("data.size=20", "train.epochs=3")
    return run


def test_best_pt_reproduces_its_score_without_training_data(run, make_run):
    logged = [line for line in run.lines("val") if line["step"] == run.load("best.pt")["step"]]
    assert figures(run.evaluate("data.train=/gone")) == figures(logged)
    elsewhere = make_run(f"model.pretrained={run.folder}/best.pt", "data.train=null")
    assert figures(elsewhere.evaluate()) == figures(elsewhere.lines()) == figures(logged)
    assert figures(run.evaluate("data.size=12")) != figures(logged)


def test_data_val_defaults_to_the_validation_set_of_the_run(make_run, data, tmp_path):
    run, directory = make_run("train.epochs=1"), shutil.copytree(data / "val", tmp_path / "val")
    run.train(f"data.val={directory}")
    logged = run.lines("val")
    lines = run.evaluate("data.val=null")
    assert (figures(lines), lines[0]["data"]) == (figures(logged), str(directory))
    shutil.copy(directory / "b_green/1.jpg", directory / "a_red/0.jpg")
    with pytest.raises(RunError, match=r"data\.val: .* other sample content"):
        run.evaluate("data.val=null")


def test_a_fine_tuned_run_is_scored_without_repeating_its_model_keys(run, make_run):
    tuned = make_run(f"model.pretrained={run.folder}/best.pt")
    tuned.train("model.num_classes=3", "train.epochs=1")
    logged = tuned.lines("val")
    assert figures(tuned.evaluate()) == figures(logged)
    assert tuned.evaluate(f"model.pretrained={run.folder}/last.pt")[0]["step"] == 18


def test_a_nested_key_leaves_the_checkpoint_s_keys_beside_it():
    began = ["task={kind: 'my:Task', weights: {a: 1, b: 2}}", "data.crop.area=[0.5, 1]"]
    keys = ["task={kind: 'my:Task', weights: {a: 3}}", "data.crop.ratio=[1, 2]"]
    saved, given = (load_config("imagenet/resnet18", ["task=null", *k]) for k in (began, keys))
    task = _overlay(saved.task, given.task, "task", overridden_keys(keys))
    crop = _overlay(saved.data, given.data, "data", overridden_keys(keys)).crop
    assert task.weights == {"a": 3, "b": 2}
    assert (crop.area, crop.ratio) == ((0.5, 1), (1, 2))


def test_its_lines_survive_a_resume(run):
    added = run.evaluate()
    run.train("data.size=20", "train.epochs=4")
    assert [line for line in run.lines() if "evaluated" in line] == added
    assert [line["step"] for line in run.lines("train")] == list(range(2, 25, 2))


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 4), (3, 7), (3, 90)])
def test_each_sample_counts_once_on_any_number_of_ranks(run, ranks, batch_size):
    expected = figures(run.evaluate())
    run.finish(ranks, "--evaluate", f"data.val_batch_size={batch_size}")
    assert figures(run.lines()[-2:]) == [pytest.approx(line, abs=1e-5) for line in expected]


def test_a_subset_of_the_classes_keeps_their_numbers(run, data, tmp_path):
    for name in ("0.jpg", "2.jpg"):
        [source] = (data / "val").glob(f"*/{name}")
        (tmp_path / "few" / source.parent.name).mkdir(parents=True)
        shutil.copy(source, tmp_path / "few" / source.parent.name)
    (tmp_path / "few.txt").write_text("few/a_red/0.jpg 0\nfew/c_blue/2.jpg 2\n")
    expected = figures(run.evaluate(f"data.val={tmp_path}/few.txt"))
    run.finish(3, "--evaluate", f"data.val={tmp_path}/few")
    assert figures(run.lines()[-2:]) == [pytest.approx(line, abs=1e-5) for line in expected]

    (tmp_path / "few/c_blue").rename(tmp_path / "few/mauve")
    with pytest.raises(DataError, match="mauve"):
        run.evaluate(f"data.val={tmp_path}/few")


def test_foreign_weights_are_scored_whole_or_refused(run, make_run, tmp_path):
    torch.save({"state_dict": run.load()["scored"]["raw"]["default"]}, tmp_path / "plain.pth")
    other = make_run(f"model.pretrained={tmp_path}/plain.pth", "data.train=null", "data.size=20")
    assert other.evaluate()[0]["loss"] == run.lines("val")[-2]["loss"]
    torch.save(Tiny(5).state_dict(), tmp_path / "plain.pth")
    with pytest.raises(RunError, match="no head for these 3 classes"):
        other.evaluate()


def test_random_weights_are_never_scored(make_run):
    with pytest.raises(RunError, match="nothing to evaluate"):
        make_run().evaluate()
