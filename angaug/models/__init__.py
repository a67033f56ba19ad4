"""Backbones, by name."""

from collections.abc import Callable
from functools import partial

from angaug.models.backbone import Backbone
from angaug.models.iresnet import IResNet
from angaug.models.mobilefacenet import MobileFaceNet
from angaug.models.small import SmallNet

# Each takes the embedding's width and the dropout rate.
BACKBONES: dict[str, Callable[[int, float], Backbone]] = {
    "resnet18": partial(IResNet, (2, 2, 2, 2)),
    "resnet50": partial(IResNet, (3, 4, 14, 3)),
    "resnet100": partial(IResNet, (3, 13, 30, 3)),
    "mobilefacenet": MobileFaceNet,
    "small": SmallNet,
}
