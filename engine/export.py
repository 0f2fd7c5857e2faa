"""Writing a trained network in a form that needs no Headrace: `headrace export`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from ..models.quantisation.export import integer_weights, with_onnx_operators
from ..models.quantisation.layers import quantised_layers
from ..models.quantisation.program import compile_program
from .errors import RunError
from .files import replacing
from .overwrite import validate_overwrite
from .tasks import Segmentation
from .trained import Trained

log = logging.getLogger(__name__)

# The start of the `origin` entry, as safetensors' JSON header and ONNX's protobuf encode it.
_ORIGIN_METADATA = rb'(?s)origin.{2,3}\{\\?"step'


def export(
    checkpoint: Path,
    dest: Path,
    variant: str | None = None,
    weights: str | None = None,
    overrides: Sequence[str] = (),
) -> None:
    if dest.suffix not in (".onnx", ".safetensors"):
        raise RunError(f"{dest}: the name must end in .onnx or .safetensors")
    validate_overwrite(dest, _ORIGIN_METADATA)
    trained = Trained(checkpoint, overrides)
    weights, variant = trained.choose(weights, variant)
    network, config = trained.network(weights, variant), trained.local
    facts = {
        "classes": trained.class_names,
        "preprocessing": config.data.preprocessing(),
        "model": {"name": config.model.name, "args": trained.arguments(variant)},
        "origin": {"step": trained.step, "weights": weights, "variant": variant},
    }
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    with replacing(dest) as partial:
        if dest.suffix == ".onnx":
            # Tracing a batch of one would fix the batch size at one.
            example, axes = config.data.example_inputs(2), {0: "batch"}
            if isinstance(trained.task, Segmentation):  # It is scored on whole images.
                axes |= {2: "height", 3: "width"}
            partial.write_bytes(_to_onnx(with_onnx_operators(network), example, axes, metadata))
        elif isinstance(network, fx.GraphModule) and quantised_layers(network):
            description, tensors = compile_program(network, config.data.example_inputs(1))
            program = {"program": json.dumps(description)}
            partial.write_bytes(_to_safetensors(tensors, metadata | program))
        else:
            partial.write_bytes(_to_safetensors(integer_weights(network), metadata))
    log.info(
        "Wrote %s: the %s weights of step %d, variant %s", dest, weights, trained.step, variant
    )


def _to_safetensors(weights: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    from safetensors.torch import save

    # Cloned, because the format refuses tensors that share memory.
    tensors = {name: value.contiguous().clone() for name, value in weights.items()}
    return save(tensors, metadata | {"format": "pt"})


def _to_onnx(
    network: nn.Module, example: Tensor, axes: dict[int, str], metadata: dict[str, str]
) -> bytes:
    try:
        from onnxscript import ir
    except ModuleNotFoundError:
        raise RunError("ONNX export needs the onnx extra: pip install 'headrace[onnx]'") from None
    program = torch.onnx.export(
        network,
        (example,),
        input_names=["inputs"],
        output_names=["outputs"],
        dynamic_shapes=(axes,),
        verbose=False,
    )
    assert program is not None
    # The nodes' notes are stack traces, with the paths of this machine.
    for node in ir.traversal.RecursiveGraphIterator(program.model.graph):
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()
