import logging

import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from method_toys import QUANTISED
from safetensors.torch import load_file
from torch import nn

from headrace.engine.batch import Batch
from headrace.engine.config import load_config
from headrace.engine.errors import RunError
from headrace.engine.export import export
from headrace.engine.methods.quantisation.method import Time
from headrace.engine.state import build_method
from headrace.engine.trained import Trained
from headrace.models import Tam
from headrace.models.quantisation import costs
from headrace.models.quantisation.integer import IntegerNetwork
from headrace.models.quantisation.layers import quantised_layers
from headrace.models.quantisation.program import compile_program


def method_for(network, keys, size=8, recipe="quickstart", classes=3):
    config = load_config(recipe, [f"method={keys}", f"data.size={size}", "task.label_smoothing=0"])
    return build_method(config, network, classes)


def tiny():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 4, 3),
    ]
    return nn.Sequential(
        *layers, nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )


def batch(*shape):
    generator = torch.Generator().manual_seed(0)
    return Batch(torch.randn(6, 3, *(shape or (8, 8)), generator=generator), torch.arange(6) % 3)


def cost_of(method, cost, member=0):
    return cost(method.layers, [costs.counted_bits(layer, member) for layer in method.layers])


@pytest.mark.parametrize(
    ("name", "bitops", "sizes"),
    [
        ("mobilenetv1_100", [36.399, 20.790, 14.657, 9.636, 5.730], [2.621, 2.223, 1.825]),
        ("mobilenetv2_100", [19.250, 11.147, 7.961, 5.353, 3.322], [2.379, 2.106, 1.832]),
        ("resnet18", [116.101, 68.617, 49.962, 34.698, 22.825], [6.104, 4.709, 3.315]),
    ],
)
def test_published_bitops_and_sizes(name, bitops, sizes):
    method = method_for(timm.create_model(name), "{kind: adabits, bits: [8, 6, 5, 4, 3, 2]}", 224)
    assert [round(cost_of(method, costs.giga_bitops, m), 3) for m in range(5)] == bitops
    assert [round(cost_of(method, costs.megabytes, m), 3) for m in (3, 4, 5)] == sizes


@pytest.mark.parametrize(
    ("name", "keys", "mebibytes", "bitops", "tolerance"),
    [
        ("resnet18", "bits: 4", 5.82, 34.71, 0.005),
        ("resnet50", "bits: 4", 13.14, 67.49, 0.005),
        # By hand: its eight 8-bit convolutions and two shortcuts have 0.8220 GMACs.
        ("resnet18", "scheme: bops_0.5", 5.82 + 1_404_928 / 2**21, 34.71 + 48 * 0.8220, 0.01),
    ],
)
def test_hawq_s_published_costs(name, keys, mebibytes, bitops, tolerance):
    network = timm.create_model(name)
    for stage in (network.layer2, network.layer3, network.layer4) if name == "resnet50" else ():
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)  # As in the paper's network.
    method = method_for(network, f"{{kind: hawq, {keys}}}", 224)
    weights = cost_of(method, costs.megabytes) - 4e-6 * 1000  # These figures leave out the bias.
    assert weights / 1.048576 == pytest.approx(mebibytes, abs=tolerance)
    assert cost_of(method, costs.giga_bitops) == pytest.approx(bitops, abs=tolerance)


def test_signs_and_norms_come_from_the_structure():
    layers = method_for(tiny(), "{kind: quantised}").layers
    assert [layer.facts.signed for layer in layers] == [True, False, True, False]
    assert [layer.facts.norm for layer in layers] == ["1", None, None, None]


@pytest.mark.parametrize(
    ("name", "size"), [("resnet18", 40), ("mobilenetv2_050", 40), ("inception_v3", 75)]
)
def test_integers_alone_give_the_simulated_logits(name, size):
    torch.manual_seed(0)
    network = timm.create_model(
        name, num_classes=10, **{"zero_init_last": False} if "res" in name else {}
    )
    inputs = torch.randn(8, 3, size, size)
    with torch.no_grad():
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum, norm.weight[0] = 1.0, 0  # A dead channel's bias must still fit.
                norm.bias.uniform_(0.5, 1.5)
        network(inputs)
        expected = network.eval()(inputs)
        method = method_for(network, "{kind: hawq}", size)
        for layer in method.layers:
            (layer.norm or layer).training = not layer.norm
        method.network(inputs)
        simulated = method.extract(method.network, "8").eval()
        logits = simulated(inputs[:2])
    assert (logits - expected[:2]).abs().mean() < 0.25 * expected.std()
    program = compile_program(simulated, inputs[:1])
    assert not any(tensor.is_floating_point() for tensor in program.tensors.values())
    integer = IntegerNetwork(program)
    result = integer(integer.quantise(inputs[:2]))
    assert result.dtype == torch.int64
    assert (
        result * program.description["output_scale"] - logits
    ).abs().mean() < 0.05 * logits.std()


