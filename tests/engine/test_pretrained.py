"""Pretrained weights bring their own network, preprocessing, class names and BN statistics."""

import json
import shutil
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from runs import Run
from safetensors.torch import load_file, save_file
from timm.data import ImageNetInfo
from timm.models._hub import save_for_hf
from torch.testing import assert_close
from toys import AuxiliaryHead, Tiny

from headrace.engine.config import load_config
from headrace.engine.data import Labels
from headrace.engine.distributed import World
from headrace.engine.errors import RunError
from headrace.engine.export import export
from headrace.engine.networks import ModelConfig
from headrace.engine.pretrained import resolve_recipe
from headrace.engine.trained import Trained
from headrace.pipelines import IMAGENET_MEAN, IMAGENET_STD, DataError, ImageLoader

CPU = World(torch.device("cpu"))
MEAN, STD = (0.1, 0.2, 0.3), (0.9, 0.6, 0.7)
CLASS_NAMES = ["a_red", "b_green", "c_blue"]
RECORD = "hooks=[{kind: 'toys:Record'}]"
SHORT = ("train.epochs=0.4", "data.workers=0")


@pytest.fixture(scope="module")
def source_run(data, tmp_path_factory):
    """A run with its own network, size and normalization, and its export."""
    overrides = [f"data.mean={list(MEAN)}", f"data.std={list(STD)}", "data.size=20"]
    overrides += ["model={name: resnet8, args: {width: 4}}", "val.calibration_batches=2"]
    run = Run(data / "recipe.yaml", tmp_path_factory.mktemp("source"), overrides)
    run.train("train.epochs=6", "val.every=6 epochs", "data.workers=0")
    export(run.folder / "best.pt", run.folder / "net.safetensors")
    # What the run would have saved had it stopped before this validation.
    torch.save(run.load() | {"scored": None}, run.folder / "uncalibrated.pt")
    return run


@pytest.fixture(params=["best.pt", "net.safetensors"])
def weights_path(request, source_run):
    return source_run.folder / request.param


@pytest.fixture
def timm_model(tmp_path):
    """A timm directory whose outputs are the data's classes in reverse order."""
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    network.pretrained_cfg |= {"mean": MEAN, "std": STD, "num_classes": 3}
    config = {"label_names": CLASS_NAMES[::-1]}
    save_for_hf(network, tmp_path / "timm", model_config=config, safe_serialization=True)
    return network, tmp_path / "timm"


def copy_classes(source, destination, names):
    """Copy the class directories that `names` maps to new names."""
    for old, new in names.items():
        shutil.copytree(source / old, destination / new)
    return destination


def renormalize(inputs):
    """Convert from ImageNet's statistics to MEAN and STD, by way of the pixels."""
    old_mean, old_std, mean, std = (
        torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD, MEAN, STD)
    )
    return (inputs * old_std + old_mean - mean) / std


def test_evaluation_reproduces_the_logged_score(source_run, weights_path, make_run, data, tmp_path):
    run = make_run(f"model.pretrained={weights_path}", "data.workers=0")
    assert run.evaluate()[0]["loss"] == source_run.lines("val")[-1]["loss"]
    names = dict(zip(CLASS_NAMES, ["b_green", "c_blue", "d_other"], strict=True))
    with pytest.raises(DataError, match="d_other"):
        run.evaluate(f"data.val={copy_classes(data / 'val', tmp_path / 'shifted', names)}")


def test_fine_tuning_takes_unset_keys_and_resumes_without_the_file(
    weights_path, make_run, tmp_path
):
    path = shutil.copy(weights_path, tmp_path)
    run = make_run(f"model.pretrained={path}", "model.name=null", *SHORT)
    state = run.train()
    assert (state.feed.loader.mean, state.feed.loader.std) == (MEAN, STD)
    assert (state.config.model.name, state.config.data.size) == ("resnet8", 16)
    (tmp_path / weights_path.name).unlink()
    assert run.train("train.epochs=0.5").feed.loader.mean == MEAN


def test_every_rank_takes_the_statistics(source_run, make_run):
    overrides = [f"model.pretrained={source_run.folder}/best.pt", "model.name=null", RECORD, *SHORT]
    one_rank, two_ranks = make_run(*overrides), make_run(*overrides).finish(2)
    one_rank.train()
    assert_close(*(torch.cat([s["inputs"] for s in run.seen()]) for run in (one_rank, two_ranks)))


def test_run_that_began_with_other_statistics_resumes_with_them(weights_path, make_run):
    run = make_run(f"model.pretrained={weights_path}", "model.name=null", *SHORT)
    statistics = f"data.mean={list(IMAGENET_MEAN)}", f"data.std={list(IMAGENET_STD)}"
    with pytest.raises(RunError, match=r"data\.mean=.*\[0.1, 0.2, 0.3\].*train\.freeze_bn"):
        run.train(*statistics, "train.freeze_bn=true")
    run.train(*statistics)
    assert run.train("train.epochs=0.5").feed.loader.mean == IMAGENET_MEAN


