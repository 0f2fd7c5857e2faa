"""Each quantiser against its formula, written here in plain autograd operations."""

import math

import numpy as np
import pytest
import torch

from headrace.benchmarks.quantisation import fused, plain, saved_bytes
from headrace.models.quantisation import costs
from headrace.models.quantisation.quantisers import DoReFa, InputRange, Lsq, Pact, WeightRange


def through(function, x):
    return x + (function(x) - x).detach()


def assert_same(ours, expected, *leaves):
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)
    outer = torch.randn(ours.shape, generator=torch.Generator().manual_seed(1))
    gradients = [torch.autograd.grad(y, leaves, outer, retain_graph=True) for y in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.fixture(params=[0, 1])
def x(request):
    generator = torch.Generator().manual_seed(request.param)
    return torch.randn(6, 5, 3, 3, generator=generator).requires_grad_()


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("calibrated", [False, True])
def test_pact_and_sat(x, bits, signed, calibrated):
    quantiser, steps = Pact(signed, -1.3, 2, calibrated), 2**bits - 1
    alpha = quantiser.clip[1].abs()
    clipped = torch.minimum(torch.maximum(x, -alpha * signed), alpha)

    def rounded(unit):
        if signed:
            return 2 * ((unit + 1) / 2 * steps).round() / steps - 1
        return (unit * steps).round() / steps

    if calibrated:
        expected = alpha * through(rounded, clipped / alpha)
    else:
        expected = through(lambda value: alpha * rounded(value / alpha), clipped)
    # A tensor of bits is how FracBits asks.
    for given in (bits, torch.tensor(float(bits))):
        assert_same(quantiser(x, given, 1), expected, x, quantiser.clip[1])
    torch.testing.assert_close(quantiser(x, 32, 1), clipped)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("signed", [False, True])
def test_lsq_and_its_start(x, bits, signed):
    quantiser = Lsq(signed, 1, start_steps=2, batched=True)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    with torch.no_grad():
        rounds = [quantiser.observe(x * (1 + 2 * age), bits, 0, age) for age in range(3)]
    step = quantiser.step[0]
    assert rounds == [False, False, True]
    assert step.item() == pytest.approx(2 * (2 * x.abs().mean().item()) / math.sqrt(high))
    gain = 1 / math.sqrt(45 * high)
    scaled = (step - step * gain).detach() + step * gain
    expected = scaled * through(torch.round, (x / scaled).clamp(low, high))
    assert_same(quantiser(x, bits, 0), expected, x, step)


@pytest.mark.parametrize("bits", [1, 3, 8])
@pytest.mark.parametrize("rounding", ["original", "modified", "centered", "nested"])
@pytest.mark.parametrize("fan_out", [None, 54])
def test_dorefa(x, bits, rounding, fan_out):
    def nested(u):
        full, drop = (255 * u).round(), 2 ** (8 - bits)
        coarse = drop * (full / drop).floor() / 255
        return coarse * (full / 255).mean() / coarse.mean()

    count = 2**bits
    rule = {
        "original": lambda u: ((count - 1) * u).round() / (count - 1),
        "modified": lambda u: (count * u).floor().clamp(max=count - 1) / count,
        "centered": lambda u: ((count * u).floor().clamp(max=count - 1) + 0.5) / count,
        "nested": nested,
    }[rounding]
    expected = 2 * through(rule, (x.tanh() / x.tanh().abs().max() + 1) / 2) - 1
    if fan_out:
        expected = expected / (math.sqrt(fan_out) * expected.std().detach())
    quantiser = DoReFa(rounding, 8, fan_out)
    integers, scale, offset = quantiser.grid(x.detach(), bits, 0)
    torch.testing.assert_close(integers * scale + offset, expected.detach())
    assert -count // 2 <= integers.min() <= integers.max() < count // 2
    assert_same(quantiser(x, bits, 0), expected, x)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("percentile", [None, 90])
def test_weight_ranges(x, per_channel, percentile):
    rows = x.detach().numpy().reshape(6 if per_channel else 1, -1)
    ends = np.percentile(
        rows, [100 - (percentile or 100), percentile or 100], 1, method="inverted_cdf"
    )
    scale = torch.tensor(np.abs(ends).max(0) / 7).view(-1, 1, 1, 1)
    expected = through(lambda w: (w / scale).round().clamp(-8, 7) * scale, x)
    assert_same(WeightRange(per_channel, percentile)(x, 4, 0), expected, x)


@pytest.mark.parametrize(("momentum", "factor"), [(None, 3), (0.75, 0.75 * 1.5 + 0.25 * 2)])
@pytest.mark.parametrize(("signed", "low", "high"), [(True, -8, 7), (False, 0, 15)])
def test_input_ranges(x, momentum, factor, signed, low, high):
    x = x if signed else x.relu()
    quantiser = InputRange(signed, 1, None, momentum)
    for age, gain in enumerate((1, 3, 2)):
        quantiser.observe(gain * x.detach(), 4, 0, age)
    scale = factor * x.detach().abs().max() / high
    expected = through(lambda value: (value / scale).round().clamp(low, high) * scale, 4 * x)
    assert_same(quantiser(4 * x, 4, 0), expected, x)


def test_the_fused_function_keeps_less_than_half(x):
    unit = torch.tensor(0.1, requires_grad=True)
    assert_same(fused(x, unit), plain(x, unit), x, unit)
    assert saved_bytes(fused, x, unit) <= saved_bytes(plain, x, unit) / 2


@pytest.mark.parametrize("seed", range(5))
def test_whole_bits_meet_the_budget_and_stay_near_the_learnt_ones(seed):
    rng = np.random.default_rng(seed)
    macs, learnt = rng.uniform(1, 10, 6), rng.uniform(2.5, 7, 12)

    def cost(bits):
        return macs @ (bits[:6] * bits[6:])

    budget = cost(learnt) * rng.uniform(0.9, 1.1)
    whole = costs.assign_bits(learnt, cost, budget, 2, 8)
    assert abs(cost(whole) / budget - 1) <= 0.01 and np.abs(whole - learnt).max() <= 2


def test_whole_bits_stay_below_a_budget_that_none_meets_within_tolerance():
    def cost(bits):
        return np.array([1, 2]) @ bits

    whole = costs.assign_bits(np.array([4.4, 4.2]), cost, 12.8, 2, 8)
    assert cost(whole) == 12
