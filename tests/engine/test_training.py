"""Whole runs in this process, each checked against plain PyTorch."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from runs import assert_same_end, each_device
from tensorboardX.proto.event_pb2 import Event
from torch.testing import assert_close
from toys import Tiny

from headrace.engine.errors import RunError
from headrace.pipelines import ImageLoader
from headrace.tools.train import main

RECORD = "hooks=[{kind: 'toys:Record'}]"


def network_with(weights, **arguments):
    network = Tiny(3, **arguments)
    network.load_state_dict(weights)
    return network


def test_the_loop_equals_a_handwritten_one(make_run):
    run = make_run(
        *(RECORD, "model.args.bn=false", "optimizer.nesterov=true", "optimizer.decay_rule=all"),
        *("task.label_smoothing=0.1", "train.clip_norm=0.2", "schedule.hold=2 steps"),
        "train.accumulate=5",
    )
    run.train()
    seen = run.seen()
    network = network_with(seen[0]["weights"], bn=False)
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, weight_decay=1e-3, nesterov=True)
    for step, batch in enumerate(seen):
        optimizer.param_groups[0]["lr"] = 0.05 * torch.tensor(step / 24 * torch.pi).cos() ** 2
        optimizer.zero_grad()
        F.cross_entropy(network(batch["inputs"]), batch["targets"], label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.2)
        if step >= 2:
            optimizer.step()
    assert len(seen) == 12
    assert_close(run.load()["model"], network.state_dict())


def test_a_run_learns_and_leaves_its_record(make_run, data):
    run = make_run("train.epochs=8", "val.every=0.5 epochs")
    run.train()
    validations = run.lines("val")
    assert [line["step"] for line in validations] == list(range(3, 49, 3))
    best = max(validations, key=lambda line: line["top1"])
    assert best["top1"] > 70 and run.load("best.pt")["step"] == best["step"]
    assert (best["samples"], best["weights"], best["variant"]) == (23, "raw", "default")

    network = network_with(run.load("best.pt")["model"]).eval()
    [(inputs, targets)] = ImageLoader(data / "val", 64, 16, train=False, device="cpu")
    assert best["loss"] == pytest.approx(F.cross_entropy(network(inputs), targets).item(), abs=1e-5)
    assert best["top1"] == pytest.approx(100 * (network(inputs).argmax(1) == targets).sum() / 23)

    assert "2,739 parameters" in (run.folder / "log.txt").read_text()
    [events] = run.folder.glob("events.out.tfevents.*")
    tags, records = set(), events.read_bytes()
    while records:
        end = 12 + int.from_bytes(records[:8], "little")
        tags |= {value.tag for value in Event.FromString(records[12:end]).summary.value}
        records = records[end + 4 :]
    figures = ("loss", "top1", "top5", "lr", "samples_per_second", "data_wait", "prefetched")
    assert {f"train/{name}" for name in figures} | {"val/raw/default/top1"} <= tags


def test_ema_equals_a_hand_computation(make_run):
    # Each step's record holds the parameters before it, but the BN statistics after it.
    run = make_run(RECORD, "ema.decay=0.2", "ema.reference_batch=24")
    run.train()
    states, final = [seen["weights"] for seen in run.seen()], run.load()
    for name, values in {
        "0.weight": [state["0.weight"] for state in [*states, final["model"]]],
        "1.running_var": [torch.ones(8), *(state["1.running_var"] for state in states)],
    }.items():
        average = values[0]
        for n, value in enumerate(values[1:], 1):
            decay = min(0.2**0.5, (1 + n) / (10 + n))
            average = decay * average + (1 - decay) * value
        assert_close(final["ema"][name], average)
    assert final["ema"]["1.num_batches_tracked"] == 12
    assert [line["weights"] for line in run.lines("val")] == ["raw", "ema"] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_calibration_measures_the_training_data_and_changes_nothing_else(make_run, data, ranks):
    plain = make_run("ema.decay=0.9").finish(ranks)
    run = make_run("ema.decay=0.9", "val.calibration_batches=4").finish(ranks)
    saved = run.load()
    for key in ("model", "ema", "optimizer", "ranks"):
        assert_close(saved[key], plain.load()[key], rtol=0, atol=0)

    batches = [inputs for inputs, _ in ImageLoader(data / "train", 12, 16, device="cpu")]
    per_rank = torch.cat(batches[:4]).split(12 // ranks)
    for weights, key in (("raw", "model"), ("ema", "ema")):
        network, scored = network_with(saved[key]).train(), saved["scored"][weights]["default"]
        for layer in (1, 4):
            before = torch.nn.Sequential(*list(network)[:layer])
            values = torch.cat([before(inputs) for inputs in per_rank])
            assert_close(scored[f"{layer}.running_mean"], values.mean((0, 2, 3)))
            assert_close(scored[f"{layer}.running_var"], values.var((0, 2, 3)))


def test_distillation_equals_its_formula(make_run, tmp_path):
    teacher = Tiny(3, width=5).eval()
    teacher[-1].weight.data *= 30
    torch.save(teacher.state_dict(), tmp_path / "teacher.pt")
    run = make_run(
        "distill.teacher={name: 'toys:Tiny', args: {width: 5}}",
        f"distill.teacher.pretrained={tmp_path}/teacher.pt",
        *("distill.weight=0.7", "distill.temperature=3", "run.log_every=1 step", "mix.mixup=1"),
        RECORD,
    )
    run.train()
    for seen, line in zip(run.seen(), run.lines("train"), strict=True):
        logits = network_with(seen["weights"])(seen["inputs"])
        p, q = (teacher(seen["inputs"]) / 3).softmax(1), (logits / 3).softmax(1)
        divergence = (p * (p / q).log()).sum(1).mean()
        hard = -(seen["targets"] * logits.log_softmax(1)).sum(1).mean()
        assert line["loss"] == pytest.approx((0.7 * 9 * divergence + 0.3 * hard).item(), abs=1e-5)


def test_frozen_bn_keeps_its_statistics_and_trains_its_scale(make_run):
    weights = make_run("train.freeze_bn=true").train().network.state_dict()
    assert torch.equal(weights["1.running_var"], torch.ones(8))
    assert not torch.equal(weights["1.weight"], torch.ones(8))


def test_stages_fraction_and_extra_epochs(make_run):
    run = make_run(
        "data.stages=[{size: 8, until: 2 steps}, {size: [10, 12], until: 1.5 epochs}]",
        *("data.fraction=0.5", "train.extra_epochs=1", RECORD),
    )
    run.train()
    sizes = [tuple(seen["inputs"].shape[2:]) for seen in run.seen()]
    assert sizes == [(8, 8)] * 2 + [(10, 12)] * 3 + [(16, 16)] * 4
    rates = [seen["lr"] for seen in run.seen()]
    assert rates[4] > rates[5] == rates[8]


def test_plateau_follows_the_validation_loss(make_run):
    run = make_run(
        *("schedule={name: plateau, patience: 0, gamma: 0.5}", "schedule.hold=9 epochs"),
        *("model.args.bn=false", "train.epochs=4", "run.log_every=1 epoch"),
    )
    run.train()
    assert [line["lr"] for line in run.lines("train")] == [0.05, 0.05, 0.025, 0.0125]


@each_device
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32(make_run, precision, device):
    exact, rounded = (
        make_run(f"run.device={device}", f"train.precision={each}") for each in ("fp32", precision)
    )
    exact.train(), rounded.train()
    ours, theirs = (run.load()["model"]["0.weight"] for run in (rounded, exact))
    assert 0 < (ours - theirs).abs().max() < 0.05
    assert bool(rounded.load()["scaler"]) == (precision == "fp16")


def test_the_layout_changes_only_the_rounding_even_in_very_narrow_networks(make_run):
    # In processes of their own: without care, torch's CPU kernels crash on these shortcuts.
    keys = ("model={name: resnet8, args: {width: 2}}", "optimizer.lr=1e-3")
    last, first = (
        make_run(*keys, f"train.channels_last={flag}").finish(1).load()["model"]
        for flag in (True, False)
    )
    assert_close(last, first, rtol=0, atol=1e-3)
    assert [weights["stem.0.weight"].is_contiguous() for weights in (last, first)] == [False, True]


def test_the_seed_decides_the_run(make_run):
    runs = [make_run(f"run.seed={seed}", "model.args.dropout=0.3") for seed in (1, 1, 2)]
    for run in runs:
        run.train()
    assert_same_end(runs[0], runs[1])
    assert runs[0].lines("val") != runs[2].lines("val")


def test_training_in_another_thread_gives_the_same_run(make_run):
    threaded, reference = make_run("train.epochs=1"), make_run("train.epochs=1")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(threaded.train).result()
    reference.train()
    assert_same_end(threaded, reference)


def test_the_deterministic_switch_reaches_torch(make_run):
    try:
        make_run("run.deterministic=true").train()
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_method_compiles_into_one_graph_per_size(make_run):
    keys = ("ema.decay=0.9", "mix.mixup=1", "data.stages=[{size: 12, until: 3 steps}]")
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled, eager = make_run(*keys, "train.compile=true"), make_run(*keys)
    with torch.compiler.set_stance(force_backend=count):
        compiled.train()
    eager.train()
    assert len(graphs) == 2
    assert_same_end(compiled, eager)


def test_steps_between_log_lines_read_nothing_back(make_run, monkeypatch):
    reads = []

    def counted(read):
        return lambda tensor: reads.append(read) or read(tensor)

    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    counts = []
    for epochs in (1, 3):
        reads.clear()
        make_run(
            *(f"train.epochs={epochs}", "run.log_every=9 epochs", "val.every=9 epochs"),
            *("ema.decay=0.9", "mix={mixup: 1, cutmix: 1}", "train.clip_norm=1"),
        ).train()
        counts.append(len(reads))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=null", "data.train is not set"),
        ("data.val=null", "data.val is not set"),
        ("data.val=/no/such/place", "/no/such/place"),
        ("train.epoch=3", "did you mean train.epochs?"),
        ("train.epochs", "expected key=value"),
        ("task.label_smothing=0.1", "did you mean task.label_smoothing?"),
        ("task.kind=clasification", "did you mean classification?"),
        ("model.name=resnet19", "model.name: neither Headrace nor timm has resnet19"),
        ("model.args.widht=3", "widht"),
        ("model.args.checkpoint_path=x", "model.args: checkpoint_path is refused"),
        ("model.num_classes=2", "c_blue"),
        ("model.pretrained=/no/weights.pt", "/no/weights.pt: no such file"),
        ("data.batch_size=73", "has 72 samples, fewer than one batch of 73"),
        ("data.size=4", "cannot take 3×4×4 inputs"),
        ("train.accumulate=13", "train.accumulate"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_folder_free(make_run, override, message):
    run = make_run()
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}.*$"):
        main(run.argv(override))
    assert list(run.folder.glob("[!.]*")) == []


def test_one_training_class_is_refused(make_run, data, tmp_path):
    shutil.copytree(min((data / "train").iterdir()), tmp_path / "one" / "images")
    with pytest.raises(RunError, match=r"every sample in .*one is of the class 'images'"):
        make_run(
            f"data.train={tmp_path / 'one'}", "data.batch_size=2", "model.num_classes=3"
        ).train()


def test_bad_samples_are_named(make_run, data, tmp_path):
    (tmp_path / "broken.jpg").write_bytes((data / "val/a_red/0.jpg").read_bytes()[:700])
    for name, label in (("broken.jpg", 0), (data / "val/a_red/3.jpg", 7)):
        (tmp_path / "list.txt").write_text(f"{data}/val/a_red/0.jpg 0\n{name} {label}\n")
        with pytest.raises(SystemExit, match=f"^error: .*{name}"):
            main(make_run(f"data.val={tmp_path}/list.txt").argv())


@pytest.mark.parametrize(("what", "step"), [("loss", 8), ("weights", 11)])
def test_a_non_finite_run_stops_and_keeps_its_checkpoints(make_run, what, step):
    run = make_run(f"hooks=[{{kind: 'toys:Poison', step: {step}, what: {what}}}]")
    with pytest.raises(RunError, match=f"the {what} became non-finite between steps {step} and"):
        run.train("run.save_every=1 step")
    assert run.load()["step"] == step
    assert all(tensor.isfinite().all() for tensor in run.load()["model"].values())


def test_a_lone_sample_on_a_one_pixel_map_gets_one_line(make_run):
    run = make_run("data.size=7", "train.accumulate=12")
    with pytest.raises(SystemExit, match=r"^error: data\.batch_size: a pass has one sample"):
        main(run.argv())
    assert run.train("train.accumulate=6", "train.epochs=1").step == 6
