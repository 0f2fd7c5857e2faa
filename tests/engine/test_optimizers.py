from collections import OrderedDict

import pytest
import torch
from runs import each_device
from timm.optim import RMSpropTF
from torch import nn

from headrace.engine.errors import RunError
from headrace.engine.optimizers import OptimizerConfig, load_named_state, set_rates
from headrace.models.anatomy import find_head


def build(batch_size=64, **keys):
    layers = {
        "conv": nn.Conv2d(3, 4, 3),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4, bias=False),
        "bn": nn.BatchNorm2d(4),
        "hidden": nn.Linear(4, 5),
        "head": nn.Linear(5, 5),
    }
    network = nn.Sequential(OrderedDict(layers))
    parameters = dict(network.named_parameters())
    return parameters, OptimizerConfig(**keys).build(parameters, find_head(network, 5), batch_size)


def changes(parameters, optimizer, gradient):
    """How far one step moves each parameter from 1."""
    for parameter in parameters.values():
        nn.init.ones_(parameter)
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()
    return {name: round(1 - p.mean().item(), 5) for name, p in parameters.items()}


DENSE = {"conv.weight", "hidden.weight", "head.weight"}


@pytest.mark.parametrize(
    ("rule", "decayed"),
    [
        ("slimmable", DENSE),
        ("weights", DENSE | {"depthwise.weight"}),
        ("mnas", DENSE | {"depthwise.weight", "head.bias"}),
        ("all", None),
    ],
)
def test_decay_rules(rule, decayed):
    moved = changes(*build(decay_rule=rule, lr=0.5, weight_decay=0.1), gradient=0)
    assert moved == {name: 0.05 * (name in (decayed or moved)) for name in moved}


def test_groups_take_the_first_match_scale_with_the_batch_and_may_be_constant():
    groups = [
        {"match": "head.bias", "lr": 0.01, "constant": True},
        {"match": "head.*", "lr": 0.3},
        {"match": "bn.*", "weight_decay": 1},
    ]
    parameters, optimizer = build(128, lr=0.1, reference_batch=64, groups=groups)
    set_rates(optimizer, 0.5)
    moved = changes(parameters, optimizer, gradient=1)
    names = ("head.bias", "head.weight", "bn.bias", "conv.weight")
    assert [moved[name] for name in names] == [0.02, 0.3, 0.2, 0.1]


def test_a_gradient_may_have_another_layout_than_its_parameter():
    weight = nn.Parameter(torch.zeros(4, 3, 2, 2).to(memory_format=torch.channels_last))
    weight.grad = gradient = torch.randn(4, 3, 2, 2)
    OptimizerConfig(lr=1).build({"weight": weight}, "", 1).step()
    torch.testing.assert_close(weight, -gradient)


def test_momentum_follows_a_weight_into_another_layout():
    weight = nn.Parameter(torch.zeros(4, 3, 2, 2).to(memory_format=torch.channels_last))
    optimizer, gradient = (
        OptimizerConfig(lr=1).build({"weight": weight}, "", 1),
        torch.randn(4, 3, 2, 2),
    )
    for _ in range(2):
        weight.grad = gradient.clone()
        optimizer.step()
        weight.data = weight.data.contiguous()
    torch.testing.assert_close(weight, -2.9 * gradient)


def test_a_group_that_matches_nothing_is_refused():
    with pytest.raises(RunError, match=r"fc\.\* matches no parameter"):
        build(groups=[{"match": "fc.*", "lr": 1}])


def test_rmsprop_is_tensorflows():
    parameters, optimizer = build(name="rmsprop", lr=0.1, eps=1e-3)
    square, velocity = 1.0, 0.0
    for factor, gradient in [(1, 0.5), (0.5, -2.0), (0.1, 0.25)]:
        square = 0.9 * square + 0.1 * gradient**2
        velocity = 0.9 * velocity + 0.1 * factor * gradient / (square + 1e-3) ** 0.5
        set_rates(optimizer, factor)
        moved = changes(parameters, optimizer, gradient)
        assert moved["conv.weight"] == pytest.approx(velocity, abs=1e-5)


@each_device
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_rmsprop_follows_timms_through_overflows_and_from_its_state(device, momentum):
    keys = {"lr": 0.1, "eps": 1e-3, "momentum": momentum, "weight_decay": 0.1}
    start = torch.randn(5, 7, 3, 3, device=device).to(memory_format=torch.channels_last)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    reference = RMSpropTF([theirs], **keys)
    scaler = torch.GradScaler(device)

    def step(optimizer, parameter, factor):
        scaler.scale(factor * parameter.sin().sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for factors in ([torch.inf, 1, 2], [torch.nan, -1, 3]):
        optimizer = OptimizerConfig(name="rmsprop", **keys).build({"weight": ours}, "", 1)
        if reference.state:  # As in the checkpoints that timm's class wrote.
            load_named_state(optimizer, {"weight": reference.state[theirs]})
        for factor in factors:
            step(optimizer, ours, factor)
            step(reference, theirs, factor)
            torch.testing.assert_close(ours, theirs)
    assert not torch.allclose(ours, start)


def test_adam_adds_decay_to_the_gradient_and_adamw_does_not():
    keys = {"lr": 0.1, "weight_decay": 0.5}
    assert changes(*build(name="adam", **keys), gradient=0)["conv.weight"] == 0.1
    assert changes(*build(name="adamw", **keys), gradient=0)["conv.weight"] == 0.05
