"""Every setting of a run. Flags and the keys of a config file derive from these fields."""

import contextlib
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
from angaug.heads import COVARIANCES
from angaug.models import BACKBONES
from angaug.ops import BACKENDS
from angaug.ops.margin import Margin
from angaug.training.recipes import FUSED, METHODS, RECIPES, defaults


def _setting(default: Any, help: str, **rules: Any) -> Any:
    """`rules` are `choices`, or the inclusive limits `least` and `most`, or `above`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


# Neither kind of setting changes what a run is, so they may differ when it goes on. The sets are
# compared by their content and not their place, and the length of the run in steps. The first kind
# may differ between ranks too.
LOCAL = {
    *("data", "image_root", "val", "val_pairs", "detector", "init", "out", "recipe", "epochs"),
    *("device", "backend", "workers", "tensorboard"),
}
FREE = LOCAL | {"accumulate", "compile", "log_every", "val_every", "val_untrained", "save_every"}
_OPTIMIZERS = ("sgd", "adam", "adamw", "ranger")


@dataclass(frozen=True, kw_only=True)
class Config:
    data: Path | None = _setting(None, "a folder per identity, train.rec, or a `path label` list")
    image_root: Path | None = _setting(None, "the folder that a list's paths start from")
    val: Path | None = _setting(None, "anything that `angaug eval --data` takes")
    val_pairs: Path | None = _setting(None, "a list of pairs among the images in --val")
    detector: Path | None = _setting(None, "YuNet's ONNX file; else it is fetched when needed")
    out: Path | None = _setting(None, "the run folder; else a new one under runs/")
    recipe: str = _setting("resnet50", "the defaults to start from", choices=tuple(RECIPES))
    method: str = _setting("angaug", "combined is angaug with no draws", choices=tuple(METHODS))
    init: Path | None = _setting(None, "a run or an arcface_torch checkpoint to fine-tune")
    seed: int = _setting(0, "of the weights, data order and draws", least=0, most=2**63 - 1)

    backbone: str = _setting("resnet50", "the network", choices=tuple(BACKBONES))
    dim: int = _setting(512, "the embedding's width", least=2, most=8192)
    dropout: float = _setting(0.4, "before the last linear layer", least=0, most=0.95)
    output_bias: bool = _setting(False, "learn the last batch norm's bias, which risks collapse")

    scale: float = _setting(Margin.scale, "s, which multiplies the cosines")
    m1: float = _setting(Margin.m1, "multiplies the label's angle")
    m2: float = _setting(Margin.m2, "radians added to the label's angle")
    m3: float = _setting(Margin.m3, "subtracted from the label's cosine; AdaFace's m")
    margin_warmup: float = _setting(
        0.1, "share of the run over which m1 and m2 come in, against collapse", least=0, most=1
    )
    count: int = _setting(60, "M, the draws a step", least=1, most=65536)
    strength: float = _setting(1.0, "λ0, the draws' strength at the last step", least=0)
    rate: float = _setting(0.05, "α, the share of Σ that a batch replaces", above=0, most=1)
    covariance_of: str = _setting(
        "residuals", "what Σ is; the last two are controls", choices=COVARIANCES
    )
    sample_rate: float = _setting(
        1.0, "the share of the classes that a step uses (Partial FC)", above=0, most=1
    )
    center_weight: float = _setting(0.003, "λ of --method center", least=0)
    ftl_penalty: float = _setting(0.25, "of the logits' mean square, in --method ftl", least=0)
    ftl_pretrain: float = _setting(0.6, "share of the run before FTL's stages", least=0, most=1)

    rare_threshold: int = _setting(20, "an identity with at most this many images is rare", least=0)
    drop_rare: bool = _setting(False, "leave the rare identities out")
    oversample: int = _setting(
        1, "repeat a rare identity's images until it has this many", least=1, most=1000
    )
    passes: str = _setting(
        "mixed",
        "alternate takes whole passes over normal and rare identities in turn",
        choices=("mixed", "alternate"),
    )

    epochs: float = _setting(33.0, "passes over the data", above=0)
    steps: int | None = _setting(None, "steps to train for, in place of epochs", least=1)
    batch_size: int | None = _setting(
        None, "images a step, over all ranks; else what fits, up to 512", least=2
    )
    accumulate: int = _setting(1, "take each batch in this many pieces, to save memory", least=1)
    optimizer: str = _setting("sgd", "sgd has momentum 0.9", choices=_OPTIMIZERS)
    lr: float | None = _setting(None, "the peak learning rate; else scaled to the batch", above=0)
    rare_optimizer: str | None = _setting(
        None, "another for the passes over rare identities", choices=_OPTIMIZERS
    )
    rare_lr: float | None = _setting(None, "the peak learning rate of those passes", above=0)
    weight_decay: float = _setting(5e-4, "of every parameter", least=0)
    schedule: str = _setting(
        "drops",
        "drops divides lr by 10 at 5/8 and 7/8 of the run, and paper at 1/3, 2/3 and 14/15",
        choices=("drops", "paper", "cosine"),
    )
    warmup: float = _setting(0.0, "share of the run over which lr rises", least=0, most=1)
    clip: float = _setting(5.0, "the most that the backbone's gradient norm may be", above=0)

    rotation: float = _setting(5.0, "image rotation, in degrees either way", least=0, most=180)
    crop: float = _setting(0.05, "image zoom and shift, as a share of the side", least=0, most=0.5)
    jitter: float = _setting(0.1, "change of brightness, contrast and colour", least=0, most=0.75)
    augment_images: str = _setting("all", "of which identities", choices=("all", "normal"))
    assume_aligned: bool = _setting(False, "resize images of any size, and do not refuse them")

    device: str = _setting("auto", "cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one")
    precision: str = _setting(
        "auto", "of the backbone and the products", choices=("auto", "fp32", "fp16", "bf16")
    )
    backend: str = _setting("auto", "of the margin kernel", choices=BACKENDS)
    compile: bool = _setting(False, "torch.compile the backbone")
    workers: int | None = _setting(None, "processes that decode images", least=0, most=256)
    log_every: int = _setting(20, "steps between lines of metrics.jsonl", least=1)
    val_every: float = _setting(1.0, "epochs between validations and checkpoints", above=0)
    save_every: int | None = _setting(None, "steps between checkpoints, besides those", least=1)
    val_untrained: bool = _setting(False, "validate before the first step too")
    tensorboard: bool = _setting(True, "write TensorBoard logs in the run folder")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        try:
            _ = self.margin
        except ValueError as error:
            raise InputError(str(error)) from None
        if self.passes == "mixed" and (self.rare_optimizer or self.rare_lr):
            raise InputError("--rare-optimizer and --rare-lr need --passes alternate")
        if self.sample_rate < 1 and METHODS[self.method].head != FUSED:
            raise InputError(f"--sample-rate needs the fused op, which {self.method} does not use")
        if self.sample_rate < 1 and "ranger" in (self.optimizer, self.rare_optimizer):
            raise InputError("--sample-rate cannot be used with ranger, which moves every centre")
        if self.sample_rate < 1 and self.backend == "reference":
            raise InputError("--sample-rate cannot be used with --backend reference")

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
    if given.get("init"):
        given = _with_architecture(given)
    small = given.get("init") and given["backbone"] == "small"
    recipe = given.setdefault(
        "recipe", "demo" if not given.get("data") else "cpu" if small else "resnet50"
    )
    base = defaults(str(recipe), str(given.get("method")))
    if given.get("passes") == "mixed":
        base |= {"rare_optimizer": None, "rare_lr": None}
    config = Config(**(base | given))
    if config.val and not config.data:
        raise InputError("--val needs --data; the demo has a validation set of its own")
    if config.val_pairs and not config.val:
        raise InputError("--val-pairs needs --val, the folder of its images")
    return config


def _with_architecture(given: dict[str, Any]) -> dict[str, Any]:
    from angaug.training.start import read_start  # with torch, which reading flags does not need

    start = read_start(typing.cast(Path, Config(init=given["init"]).init))
    found = {"backbone": start.name, "dim": start.backbone.dim}
    for name, value in found.items():
        if given.get(name, value) != value:
            raise InputError(f"--{name} is {given[name]}, but --init {given['init']} has {value}")
    return given | found


def _field_named(key: str, place: str = "") -> dataclasses.Field[Any]:
    fields = {field.name: field for field in dataclasses.fields(Config)}
    name = key.strip().lower().replace("-", "_")
    if name not in fields:
        hint = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, fields, 1))
        raise InputError(f"{place}there is no setting {key!r}{hint}")
    return fields[name]


def parse_setting(key: str, text: str) -> tuple[str, Any]:
    """A setting's name and value, from their spelling on a command line."""
    field, value = _field_named(key), text.strip()
    with contextlib.suppress(ValueError):  # the check then says what it should have been
        kind = kind_of(field)
        value = json.loads(value.lower()) if kind is bool else kind(value)
    return field.name, _checked(field, value)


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

    settings = {}
    for key, value in pairs:
        name = _field_named(key, f"{path}: ").name
        if name in settings:
            raise InputError(f"{path}: {name} is set twice")
        settings[name] = value
    return settings
