"""Networks and layers."""

from collections.abc import Callable
from functools import partial

from torch import nn

from .atomnas import AtomNas, published
from .cifar_resnet import CifarResNet
from .fpn import Fpn
from .hrnas import HrNas
from .scalable_networks import MobileNetV1, MobileNetV2, ResNet
from .video import I3d, Tam, Tsn

# Each takes `num_classes` and the recipe's `model.args`. Any other name is looked up in timm.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    f"resnet{depth}": partial(CifarResNet, depth=depth) for depth in (8, 20, 32, 44, 56, 110)
}
NETWORKS |= {
    "fpn": Fpn,
    "tsn": Tsn,
    "tam": Tam,
    "i3d": I3d,
    "slimmable_mobilenet_v1": MobileNetV1,
    "slimmable_mobilenet_v2": MobileNetV2,
    "slimmable_resnet": ResNet,
    "atomnas": AtomNas,
    **{f"atomnas_{x}": partial(AtomNas, **published(x)) for x in "abc"},
    **{f"atomnas_{x}_plus": partial(AtomNas, **published(x), plus=True) for x in "abc"},
    "hrnas_keypoints": partial(HrNas, num_classes=17, head_std=0.001),
    "hrnas_segmentation": partial(HrNas, num_classes=19),
}

# Their `pretrained` argument loads a timm backbone, and leaves the head untrained.
BACKBONE_NETWORKS = (Fpn, Tsn, Tam, I3d)

__all__ = ["BACKBONE_NETWORKS", "NETWORKS", "CifarResNet", "Fpn", "I3d", "Tam", "Tsn"]
