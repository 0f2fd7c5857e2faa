"""Networks with auxiliary outputs, unused parameters, a fixed input size or decay exemptions."""

import pytest
import torch
import torch.nn.functional as F
from runs import state_without_data
from timm.optim import param_groups_weight_decay
from torch.testing import assert_close
from torchvision import transforms
from toys import AuxiliaryHead, Tiny

from headrace.engine.errors import RunError
from headrace.engine.replica import has_unused_parameters
from headrace.pipelines import DataError, ImageLoader

VIT = ("model.name=test_vit", "model.args={img_size: 16, patch_size: 4, depth: 1}")
STAGES = "data.stages=[{size: 8, until: 2 steps}]"


def get_decayed_names(state):
    groups = state.optimizer.param_groups
    return {name for group in groups if group["weight_decay"] for name in group["param_names"]}


def test_decayed_parameters_match_timm(make_run):
    state = state_without_data(make_run(*VIT).config(), "cpu", None)
    network = state.network
    groups = param_groups_weight_decay(network, 0.1, no_weight_decay_list=network.no_weight_decay())
    decayed = {p for group in groups if group["weight_decay"] for p in group["params"]}
    expected = {name for name, parameter in network.named_parameters() if parameter in decayed}
    assert get_decayed_names(state) == expected
    assert "pos_embed" not in expected

    saved = state.state_dict()
    state.build(saved)
    assert get_decayed_names(state) == expected
    del saved["no_weight_decay"]  # As release 0.1.0 wrote it.
    state.build(saved)
    assert get_decayed_names(state) == expected | {"pos_embed", "cls_token"}


def test_stages_with_fixed_size_vit_name_the_argument_that_allows_them(make_run):
    run = make_run(*VIT, STAGES, "train.epochs=0.5", "model.args.dynamic_img_size=false")
    with pytest.raises(RunError, match=r"3×8×8.*data\.stages.*model\.args\.dynamic_img_size=true"):
        run.train()
    assert run.train("model.args.dynamic_img_size=true").step == 3


@pytest.mark.parametrize("as_mapping", [False, True])
def test_auxiliary_output_adds_its_loss_and_is_not_scored(make_run, data, as_mapping):
    run = make_run(
        f"model={{name: 'toys:AuxiliaryHead', args: {{as_mapping: {as_mapping}}}}}",
        *("train.epochs=0.5", "run.log_every=1 step", "hooks=[{kind: 'toys:Record'}]"),
    )
    run.train()
    network = AuxiliaryHead(3)
    for seen, line in zip(run.seen(), run.lines("train"), strict=True):
        network.load_state_dict(seen["weights"])
        main, auxiliary = (F.cross_entropy(x, seen["targets"]) for x in network(seen["inputs"])[:2])
        assert line["loss"] == pytest.approx((main + 0.4 * auxiliary).item(), abs=1e-5)
    network.load_state_dict(run.load()["model"])
    [(inputs, targets)] = ImageLoader(data / "val", 23, 16, train=False, device="cpu", workers=0)
    expected = F.cross_entropy(network(inputs)[0], targets).item()
    assert run.lines("val")[-1]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=toys:UnusedHead"],
        ["model.name=toys:InputRouted", "train.accumulate=3"],
    ],
    ids=["always", "on_some_passes"],
)
def test_unused_parameters_train_on_two_ranks_as_on_one(make_run, overrides):
    expected = make_run(*overrides, "train.epochs=1").train().network.state_dict()
    assert_close(make_run(*overrides, "train.epochs=1").finish(2).load()["model"], expected)


@pytest.mark.parametrize("network_class", [Tiny, AuxiliaryHead])
def test_other_networks_skip_the_search_for_unused_parameters(network_class):
    assert not has_unused_parameters(network_class(3), torch.zeros(2, 3, 16, 16))


def test_torchvision_transform_in_augment_names_the_transform_argument(data):
    with pytest.raises(DataError, match=r"torchvision.*ColorJitter; pass it as transform"):
        ImageLoader(data / "train", 4, 16, augment=[transforms.ColorJitter(0.4)], device="cpu")
