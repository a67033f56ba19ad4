"""Every setting of a run. Flags and the keys of a config file derive from these fields."""

import dataclasses
import difflib
import json
import math
import tomllib
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from angaug.errors import InputError
from angaug.models import BACKBONES
from angaug.ops import selection
from angaug.ops.values import Margin


def _setting(default: Any, help: str, **rules: Any) -> Any:
    """`rules` are `choices`, or the inclusive limits `least` and `most`, or `above`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


# A recipe lists what it changes. The fields' defaults are ArcFace's recipe for CASIA-WebFace.
_SMALL: dict[str, Any] = {
    "backbone": "small",
    "dim": 128,
    "dropout": 0.0,
    "batch_size": 128,
    "optimizer": "adamw",
    "weight_decay": 0.1,
    "schedule": "cosine",
    "warmup": 0.1,
    "scale": 24.0,
    "strength": 4.0,
}
RECIPES: dict[str, dict[str, Any]] = {
    "resnet50": {},
    "cpu": {**_SMALL, "epochs": 40.0, "val_every": 5.0},
    "demo": {**_SMALL, "epochs": 12.0, "val_every": 2.0, "val_untrained": True},
}


@dataclass(frozen=True, kw_only=True)
class Config:
    data: Path | None = _setting(None, "a folder per identity, train.rec, or a `path label` list")
    image_root: Path | None = _setting(None, "the folder that a list's paths start from")
    val: Path | None = _setting(None, "anything that `angaug eval --data` takes")
    val_pairs: Path | None = _setting(None, "a list of pairs among the images in --val")
    detector: Path | None = _setting(None, "YuNet's ONNX file; else it is fetched when needed")
    out: Path | None = _setting(None, "the run folder; else a new one under runs/")
    recipe: str = _setting("resnet50", "the defaults to start from", choices=tuple(RECIPES))
    method: str = _setting(
        "angaug", "combined is the same margin with no draws", choices=("angaug", "combined")
    )
    seed: int = _setting(0, "of the weights, data order and draws", least=0, most=2**63 - 1)

    backbone: str = _setting("resnet50", "the network", choices=tuple(BACKBONES))
    dim: int = _setting(512, "the embedding's width", least=2, most=8192)
    dropout: float = _setting(0.4, "before the last linear layer", least=0, most=0.95)
    output_bias: bool = _setting(False, "learn the last batch norm's bias, which risks collapse")

    scale: float = _setting(Margin.scale, "s, which multiplies the cosines")
    m1: float = _setting(Margin.m1, "multiplies the label's angle")
    m2: float = _setting(Margin.m2, "radians added to the label's angle")
    m3: float = _setting(Margin.m3, "subtracted from the label's cosine")
    margin_warmup: float = _setting(
        0.1, "share of the run over which m1 and m2 come in, against collapse", least=0, most=1
    )
    count: int = _setting(60, "M, the draws a step", least=1, most=65536)
    strength: float = _setting(1.0, "λ0, the draws' strength at the last step", least=0)
    rate: float = _setting(0.05, "α, the share of Σ that a batch replaces", above=0, most=1)
    rare_threshold: int = _setting(20, "an identity with at most this many images is rare", least=0)

    epochs: float = _setting(33.0, "passes over the data", above=0)
    steps: int | None = _setting(None, "steps to train for, in place of epochs", least=1)
    batch_size: int | None = _setting(None, "images a step; else what fits, up to 512", least=2)
    optimizer: str = _setting("sgd", "sgd has momentum 0.9", choices=("sgd", "adamw"))
    lr: float | None = _setting(None, "the peak learning rate; else scaled to the batch", above=0)
    weight_decay: float = _setting(5e-4, "of every parameter", least=0)
    schedule: str = _setting(
        "drops", "drops divides lr by 10 at 5/8 and 7/8 of the run", choices=("drops", "cosine")
    )
    warmup: float = _setting(0.0, "share of the run over which lr rises", least=0, most=1)
    clip: float = _setting(5.0, "the most that the backbone's gradient norm may be", above=0)

    rotation: float = _setting(5.0, "image rotation, in degrees either way", least=0, most=180)
    crop: float = _setting(0.05, "image zoom and shift, as a share of the side", least=0, most=0.5)
    jitter: float = _setting(0.1, "change of brightness, contrast and colour", least=0, most=0.75)
    assume_aligned: bool = _setting(False, "resize images of any size, and do not refuse them")

    device: str = _setting("auto", "cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one")
    precision: str = _setting(
        "auto", "of the backbone and the products", choices=("auto", "fp32", "fp16", "bf16")
    )
    backend: str = _setting("auto", "of the margin kernel", choices=selection.NAMES)
    workers: int | None = _setting(None, "processes that decode images", least=0, most=256)
    log_every: int = _setting(20, "steps between lines of metrics.jsonl", least=1)
    val_every: float = _setting(1.0, "epochs between validations and checkpoints", above=0)
    save_every: int | None = _setting(None, "steps between checkpoints, besides those", least=1)
    val_untrained: bool = _setting(False, "validate before the first step too")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        try:
            _ = self.margin
        except ValueError as error:
            raise InputError(str(error)) from None

    @property
    def margin(self) -> Margin:
        return Margin(self.scale, self.m1, self.m2, self.m3)

    def as_dict(self) -> dict[str, Any]:
        return {k: str(v) if isinstance(v, Path) else v for k, v in vars(self).items()}


def kind_of(field: dataclasses.Field[Any]) -> type:
    return typing.cast(type, (typing.get_args(field.type) or (field.type,))[0])


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    kind, rules = kind_of(field), field.metadata
    if value is None and field.default is None:
        return None
    if (kind, type(value)) in ((float, int), (Path, str)):
        value = kind(value)

    expected = None
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        expected = {int: "a whole number", float: "a number", bool: "true or false"}.get(
            kind, "text"
        )
    elif "choices" in rules and value not in rules["choices"]:
        expected = f"one of {', '.join(rules['choices'])}"
    elif isinstance(value, float) and not math.isfinite(value):
        expected = "finite"
    elif "above" in rules and value <= rules["above"]:
        expected = f"above {rules['above']}"
    elif "least" in rules and value < rules["least"]:
        expected = f"at least {rules['least']}"
    elif "most" in rules and value > rules["most"]:
        expected = f"at most {rules['most']}"
    if expected:
        raise InputError(f"--{field.name.replace('_', '-')} must be {expected}, got {value!r}")
    return value.expanduser() if isinstance(value, Path) else value


def make_config(flags: dict[str, Any], file: Path | None = None) -> Config:
    """Flags outrank the file, which outranks the recipe."""
    given: dict[str, Any] = {}
    for layer in (_read_file(file) if file else {}, flags):
        if layer.get("steps") is not None and "epochs" in layer and layer is flags:
            raise InputError("give --steps or --epochs, not both")
        given |= {"steps": None} | layer if "epochs" in layer else layer
    recipe = given.setdefault("recipe", "resnet50" if given.get("data") else "demo")
    config = Config(**(RECIPES.get(str(recipe), {}) | given))
    if config.val and not config.data:
        raise InputError("--val needs --data; the demo has a validation set of its own")
    if config.val_pairs and not config.val:
        raise InputError("--val-pairs needs --val, the folder of its images")
    return config


def _read_file(path: Path) -> dict[str, Any]:
    kind = path.suffix.lower()
    if kind not in (".toml", ".json"):
        raise InputError(f"{path}: a config file must be .toml or .json")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if kind == ".toml":
            pairs = tuple(tomllib.loads(text).items())
        else:
            pairs = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated key
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(pairs, tuple):
        raise InputError(f"{path} must hold settings by name, got a {type(pairs).__name__}")

    names, settings = [field.name for field in dataclasses.fields(Config)], {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name not in names:
            hint = "".join(
                f"; did you mean {n}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise InputError(f"{path}: there is no setting {key!r}{hint}")
        if name in settings:
            raise InputError(f"{path}: {name} is set twice")
        settings[name] = value
    return settings
