import json
import logging
import time

import pytest

from headrace.engine.hooks import waiting
from headrace.pipelines.reader import ImageReader


@pytest.mark.parametrize("slow", [True, False])
def test_training_says_once_that_it_waits_for_data(make_run, monkeypatch, caplog, slow):
    caplog.set_level(logging.INFO, "headrace")
    monkeypatch.setattr(waiting, "_MIN_SECONDS", 0)
    monkeypatch.setattr(waiting, "_MIN_STEPS", 5)
    if slow:
        read = ImageReader.read
        monkeypatch.setattr(ImageReader, "read", lambda *a: time.sleep(0.01) or read(*a))
    else:
        monkeypatch.setattr("torch.optim.Optimizer.zero_grad", lambda _: time.sleep(0.1))
    run = make_run("data.cache=false", "val.every=9 epochs", "data.workers=2")
    run.train()
    assert (run.folder / "log.txt").read_text().count("Training waits for data") == slow


def test_a_trace_holds_the_steps_that_were_asked_for(make_run):
    run = make_run("run.profile=3")
    run.train()
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") != "gpu_user_annotation"]
    assert names.count("wait for data") == 3 and "aten::convolution" in names
    run.train("run.profile=0", "train.epochs=3")  # A resume may leave it out.
