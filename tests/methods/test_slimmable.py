import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from method_toys import SLIMMABLE, UNIVERSAL
from runs import state_without_data
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from headrace.engine.batch import Batch
from headrace.engine.errors import RunError
from headrace.engine.export import export
from headrace.engine.frontier import plot
from headrace.engine.methods import Slimmable, UniversallySlimmable
from headrace.engine.objective import Objective
from headrace.engine.tasks import Classification
from headrace.engine.trained import Trained
from headrace.models import NETWORKS
from headrace.models.scalable_networks import MobileNetV1, MobileNetV2, ResNet
from headrace.models.slimmable import extract_width, make_slimmable

WIDTHS = (1.0, 0.75, 0.5, 0.25)


def tiny(kind, seed=0, **options):
    torch.manual_seed(seed)
    network = ResNet(3, blocks=(2, 1), bottleneck=False, channels=8, stem_kernel=3)
    return kind(network, Objective(Classification(3)), widths=WIDTHS, **options)


def load_exported(path):
    with safe_open(path, "pt") as file:
        model = json.loads(file.metadata()["model"])
    network = NETWORKS[model["name"]](num_classes=3, **model["args"])
    network.load_state_dict(load_file(path))
    return network.eval()


@pytest.mark.parametrize(
    "make",
    [lambda: MobileNetV1(3, 0.5), lambda: MobileNetV2(3, 0.5), lambda: ResNet(3, 0.5, 0, (2, 1))],
)
def test_any_mix_of_widths_computes_what_its_plain_network_does(make):
    torch.manual_seed(0)
    network, x, draw = make(), torch.randn(4, 3, 40, 40), random.Random(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    switch = make_slimmable(network)
    for _ in range(3):
        widths = [draw.uniform(0.05, 0.5) for _ in network.groups]
        switch.position, switch.channels = -1, network.channels_at(widths)
        plain = extract_width(network, widths)
        assert_close(network(x), plain(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("distill", [0, 0.3, 1])
def test_a_step_sums_the_gradients_of_its_plain_networks(distill):
    method = tiny(UniversallySlimmable, distill=distill, sampling="nonuniform")
    batch, carry, soft = Batch(torch.randn(6, 3, 16, 16), torch.arange(6) % 3), None, None
    expected = {name: torch.zeros_like(p) for name, p in method.network.named_parameters()}
    for part in method.plan(5):
        loss, _, carry = method(batch, part, carry)
        loss.backward()
        plain = extract_width(method.network, part.width)
        logits = plain(batch.inputs)
        F.cross_entropy(logits, batch.targets if soft is None else soft).backward()
        if soft is None:
            soft = distill * logits.detach().softmax(1) + (1 - distill) * F.one_hot(batch.targets)
        for name, parameter in plain.named_parameters():
            expected[name][tuple(map(slice, parameter.shape))] += parameter.grad
    assert_close({name: p.grad for name, p in method.network.named_parameters()}, expected)


def test_a_width_touches_only_its_own_batch_norms():
    method = tiny(Slimmable)
    method(Batch(torch.randn(6, 3, 16, 16), torch.arange(6) % 3), method.plan(0)[2], None)
    norms = method.network.layers[0][1]
    assert [norm.num_features for norm in norms] == [8, 6, 4, 2]
    assert [int(norm.num_batches_tracked) for norm in norms] == [0, 0, 1, 0]


def test_the_sandwich_is_a_function_of_the_seed_and_the_step():
    method = tiny(UniversallySlimmable, passes=3)
    plans = [[part.width for part in method.plan(step)] for step in range(400)]
    assert {tuple(plan[:2]) for plan in plans} == {(1.0, 0.25)}
    assert np.histogram([plan[2] for plan in plans], 3, (0.25, 1))[0] == pytest.approx(133, abs=30)
    assert tiny(UniversallySlimmable, passes=3).plan(7) == method.plan(7)
    assert tiny(UniversallySlimmable, 1, passes=3).plan(7) != method.plan(7)
    listed = tiny(UniversallySlimmable, passes=3, sampling="listed")
    assert Counter(listed.plan(step)[2].width for step in range(20)).keys() == {0.75, 0.5}


@pytest.mark.parametrize(("sampling", "tunes"), [("uniform", False), ("listed", True)])
def test_cudnn_is_not_tuned_for_random_widths(make_run, monkeypatch, sampling, tunes):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    config = make_run(*UNIVERSAL, f"method={{sampling: {sampling}, passes: 3}}").config()
    state_without_data(config, "cpu", None)
    assert torch.backends.cudnn.benchmark == tunes


def test_an_exported_width_gives_the_supernets_logits(make_run, tmp_path):
    run, x = make_run(*SLIMMABLE, "train.epochs=1"), torch.randn(5, 3, 16, 16)
    method = run.train().method.eval()
    assert [line["variant"] for line in run.lines("val")] == ["1.0", "0.5", "0.25"] * 2
    for part in method.plan(0):
        export(run.folder / "last.pt", tmp_path / "x.safetensors", f"{part.width:g}", "raw")
        method.switch.position, method.switch.channels = part.position, part.channels
        assert_close(load_exported(tmp_path / "x.safetensors")(x), method.network(x))
    with pytest.raises(RunError, match=r"no 0\.6 network, only 1\.0, 0\.5, 0\.25"):
        export(run.folder / "last.pt", tmp_path / "x.safetensors", "0.6")


def test_any_width_is_calibrated_exported_and_plotted_afterwards(make_run, tmp_path):
    # Evaluating a width does not change the training, so the second run knows the answer.
    run = make_run(*UNIVERSAL, "train.epochs=1")
    knowing = make_run(*run.overrides[1:], "method.widths=[1.0, 0.7, 0.25]")
    run.train(), knowing.train()
    last, dest = run.folder / "last.pt", tmp_path / "x.safetensors"
    export(last, dest, "0.7", "ema")
    expected = knowing.load()["scored"]["ema"]["0.7"]
    assert_close(load_exported(dest).state_dict(), expected)

    plot(last, tmp_path / "x.jsonl", ["0.7", "0.25"], "ema")
    rows = [json.loads(line) for line in (tmp_path / "x.jsonl").read_text().splitlines()]
    logged = {line["variant"]: line["loss"] for line in knowing.lines("val")}
    assert [row["loss"] for row in rows] == pytest.approx([logged["0.25"], logged["0.7"]])
    assert rows[0]["macs"] < rows[1]["macs"]
    plot(last, tmp_path / "x.svg")
    assert "million MACs" in (tmp_path / "x.svg").read_text()

    export(last, dest, ",".join(["0.5", "1"] * 3 + ["0.25"]))
    assert load_exported(dest).width == [0.5, 1] * 3 + [0.25]
    for variant, message in [("0.1", "from width 0.25"), ("wide", "a width"), ("1,1", "or 7")]:
        with pytest.raises(RunError, match=message):
            Trained(last).choose(None, variant)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model={name: resnet8, args: null}"], "model.name"),
        (["method.widths=[1, 0.5, 0.5]"], "listed twice"),
        (["method.widths=[1.5, 1]"], "model.args.width"),
        (["method.sampling=listed"], "method.passes"),
        (["val.calibration_batches=0"], "val.calibration_batches"),
        (["distributed.sync_bn=true"], "distributed.sync_bn"),
        (["train.compile=true", "train.cuda_graphs=true"], "train.cuda_graphs"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_anything_is_written(make_run, keys, message):
    run = make_run(*UNIVERSAL, *keys)
    with pytest.raises(RunError, match=message):
        run.train()
    assert not (run.folder / "config.yaml").exists()
