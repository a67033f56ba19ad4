"""Backbones, by name."""

from collections.abc import Callable
from functools import partial

from angaug.models.backbone import Backbone
from angaug.models.iresnet import IResNet
from angaug.models.small import SmallNet

# Each takes the embedding's width and the dropout rate.
BACKBONES: dict[str, Callable[[int, float], Backbone]] = {
    "resnet50": partial(IResNet, (3, 4, 14, 3)),
    "small": SmallNet,
}
