import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.engine.config import Config, differences, load_config
from headrace.engine.errors import RunError
from headrace.engine.recipes import dump_recipe, shipped_recipes
from headrace.engine.section import _keys
from headrace.pipelines import PadCrop, RandomResizedCrop


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(path), overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_editors_save_it(load, encoding):
    text = "run:\n  dir: 2024\ndata:\n  train: no\n  val: données\noptimizer:\n  lr: 1e-4\n"
    config = load(text.replace("\n", "\r\n").encode(encoding))
    assert (config.run.dir, config.data.train, config.data.val) == ("2024", "no", "données")
    assert config.optimizer.lr == 1e-4


def test_paths_in_overrides_stay_text(load):
    for path in ("007", "1e5", "off", "a: b #1", "2024-01-02", "x=y", "*.txt"):
        assert load("", f"data.train={path}").data.train == path
    assert load("", "data.train=~/x").data.train == str(Path.home() / "x")


def test_free_arguments_get_natural_types(load):
    args = load(
        "model: {args: {a: 1e-3, b: 7, c: true, d: no, e: '5', f: [1, x], g: null}}"
    ).model.args
    assert args == {"a": 1e-3, "b": 7, "c": True, "d": "no", "e": "5", "f": [1, "x"], "g": None}


def test_inheritance_merges_replaces_kinds_and_restores_defaults(load, tmp_path):
    (tmp_path / "parent.yaml").write_text("base: quickstart\ntrain: {epochs: 3}\n")
    config = load("base: parent.yaml\ndata: {crop: {kind: pad}}", "schedule.warmup=null")
    assert (config.train.epochs, config.data.size, config.data.crop) == (3, 32, PadCrop())
    assert config.schedule.warmup == "0 steps"
    assert config.run.dir == "runs/mine"
    assert load_config("cifar10/resnet8").run.dir == "runs/cifar10/resnet8"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data: {batchsize: 4}", "data.batchsize: unknown key; did you mean data.batch_size?"),
        ("train: {lr: 4}", "train.lr: unknown key; did you mean optimizer.lr?"),
        ("modle: {name: x}", "modle: unknown key; did you mean model?"),
        ("data: {crop: {kind: pad, pading: 2}}", "did you mean data.crop.padding?"),
        ("data: {crop: {kind: pad, padding: -1}}", "data.crop: padding must not be negative"),
        ("data: {size: big}", "data.size: Input should be a valid integer"),
        ("optimizer: {lr: nan}", "optimizer.lr: Input should be a finite number"),
        ("schedule: {warmup: 5}", "schedule.warmup: needs a unit"),
        ("val: {every: 0 steps}", "val.every: must be longer than 0"),
        ("schedule: {milestones: [3 epochs]}", "milestones has no effect with cosine"),
        ("schedule: {name: step}", "step needs schedule.period"),
        ("optimizer: {name: adamw, nesterov: true}", "nesterov has no effect with adamw"),
        ("distill: {teacher: {name: resnet50}}", "teacher.pretrained must be true"),
        ("train:\n  epochs: 1\n  epochs: 2", "mine.yaml, line 3: the key epochs is given twice"),
        ("train:\n\tepochs: 1", "mine.yaml, line 2"),
        ("- a", "mine.yaml: a recipe is a mapping"),
        ("base: quickstart\nmodel:\n  # name: resnet20\n", "line 2: model has no value"),
        ("base: quickstart\noptimizer:\n  weight_decay:\n", "line 3: weight_decay has no value"),
        ("train.epochs: 3", "train.epochs: unknown key; in a file, write epochs on a line"),
        ("base: mine.yaml", "inherits from itself"),
        ("base: nowhere", "nowhere: no such recipe"),
        ("run: {dir: caf\xe9}".encode("latin-1"), "mine.yaml: not UTF-8"),
    ],
)
def test_mistakes_are_named(load, content, message):
    with pytest.raises(RunError, match=re.escape(message)):
        load(content)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("model:\n  name:\n", [], "mine.yaml, line 2: model.name has no value"),
        ("model:\n  # name: resnet50\n", [], "line 1: model has no value"),
        ("model: {args: {width: }}", [], "model.args.width has no value"),
        ("data:\n  mean:\n    - 0.5\n    -\n", [], "line 4: data.mean[1] has no value"),
        ("", ["model={name: }"], "model.name has no value"),
        ("", ["model.pretrained="], "model.pretrained has no value"),
        ("", ["model.name= "], "model.name has no value"),
    ],
)
def test_blank_values_are_rejected(load, content, overrides, message):
    with pytest.raises(RunError, match=re.escape(message)):
        load(content, *overrides)