def test_int8_keeps_the_network_and_classes(source_run, weights_path, data, tmp_path):
    calibration = copy_classes(data / "train", tmp_path / "few", {"c_blue": "c_blue"})
    overrides = [f"data.train={calibration}", f"data.val={data}/val", "data.workers=0"]
    overrides += [f"model.pretrained={weights_path}", "run.device=cpu", "data.batch_size=12"]
    run = Run("imagenet/int8", tmp_path / "int8", overrides)
    run.train()
    assert run.load()["classes"] == CLASS_NAMES
    assert torch.equal(
        run.load()["model"]["head.weight"], source_run.load()["model"]["head.weight"]
    )
    expected = source_run.lines("val")[-1]["loss"]
    assert run.lines("val")[-1]["loss"] == pytest.approx(expected, abs=0.05)
    assert run.train("train.epochs=2").step == 4


def test_int8_keeps_the_head_of_a_file_without_metadata(data, tmp_path):
    torch.save(Tiny(7).state_dict(), tmp_path / "plain.pth")
    (tmp_path / "list.txt").write_text(f"{data}/val/a_red/0.jpg 2\n")
    overrides = ["model.name=toys:Tiny", f"model.pretrained={tmp_path}/plain.pth"]
    config = load_config("imagenet/int8", [*overrides, f"data.train={tmp_path}/list.txt"])
    assert resolve_recipe(config, CPU).config.model.num_classes == 7
    with pytest.raises(RunError, match="no head for these 3 classes"):
        resolve_recipe(load_config("imagenet/int8", [*overrides, f"data.train={data}/val"]), CPU)


def test_imagenet_weights_number_a_subset_of_wordnet_ids(data, tmp_path):
    directory = copy_classes(data / "val", tmp_path / "subset", {"a_red": "n02102040"})
    config = load_config("imagenet/int8", [f"data.train={directory}", f"run.dir={tmp_path}/run"])
    config, class_names = resolve_recipe(config, CPU)
    assert (config.model.num_classes, class_names) == (1000, ImageNetInfo().label_names())
    assert class_names.index("n02102040") == 217  # English springer


@pytest.mark.parametrize(
    ("recipe", "override", "expected"),
    [
        ("flowers/finetune", "model.name=test_resnet.r160_in1k", (0.5, 0.5, 0.5)),
        ("cityscapes/segmentation", "model.args.backbone=test_resnet", (0.5, 0.5, 0.5)),
        ("kinetics400/tam", "model.args.backbone=test_resnet", (0.5, 0.5, 0.5)),
        ("ucf101/tsn_flow", "train.freeze_bn=true", (0.5,)),
    ],
)
def test_published_weights_and_backbones_set_the_mean(recipe, override, expected, tmp_path):
    config = load_config(recipe, [override, "model.pretrained=true", f"run.dir={tmp_path}"])
    assert resolve_recipe(config, CPU).config.data.mean == expected


@pytest.mark.parametrize("name", ["best.pt", "net.safetensors", "uncalibrated.pt"])
def test_teacher_has_its_own_normalization_and_bn_statistics(source_run, make_run, name):
    run = make_run(f"distill.teacher.pretrained={source_run.folder / name}", RECORD, *SHORT)
    run.train()
    teacher = Trained(source_run.folder / "best.pt").network("raw", "default")
    for seen in run.seen():
        assert_close(seen["teacher"], teacher(renormalize(seen["inputs"])), atol=1e-4, rtol=1e-4)


def test_teacher_outputs_follow_the_student_class_order(timm_model, make_run, data, tmp_path):
    network, directory = timm_model
    run = make_run(f"distill.teacher={{name: 'local-dir:{directory}', pretrained: true}}", *SHORT)
    other = copy_classes(
        data / "val", tmp_path / "other", dict(zip(CLASS_NAMES, "xyz", strict=True))
    )
    with pytest.raises(RunError, match=r"distill\.teacher.*'x' is not one of its 3 classes"):
        run.train(f"data.train={other}", f"data.val={other}")
    run.train(RECORD)
    for seen in run.seen():
        assert_close(seen["teacher"], network(renormalize(seen["inputs"])).flip(1))


