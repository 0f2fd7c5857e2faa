import re
import sys
from pathlib import Path

import pytest
import torch
from runs import Run, assert_same_end

from headrace.engine.errors import RunError
from headrace.engine.trained import Trained
from headrace.tools import export, train


def test_a_method_with_variants_is_logged_and_evaluated_per_variant(make_run):
    run = make_run("model.name=toys:TwoHeads", "method.kind=toys:BothHeads", "train.epochs=1")
    run.train()
    assert {"loss/big", "loss/small"} <= run.lines("train")[0].keys()
    logged = {line["variant"]: line["loss"] for line in run.lines("val")}
    assert logged["big"] != logged["small"]
    assert {line["variant"]: line["loss"] for line in run.evaluate()} == logged


def test_the_worked_example_in_the_docs_runs(data, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    example = page.partition("### A worked example")[2].partition("\n## ")[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", example, re.DOTALL):
        Path(name).write_text(text)
    [command] = re.findall(r"^headrace train (.*)", example, re.MULTILINE)
    tiny = (f"data.train={data}/train", f"data.val={data}/val", "data.workers=0", "run.device=cpu")
    train.main([*command.split(), *tiny, "data.batch_size=12", "train.epochs=1"])
    [line] = Run("two_sizes.yaml", tmp_path / "runs/two_sizes", []).lines("train")
    assert line["step"] == 6 and line["gap"] > 0 and "top1" in line


def test_a_task_brings_its_own_options_and_figures(make_run):
    run = make_run("task={kind: 'toys:Regression', scale: 1e-1}")
    state = run.train()
    assert state.task.scale == 0.1
    assert [v["score"] for v in state.history] == [v["closeness"] for v in run.lines("val")]
    with pytest.raises(RunError, match="Regression does not support mixup"):
        make_run("task.kind=toys:Regression", "mix.mixup=1").train()


def test_a_monitor_that_is_no_figure_is_named(make_run, monkeypatch):
    monkeypatch.setattr("toys.Regression.monitor", "accuracy")
    with pytest.raises(RunError, match=r"accuracy, is none of .*closeness"):
        make_run("task.kind=toys:Regression", "train.epochs=0.2").train()


def test_a_hook_can_reshape_the_network_mid_run(make_run):
    keys = ("hooks=[{kind: 'toys:Narrow'}]", "ema.decay=0.9", "schedule.name=constant")
    run = make_run(*keys).finish(2, "train.epochs=1").finish(2)
    assert_same_end(run, make_run(*keys).finish(2))
    assert Trained(run.folder / "best.pt").network("ema", "default")[0].out_channels == 4


def test_files_cannot_cause_an_import(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "stranger.py").write_text("from toys import Tiny\n")
    run = make_run()
    run.train()
    saved = run.load()
    saved["config"]["model"]["name"] = "stranger:Tiny"
    torch.save(saved, "foreign.pt")
    with pytest.raises(SystemExit, match="add --import stranger"):
        export.main(["foreign.pt", "out.safetensors"])
    with pytest.raises(SystemExit, match="add --import stranger"):
        train.main(make_run("hooks=[{kind: 'stranger:Hook'}]").argv())
    assert "stranger" not in sys.modules
    export.main(["foreign.pt", "out.safetensors", "--import", "stranger"])
    assert (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("override", ["model.name=toys:Path", "task.kind=toys:_strike_once"])
def test_only_subclasses_are_called(make_run, override):
    with pytest.raises(RunError, match="toys has no subclass of"):
        make_run(override).train()