def test_a_blank_value_can_be_supplied_later(load, tmp_path):
    (tmp_path / "template.yaml").write_text("data:\n  train:\n  val:\n")
    data = load("base: template.yaml\ndata: {train: a}", "data.val=b").data
    assert (data.train, data.val) == ("a", "b")
    assert load("---\n").model.name == "resnet18"


def chain_aliases(first, width, count):
    rows = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * width)}]" for i in range(1, count)]
    return "\n    ".join(["model:\n  args:", f"a0: &a0 {first}", *rows])


OVERSIZED_RECIPES = {
    "20,000 keys and values": chain_aliases("1", 10, 10),
    "524,288 characters": chain_aliases("x" * 10_000, 100, 2),
    "32 nesting levels, with aliases": chain_aliases("1", 1, 100),
    "32 nesting levels": "a: " + "[" * 2000 + "]" * 2000,
    "524,288 bytes": "#" * 600_000,
    "inside its own anchor": "a: &a [*a]",
}


@pytest.mark.parametrize("message", OVERSIZED_RECIPES)
def test_oversized_recipes_are_rejected(load, message):
    with pytest.raises(RunError, match=rf"mine\.yaml.*{message}"):
        load(OVERSIZED_RECIPES[message])


def test_deep_overrides_and_base_chains_are_rejected(load, tmp_path):
    with pytest.raises(RunError, match="32 nesting levels"):
        load("", "model.args" + ".a" * 2000 + "=1")
    for index in range(40):
        (tmp_path / f"{index}.yaml").write_text(f"base: {index + 1}.yaml")
    with pytest.raises(RunError, match=r"mine\.yaml: .* 32 levels of base"):
        load("base: 0.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [("#" * 300_000, "size limit"), (f"hooks: [{'1,' * 60}]", "100 keys and values")],
    ids=["bytes", "nodes"],
)
def test_base_recipes_share_the_size_limits(load, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("headrace.engine.bounded_yaml.MAX_NODES", 100)
    (tmp_path / "parent.yaml").write_text(content)
    with pytest.raises(RunError, match=rf"parent\.yaml.*{message}"):
        load(f"base: parent.yaml\n{content}")


def test_aliases_within_the_limits_are_expanded(load):
    assert load(chain_aliases("1", 2, 3)).model.args["a2"] == [[1, 1], [1, 1]]


def test_the_default_crop_takes_options_without_its_kind(load):
    assert load("", "data.crop.area=[0.5, 1]").data.crop == RandomResizedCrop(area=(0.5, 1))


def test_yaml_tags_run_nothing(load, tmp_path):
    with pytest.raises(RunError, match=r"run\.dir"):
        load(f"run: {{dir: !!python/object/apply:os.mkdir [{tmp_path}/made]}}")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", shipped_recipes())
def test_the_resolved_recipe_reads_back_the_same(load, name):
    config = load_config(name, ["run.dir=1e4", "model.args={a: '1e-4', b: 1e-4, c: 'null'}"])
    assert differences(config, load(dump_recipe(config.model_dump(mode="json")))) == {}


def test_any_override_gives_a_config_or_a_message():
    rng, keys = random.Random(0), sorted(_keys(Config, ""))
    values = ["", "0", "-1", "2.5", "1e999", "no", "[1, 2]", "[", "{a: b}", "{kind: []}", "3 steps"]
    refused = 0
    for _ in range(600):
        overrides = [f"{rng.choice(keys)}={rng.choice(values)}" for _ in range(2)]
        try:
            load_config("quickstart", overrides)
        except RunError as error:
            refused += 1
            assert any(text.split(".")[0].split("=")[0] in str(error) for text in overrides)
    assert 0 < refused < 600


def test_every_key_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    keys = {key for key in _keys(Config, "") if key.count(".") == 1} - {"hooks.kind"}
    assert [key for key in sorted(keys) if f"`{key}`" not in manual] == []


def test_reading_a_recipe_leaves_the_slow_imports_alone():
    code = (
        "import sys; from headrace.engine.config import load_config; load_config('quickstart');"
        "print(*{'timm', 'tensorboardX', 'onnx', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