@pytest.mark.parametrize("name", ["best.pt", "uncalibrated.pt"])
def test_a_replaced_teacher_is_refused_on_resume(source_run, make_run, tmp_path, name):
    path, teacher = tmp_path / "teacher.pt", source_run.load(name)
    torch.save(teacher, path)
    run = make_run(f"distill.teacher.pretrained={path}", *SHORT)
    run.train()
    torch.save(teacher | {"metric_lines": 0}, path)  # Other bytes, but the same weights.
    run.train()
    weights = teacher["scored"]["raw"]["default"] if teacher["scored"] else teacher["model"]
    next(iter(weights.values())).neg_()
    torch.save(teacher, path)
    with pytest.raises(RunError, match=r"teacher\.pt has changed since the run began"):
        run.train()
    torch.save(run.load() | {"hooks": {"teach": {}}}, run.folder / "last.pt")  # As release 0.1.
    run.train()


def test_ranks_with_different_teachers_are_refused(source_run, make_run):
    run = make_run(f"distill.teacher.pretrained={source_run.folder / 'best.pt'}", *SHORT)
    teach = run.train().hooks["teach"]
    world = SimpleNamespace(rank=1, from_leader=lambda _: "the fingerprint of rank 0")
    with pytest.raises(RunError, match=r"best\.pt on rank 1 differs"):
        teach.check(SimpleNamespace(world=world))


def test_export_calibrates_a_checkpoint_saved_between_validations(source_run, make_run, tmp_path):
    path, destination = source_run.folder / "uncalibrated.pt", tmp_path / "net.safetensors"
    with pytest.raises(RunError, match=r"uncalibrated\.pt lacks the BN statistics.*data\.train"):
        export(path, destination, overrides=[f"data.train={tmp_path}/missing"])
    export(path, destination, overrides=["data.workers=0"])
    assert_close(load_file(destination), source_run.load()["scored"]["raw"]["default"])
    with pytest.raises(RunError, match=r"uncalibrated\.pt has no calibrated BN"):
        make_run(f"model.pretrained={path}", "train.freeze_bn=true").train()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=local-dir:{}", "model.pretrained=true"],
        ["model.pretrained={}/model.safetensors"],
    ],
)
def test_timm_directory_is_scored_with_its_metadata(timm_model, make_run, data, overrides):
    network, directory = timm_model
    options = {"train": False, "mean": MEAN, "std": STD, "device": "cpu", "workers": 0}
    [(inputs, targets)] = ImageLoader(data / "val", 23, 16, **options)
    [line] = make_run(*SHORT, *(override.format(directory) for override in overrides)).evaluate()
    assert line["loss"] == pytest.approx(F.cross_entropy(network(inputs), 2 - targets).item())


def test_run_from_a_timm_directory_does_not_need_it_again(timm_model, make_run, tmp_path):
    network, directory = timm_model
    run = make_run(f"model.name=local-dir:{directory}", "model.pretrained=true", RECORD, *SHORT)
    assert run.train().feed.loader.mean == MEAN
    assert_close(run.seen()[0]["weights"]["conv1.0.weight"], network.conv1[0].weight)
    shutil.rmtree(directory)
    run.train("train.epochs=0.5")
    assert run.evaluate()[0]["evaluated"].endswith("best.pt")
    with pytest.raises(RunError, match=f"local-dir:{directory}: cannot read"):
        run.train(f"run.dir={tmp_path}/new")


def test_hub_model_loads_with_its_metadata(timm_model, make_run, monkeypatch):
    network, directory = timm_model
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *_, filename, **__: str(directory / filename)
    )
    monkeypatch.setattr("timm.models._hub.download_from_hf", lambda _, name, **__: directory / name)
    run = make_run("model.name=hf-hub:owner/repository", "model.pretrained=true", RECORD, *SHORT)
    assert run.train().feed.loader.mean == MEAN
    assert_close(run.seen()[0]["weights"]["conv1.0.weight"], network.conv1[0].weight)


def test_checkpoint_cannot_name_a_timm_location(source_run, tmp_path):
    saved = source_run.load()
    saved["config"]["model"]["name"] = f"local-dir:{tmp_path}"
    torch.save(saved, tmp_path / "edited.pt")
    with pytest.raises(RunError, match="must be a network's name"):
        Trained(tmp_path / "edited.pt")


def test_malformed_export_metadata_names_the_file(make_run, tmp_path):
    header = dict.fromkeys(("classes", "preprocessing", "model"), json.dumps([]))
    save_file(Tiny(3).state_dict(), tmp_path / "bad.safetensors", header)
    with pytest.raises(RunError, match=r"bad\.safetensors: cannot read the metadata"):
        make_run(f"model.pretrained={tmp_path}/bad.safetensors").train()


def test_auxiliary_head_is_replaced_with_the_main_head(tmp_path):
    weights = AuxiliaryHead(5).state_dict()
    torch.save(weights, tmp_path / "five.pth")
    model = ModelConfig(name="toys:AuxiliaryHead", pretrained=str(tmp_path / "five.pth"))
    assert_close(model.for_training(Labels(3)).body[0].weight, weights["body.0.weight"])