def test_a_policy_lowers_bits_at_its_epochs():
    rules = (
        "[{match: '[34]', weight_bits: 2, epoch: 2}, {match: '4', input_bits: 32, weight_bits: 6}]"
    )
    method = method_for(tiny(), f"{{kind: quantised, bits: 4, start_steps: 3, policy: {rules}}}")
    for step, expected, ages in [
        (19, [(8, None), (4, 4), (6, 32), (8, 4)], [3, 3, 3, 3]),
        (21, [(8, None), (2, 4), (2, 32), (8, 4)], [3, 1, 1, 3]),
    ]:
        method.seek(Time(step, 10, 100))
        assert [layer.precision for layer in method.layers] == expected
        assert [layer.age for layer in method.layers] == ages
    assert "2/32" in method.table()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "{kind: quantised, policy: [{match: 'conv*', weight_bits: 2}]}",
            r"conv\* matches no layer",
        ),
        ("{kind: quantised, bits: 1}", "at least 2 bits"),
        ("{kind: quantised, bitz: 4}", "did you mean method.bits"),
        ("{kind: quantised, momentum: 0.9}", "no effect"),
        ("{kind: adabits, loss_scales: [1, 2]}", "one entry for each"),
        ("{kind: adabits, start_steps: 2}", "no effect"),
        ("{kind: adabits, bits: 4, windows: [[0.6, 0.4]]}", "start before"),
        ("{kind: any_precision, bits: [4, 8]}", "widest"),
        ("{kind: adabits, sparsity: 1}", "tam"),
        ("{kind: fracbits, budget: 9}", "method.budget"),
        ("{kind: hawq, scheme: 888}", "2 digits"),
        ("{kind: hawq, bits: 16}", "8 bits at most"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(RunError, match=message):
        method_for(tiny(), keys)


def test_a_network_without_an_integer_form_is_refused_before_training():
    with pytest.raises(RunError, match="SiLU has no integer form"):
        method_for(tiny().insert(4, nn.SiLU()), "{kind: hawq}")


@pytest.mark.parametrize("loss", ["ce", "kd", "kd_ce"])
def test_a_family_s_losses_scales_and_windows(loss):
    keys = f"bits: [8, 4, 2], loss: {loss}, kd_weight: 0.5, loss_scales: [1, 3, 1]"
    method = method_for(tiny(), f"{{kind: adabits, {keys}, windows: [[0, 1], [0, 1], [0.5, 1]]}}")
    method.seek(Time(4, 10, 10))
    given = batch()
    widest = method(given, 0, None)
    middle, narrowest = (method(given, member, widest.carry) for member in (1, 2))
    method.layers[0].switch.position = 1
    outputs = method.network(given.inputs)
    labels = F.cross_entropy(outputs, given.targets)
    teacher = widest.carry.softmax(1)
    soft = F.cross_entropy(outputs, teacher) + (teacher * teacher.log()).sum(1).mean()
    expected = {"ce": labels, "kd": soft, "kd_ce": labels + 0.5 * soft}[loss]
    torch.testing.assert_close(middle.loss, 3 * expected)
    torch.testing.assert_close(widest.loss, F.cross_entropy(widest.carry, given.targets))
    assert narrowest.loss == 0 and method.network[1][2].num_batches_tracked == 1


def test_blending_and_the_quantisation_loss():
    keys = "kind: quantised, weights: range, inputs: range, bits: 3, ends: float"
    method = method_for(tiny(), f"{{{keys}, prox_epochs: 4, quantisation_loss: 2, distance: l1}}")
    layer, x = method.layers[1], torch.rand(2, 4, 5, 5)
    layer(x)
    rounded_x, rounded_weight = (
        layer.input_quantiser(x, 3, 0),
        layer.weight_quantiser(layer.weight, 3, 0),
    )
    method.seek(Time(10, 10, 99))
    blends = (0.75 * a + 0.25 * b for a, b in ((x, rounded_x), (layer.weight, rounded_weight)))
    torch.testing.assert_close(layer(x), F.conv2d(*blends, layer.bias))
    assert not layer.shared.losses

    method.seek(Time(40, 10, 99))
    layer(x)
    distances = [(layer.weight - rounded_weight).abs().mean(), (x - rounded_x).abs().mean()]
    torch.testing.assert_close(layer.shared.losses, distances)
    layer.shared.losses.clear()
    loss, metrics, _ = method(batch(), 0, None)
    assert loss > metrics["loss"] + 2 * distances[0]


def test_a_fractional_bit_width_interpolates_and_is_pulled_to_the_budget():
    method = method_for(tiny(), "{kind: fracbits, bits: 3, cost: size, penalty: 1e6}")
    layer = method.layers[1]
    bits = layer.learnt_bits["weight"]
    low, high = (layer.weight_quantiser(layer.weight, whole, 0) for whole in (3, 4))
    weight = layer._quantise("weight", layer.weight)
    torch.testing.assert_close(weight, (low + high) / 2)
    torch.testing.assert_close(torch.autograd.grad(weight.sum(), bits)[0], (high - low).sum())
    method(batch(), 0, None).loss.backward()
    assert bits.grad == pytest.approx(1e6 * 16 / 8e6, rel=0.1)


def test_video_networks_and_the_sparsity_of_tam():
    network = Tam(3, "test_resnet")
    taps = torch.cat(
        [p for name, p in network.named_parameters() if name.endswith("conv1.0.weight")], 1
    )
    method = method_for(network, "{kind: any_precision, sparsity: 0.5}", 32, "quickstart_video")
    loss, metrics, _ = method(batch(4, 32, 32), 2, None)
    torch.testing.assert_close(loss - metrics["loss/2"], 0.5 * taps.abs().sum(0).mean())
    loss.backward()
    assert method.layers[3].input_quantiser.clip[2].grad is not None
    assert method.layers[3].input_quantiser.clip[0].grad is None


@pytest.mark.parametrize("name", QUANTISED)
def test_a_trained_network_is_reproduced_exported_and_within_its_levels(make_run, tmp_path, name):
    run = make_run(*QUANTISED[name])
    run.train()
    logged = [line for line in run.lines() if line["phase"] == "val" and line["step"] == 12]
    again = run.evaluate(f"model.pretrained={run.folder}/last.pt")
    assert [line["loss"] for line in again] == pytest.approx([line["loss"] for line in logged])

    trained, inputs = Trained(run.folder / "last.pt"), batch(16, 16).inputs
    variant = trained.variants[-1]
    network, seen = trained.network("raw", variant), []
    for layer in quantised_layers(network):
        layer.operate = lambda x, w, b, layer=layer, operate=layer.operate: (
            seen.append((layer.precision, x, w)) or operate(x, w, b)
        )
    with torch.no_grad():
        logits = network(inputs)
    for (weight_bits, input_bits), x, weight in seen:
        assert max(len(channel.unique()) for channel in weight) <= 2 ** (weight_bits or 32)
        assert len(x.unique()) <= 2 ** (input_bits or 32)
    assert min(precision.weight or 32 for precision, *_ in seen) <= 4

    for suffix in ("onnx", "safetensors"):
        export(run.folder / "last.pt", tmp_path / f"net.{suffix}", variant, "raw")
    graph = onnx.load(tmp_path / "net.onnx").graph
    assert sum(each.data_type == onnx.TensorProto.INT8 for each in graph.initializer) >= 5
    runtime = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (outputs,) = runtime.run(None, {"inputs": inputs.numpy()})
    assert abs(outputs - logits.numpy()).mean() < 0.1 * logits.std()

    if name == "hawq":
        integer = IntegerNetwork.load(tmp_path / "net.safetensors")
        result = integer(integer.quantise(inputs)) * integer.description["output_scale"]
        torch.testing.assert_close(result, logits, atol=1e-4, rtol=1e-4)
        with pytest.raises(ValueError, match=r"input shape \[3, 16, 16\], not \[3, 32, 32\]"):
            integer(integer.quantise(torch.zeros(1, 3, 32, 32)))
    else:
        tensors, layer = load_file(tmp_path / "net.safetensors"), quantised_layers(network)[1]
        integers, scale, offset = (
            tensors[f"{layer.name}.weight{k}"] for k in ("", "_scale", "_offset")
        )
        assert integers.dtype == torch.int8
        torch.testing.assert_close(integers * scale + offset, seen[1][2])


def test_the_table_gradient_statistics_and_feature_dumps(make_run, caplog):
    keys = ["method.gradient_statistics=true", "method.dump={match: layers.9, step: 3}"]
    run = make_run(*QUANTISED["adabits"], *keys, "train.epochs=1")
    with caplog.at_level(logging.INFO, "headrace"):
        run.train()
    assert caplog.text.count("GBitOPs") == 1
    figures = {k: v for k, v in run.lines()[0].items() if k.startswith("gradient_std/4/")}
    assert len(figures) == 7
    assert run.lines()[0]["gradient_std/4"] == pytest.approx(sum(figures.values()) / 7)
    features = load_file(run.folder / "features_3.safetensors")
    assert features["4/layers.9.output"].shape == (12, 3)
    assert set(features["4/layers.9.input_levels"].unique().tolist()) <= set(range(16))


def test_what_would_score_a_meaningless_network_is_refused(make_run, tmp_path):
    with pytest.raises(RunError, match="calibration_batches"):
        make_run(*QUANTISED["hawq"], "val.calibration_batches=1").train()
    run = make_run(*QUANTISED["lsq"])
    torch.save(run.config().model.create(3).state_dict(), tmp_path / "float.pt")
    with pytest.raises(RunError, match="has seen no data"):
        run.evaluate(f"model.pretrained={tmp_path}/float.pt")


def test_a_compiled_run_makes_one_graph_for_each_policy_and_still_dumps(make_run, monkeypatch):
    graphs, compile_ = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend=count, dynamic=False))
    keys = [*QUANTISED["lsq"], "method.start_steps=3", "method.dump={match: layers.9, step: 4}"]
    compiled, eager = make_run(*keys, "train.compile=true"), make_run(*keys)
    torch.testing.assert_close(*(run.train().network.state_dict() for run in (compiled, eager)))
    assert len(graphs) == 2
    assert "8/layers.9.output" in load_file(compiled.folder / "features_4.safetensors")
