"""Named sets of defaults.

Each lists only what it changes of `Config`'s, which are ArcFace's recipe for CASIA-WebFace.
"""

from typing import Any, NamedTuple

Settings = dict[str, Any]

_SMALL: Settings = {
    "backbone": "small",
    "dim": 128,
    "dropout": 0.0,
    "batch_size": 128,
    "optimizer": "adamw",
    "weight_decay": 0.1,
    "schedule": "cosine",
    "warmup": 0.1,
    "scale": 24.0,
}
RECIPES: dict[str, Settings] = {
    "resnet50": {},
    "paper": {
        "batch_size": 64,
        "steps": 30_000,
        "schedule": "paper",
        "passes": "alternate",
        "rare_optimizer": "adam",
        "rare_lr": 0.01,  # the paper's 0.1 does badly; see docs/accuracy.md
        "augment_images": "normal",
        "jitter": 0.0,
    },
    "cpu": {**_SMALL, "epochs": 40.0, "val_every": 5.0},
    "demo": {**_SMALL, "strength": 4.0, "epochs": 12.0, "val_every": 2.0, "val_untrained": True},
}
SMALL_RECIPES = ("cpu", "demo")


class Method(NamedTuple):
    head: str  # a `Head` in angaug.heads, as module:class
    published: Settings
    small: Settings  # for the small recipes; docs/accuracy.md says how these were chosen


FUSED = "augmented:AugmentedMarginHead"
METHODS: dict[str, Method] = {
    "angaug": Method(FUSED, {}, {}),
    "combined": Method(FUSED, {}, {}),
    "arcface": Method(FUSED, {"m2": 0.5, "m3": 0.0}, {}),
    "cosface": Method(FUSED, {"m2": 0.0, "m3": 0.35}, {}),
    "sphereface": Method(FUSED, {"m1": 1.35, "m2": 0.0, "m3": 0.0}, {"m1": 1.2}),
    "adaface": Method("adaface:AdaFaceHead", {"m3": 0.4}, {}),
    "softmax": Method("softmax:SoftmaxHead", {}, {"weight_decay": 1.0}),
    "center": Method("center:CenterHead", {}, {"weight_decay": 1.0}),
    "ftl": Method("ftl:FtlHead", {}, {"weight_decay": 1.0}),
}


def defaults(recipe: str, method: str) -> Settings:
    """An unknown name has none, and is refused by `Config`."""
    _, published, small = METHODS.get(method, METHODS["angaug"])
    return published | RECIPES.get(recipe, {}) | (small if recipe in SMALL_RECIPES else {})
