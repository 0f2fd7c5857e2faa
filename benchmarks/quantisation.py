"""Measures fake quantisation, each method's step, and an integer export.

python -m headrace.benchmarks.quantisation kernel
python -m headrace.benchmarks.quantisation steps TRAIN
python -m headrace.benchmarks.quantisation export CHECKPOINT
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from headrace.engine.config import load_config
from headrace.engine.distributed import World, join_world
from headrace.engine.export import export
from headrace.engine.state import State
from headrace.engine.trained import Trained
from headrace.models.quantisation.integer import IntegerNetwork
from headrace.models.quantisation.rounding import Span, fake_quantise

from .steps import OneBatch, one_step_forever
from .timing import interleaved_rates

_RECIPES = ("small", "lsq", "hawq", "fracbits", "adabits", "any_precision")


def plain(x: Tensor, unit: Tensor) -> Tensor:
    clipped = (x / unit).clamp(0, 15)
    return (clipped + (clipped.round() - clipped).detach()) * unit


def fused(x: Tensor, unit: Tensor) -> Tensor:
    return fake_quantise(x, Span(unit, 0, 15), "calibrated")


def saved_bytes(function: Callable, x: Tensor, unit: Tensor) -> int:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(x, unit)
    return sum(saved.values())


def _passes(function: Callable, x: Tensor, unit: Tensor) -> Iterator[Tensor]:
    outer = torch.randn_like(x)
    while True:
        yield torch.autograd.grad(function(x, unit), (x, unit), outer)[0]


def kernel() -> None:
    for shape in ((32, 16, 16, 16), (128, 32, 32, 32), (64, 64, 56, 56)):
        x = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()
        unit = torch.tensor(0.1, requires_grad=True)
        rates = interleaved_rates(
            {f.__name__: _passes(f, x, unit) for f in (plain, fused)}, 1, 3, 0.3
        )
        speedup = median(rates["fused"]) / median(rates["plain"])
        memory = saved_bytes(fused, x, unit) / saved_bytes(plain, x, unit)
        print(f"{shape}: {speedup:.2f}x as fast, and keeps {memory:.2f} of the memory")


def steps(source: str) -> None:
    configs = {name: load_config(f"cifar10/{name}", [f"data.train={source}"]) for name in _RECIPES}
    with join_world("auto") as world:
        feed = OneBatch(configs["small"], world)
        # Step 1, because LSQ does not round in the first.
        runs = {n: one_step_forever(State(c, world, feed, None), 1) for n, c in configs.items()}
        rates = {name: median(own) for name, own in interleaved_rates(runs, 1, 3, 0.3).items()}
    for name, rate in rates.items():
        milliseconds = 1e3 * configs[name].data.batch_size / rate
        print(f"{name}: {milliseconds:.0f} ms, {rates['small'] / rate:.2f} float steps")


@torch.no_grad()
def compare_exports(checkpoint: Path) -> None:
    import onnxruntime

    trained = Trained(checkpoint, ["data.val_batch_size=8"])
    simulated = trained.network(*trained.choose(None, None))
    original = trained.config.model.for_inference(trained.labels)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("net.safetensors", "net.onnx"):
            export(checkpoint, Path(folder, name))
        integer = IntegerNetwork.load(Path(folder, "net.safetensors"))
        runtime = onnxruntime.InferenceSession(Path(folder, "net.onnx"))
    networks: dict[str, Callable[[Tensor], Tensor]] = {
        "simulated": simulated,
        "float": original,
        "integer": lambda x: integer(integer.quantise(x)),
        "onnxruntime": lambda x: torch.tensor(runtime.run(None, {"inputs": x.numpy()})[0]),
    }
    data, rows = trained.local.data, []
    for x, labels, _ in data.eval_loader(
        data.source("val"), World(torch.device("cpu")), trained.labels
    ):
        rows.append(torch.stack([labels, *(run(x).argmax(1) for run in networks.values())]))
    labels, *predictions = torch.cat(rows, 1)
    for name, classes in zip(networks, predictions, strict=True):
        right, same = (int((classes == other).sum()) for other in (labels, predictions[0]))
        print(f"{name}: {right} of {len(labels)} right; {same} as the simulated network")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kernel", "steps", "export"])
    parser.add_argument("path", nargs="?")
    arguments = parser.parse_args()
    if arguments.what == "kernel":
        kernel()
    elif not arguments.path:
        parser.error(f"{arguments.what} needs a path")
    elif arguments.what == "steps":
        steps(arguments.path)
    else:
        compare_exports(Path(arguments.path))


if __name__ == "__main__":
    main()
