"""Backbones, by name. Reading the names does not import torch."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from angaug.models.backbone import Backbone

RESNETS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 14, 3),
    "resnet100": (3, 13, 30, 3),
    "resnet200": (6, 26, 60, 6),
}


def _build(name: str, *arguments: Any) -> "Backbone":
    return cast("Backbone", pkgutil.resolve_name(f"angaug.models.{name}")(*arguments))


# Each takes the embedding's width and the dropout rate.
BACKBONES: dict[str, Callable[[int, float], "Backbone"]] = {
    **{name: partial(_build, "iresnet:IResNet", blocks) for name, blocks in RESNETS.items()},
    "mobilefacenet": partial(_build, "mobilefacenet:MobileFaceNet"),
    "small": partial(_build, "small:SmallNet"),
}
