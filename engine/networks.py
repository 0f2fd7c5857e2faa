"""The recipe's `model` section: making a network, and giving it pretrained weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from ..models import BACKBONE_NETWORKS, NETWORKS
from ..models.anatomy import find_head
from .data import DataConfig, Labels
from .errors import RunError
from .plugins import find_class
from .section import Arguments, Location, Section, suggest
from .weights import load_pretrained, read_weights
from .weights_metadata import (
    WeightsMetadata,
    is_timm_location,
    read_file_metadata,
    read_published_metadata,
    read_timm_metadata,
)

# A width that no hidden layer is likely to have, which identifies the head.
_PROBE_CLASS_COUNT = 1009

# These would let a checkpoint's recipe make timm fetch or open files.
_LOADING_ARGUMENTS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"}


class ModelConfig(Section):
    name: str = "resnet18"
    pretrained: Annotated[bool | Location, Field(union_mode="left_to_right")] = False
    num_classes: PositiveInt | None = None
    args: Arguments = Field(default_factory=dict)

    def create(self, num_classes: int | None, key: str = "model", **architecture: Any) -> nn.Module:
        """The network, with published weights if `pretrained` is true, but none from a file."""
        arguments = self.args | architecture | ({"num_classes": num_classes} if num_classes else {})
        if loading := sorted(_LOADING_ARGUMENTS & arguments.keys()):
            raise RunError(f"{key}.args: {loading[0]} is refused; {key}.pretrained loads weights")
        try:
            return self._factory(key)(**arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f"{key}: cannot build {self.name} with {arguments}: {error}") from error

    def for_training(self, labels: Labels, new_head: bool = True) -> nn.Module:
        """The network to start from. With `new_head`, a head for other classes starts afresh."""
        network = self.create(labels.num_classes)
        if path := self.get_weights_path():
            class_names = read_file_metadata(path).class_names
            load_pretrained(network, path, labels, class_names, new_head)
        return network

    def for_inference(self, labels: Labels, key: str = "model") -> nn.Module:
        """The pretrained network, whole. The caller matches `labels` to the head's class names."""
        if path := self.get_weights_path():
            network = self.create(labels.num_classes, key)
            load_pretrained(network, path, labels, None, new_head=False)
            return network.eval()
        model = self.model_copy(update={"num_classes": labels.num_classes})
        return self.create(model.count_pretrained_classes(self.read_metadata(), key), key).eval()

    def get_weights_path(self) -> Path | None:
        is_file = isinstance(self.pretrained, str) and not is_timm_location(self.pretrained)
        return Path(str(self.pretrained)) if is_file else None

    def get_weights_name(self) -> str:
        """The path, timm location or timm name that identifies the pretrained weights."""
        return self.pretrained if isinstance(self.pretrained, str) else self.name

    def read_metadata(self) -> WeightsMetadata:
        if not self.pretrained:
            return WeightsMetadata()
        if path := self.get_weights_path():
            return read_file_metadata(path)
        if is_timm_location(name := self.get_weights_name()):
            return read_timm_metadata(name)
        return read_published_metadata(name, self.args)

    def resolve_location(self, metadata: WeightsMetadata | None = None) -> Self:
        """Replace a timm location in `name` by its architecture, so checkpoints open offline."""
        if not is_timm_location(self.name):
            return self
        metadata = metadata or read_timm_metadata(self.name)
        pretrained = self.name if self.pretrained is True else self.pretrained
        args = {**metadata.args, **self.args}
        return self.model_copy(
            update={"name": metadata.name, "args": args, "pretrained": pretrained}
        )

    def apply_metadata(self, metadata: WeightsMetadata, inherits_args: bool) -> Self:
        """Take the weights' network if `name` is unset.

        With `inherits_args`, or timm's own files, a `name` that matches also takes their `args`.
        """
        if metadata.name is None:
            return self
        name = self.name if "name" in self.model_fields_set else metadata.name
        is_same_network = _is_same_network(name, metadata.name)
        if is_timm_location(self.pretrained):
            if not is_same_network:
                raise RunError(f"{self.pretrained} holds a {metadata.name}, not a {name}")
        elif "name" in self.model_fields_set and not (inherits_args and is_same_network):
            return self
        return self.model_copy(update={"name": name, "args": {**metadata.args, **self.args}})

    def resolve_for_inference(self) -> tuple[Self, WeightsMetadata]:
        """Take the network that the weights declare, unless the user's class replaces theirs."""
        model = self.resolve_location()
        metadata = model.read_metadata()
        name = metadata.name or model.name
        if not (_is_same_network(name, model.name) or (":" in name and ":" in model.name)):
            model = model.model_copy(update={"name": name, "args": {}})
        return model.apply_metadata(metadata, inherits_args=True), metadata

    def count_pretrained_classes(self, metadata: WeightsMetadata, key: str = "model") -> int | None:
        """Return the size of the pretrained head, or None if a file's head cannot be located."""
        path, count = self.get_weights_path(), metadata.num_classes
        if not path and NETWORKS.get(self.name) in BACKBONE_NETWORKS:
            raise RunError(f"{key}.pretrained: only the backbone of {self.name} is; give a path")
        if path and count is None and self.num_classes is None:
            network = self.create(_PROBE_CLASS_COUNT, key)
            weights = read_weights(path, network.state_dict().keys())
            head = weights.get(f"{find_head(network, _PROBE_CLASS_COUNT)}.weight")
            return None if head is None else len(head)
        if count == 0:
            raise RunError(f"{key}.pretrained: {self.get_weights_name()} has no classifier head")
        if count and self.num_classes not in (None, count):
            raise RunError(
                f"{key}.pretrained: {self.get_weights_name()} was trained on {count} classes, "
                f"not {self.num_classes}; set {key}.num_classes=null"
            )
        return count or self.num_classes

    def _factory(self, key: str) -> Callable[..., nn.Module]:
        if is_timm_location(self.pretrained):
            import timm

            return partial(timm.create_model, self.get_weights_name(), pretrained=True)
        if NETWORKS.get(self.name) in BACKBONE_NETWORKS:
            return partial(NETWORKS[self.name], pretrained=self.pretrained is True)
        if self.name in NETWORKS or (":" in self.name and not is_timm_location(self.name)):
            if self.pretrained is True:
                raise RunError(
                    f"{key}.pretrained: {self.name} has no published weights; give a path"
                )
            return NETWORKS.get(self.name) or find_class(f"{key}.name", self.name, nn.Module)
        import timm

        if not (is_timm_location(self.name) or timm.is_model(self.name)):
            hint = suggest(self.name, [*NETWORKS, *timm.list_models()])
            raise RunError(f"{key}.name: neither Headrace nor timm has {self.name}{hint}")
        return partial(timm.create_model, self.name, pretrained=self.pretrained is True)


def _is_same_network(name: str, other: str) -> bool:
    """A timm name may end in the tag of its weights, as in resnet18.a1_in1k."""
    return name == other if ":" in name else name.partition(".")[0] == other.partition(".")[0]


@contextmanager
def explain_input_errors(
    key: str, name: str, inputs: Tensor, size_key: str = "data.size"
) -> Iterator[None]:
    """Turn a network's failure on `inputs` into an error that names the keys to change."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        shape = "×".join(map(str, inputs.shape[1:]))
        raise RunError(
            f"{key}: {name} cannot take {shape} inputs ({error}). Change {size_key}; for a ViT, "
            f"{key}.args.img_size sets its size, and {key}.args.dynamic_img_size=true allows others"
        ) from error


@torch.no_grad()
def validate_training_sizes(
    network: nn.Module, key: str, name: str, data: DataConfig, device: torch.device
) -> None:
    """Run `network`, which must be in eval mode, once at each crop size of training."""
    for size, size_key in data.get_training_sizes().items():
        inputs = data.example_inputs(1, size).to(device)
        with explain_input_errors(key, name, inputs, size_key):
            network(inputs)


def place(network: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    """Move a network, whose convolutions may be 2D, 3D or both, to the device."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layer in network.to(device).modules():
        if isinstance(layer, _ConvNd) and (not channels_last or _needs_channels_first(layer)):
            # The loaders' batches are channels-last, and a convolution follows its input.
            layer.register_forward_pre_hook(_channels_first)
        elif channels_last:
            for parameter in layer.parameters(recurse=False):
                if parameter.ndim in layouts:
                    parameter.data = parameter.data.to(memory_format=layouts[parameter.ndim])
    return network


def _needs_channels_first(conv: _ConvNd) -> bool:
    """On the CPU, torch 2.11 to 2.14 corrupt the heap in this layer's channels-last backward pass.

    It happens with fewer input channels than a vector has lanes: 8 with AVX2, so 16 to be safe.
    """
    is_strided_pointwise = max(conv.kernel_size) == 1 and max(conv.stride) > 1
    return conv.weight.is_cpu and is_strided_pointwise and conv.weight.shape[1] < 16


def _channels_first(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].contiguous(), *inputs[1:])
