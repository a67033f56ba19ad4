"""Builds everything that a run consists of from its config."""

import dataclasses
import hashlib
import math
import os
import warnings
from dataclasses import dataclass
from functools import cached_property

import torch

from angaug.data.augment import ImageAugmentation
from angaug.data.demo import demo_sets
from angaug.data.faces import Faces, Images
from angaug.data.images import SIDE
from angaug.data.loader import Loader
from angaug.data.readers import read_faces
from angaug.errors import InputError
from angaug.evaluation.all_pairs import AllPairs
from angaug.evaluation.benchmarks import read_benchmark
from angaug.evaluation.results import Benchmark
from angaug.heads.augmented import AugmentedMarginHead
from angaug.models import BACKBONES
from angaug.models.backbone import Backbone
from angaug.ops.values import Margin
from angaug.training import hardware
from angaug.training.config import Config

_LR_AT_512 = {"sgd": 0.1, "adamw": 0.02}


@dataclass
class Run:
    config: Config  # with every automatic choice filled in
    device: torch.device
    faces: Faces
    loader: Loader
    benchmark: Benchmark | None
    val_loader: Loader | None
    augment: ImageAugmentation
    backbone: Backbone
    head: AugmentedMarginHead
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler
    batch_size: int
    steps: int
    peak_lr: float
    step: int = 0
    unlogged: list[torch.Tensor] = dataclasses.field(default_factory=list)  # the steps' results

    @property
    def steps_per_epoch(self) -> int:
        return len(self.faces) // self.batch_size

    @property
    def at_validation(self) -> bool:
        if self.step == 0:
            return self.config.val_untrained
        interval = math.ceil(self.config.val_every * self.steps_per_epoch)
        return self.step % interval == 0 or self.step == self.steps

    @cached_property
    def fingerprints(self) -> dict[str, tuple[str, list[float]]]:
        """What tells a set from another, wherever it lies: a text, and some images' brightness."""
        digest = hashlib.sha256(self.faces.labels.tobytes() + repr(self.faces.identities).encode())
        val = self.val_loader
        return {
            "data": (digest.hexdigest(), self.loader.check()),
            "val": (f"{len(val.images)} images", val.check()) if val else ("none", []),
        }

    def margin(self) -> Margin:
        """For the step about to be taken.

        m1 and m2 cost least at θ = π, which draws a young network into collapse. So m3, which costs
        the same everywhere, stands in for them at first, at their cost for a random embedding.
        """
        final, warmup = self.config.margin, self.config.margin_warmup * self.steps
        if self.step >= warmup:
            return final
        share = self.step / warmup
        m1, m2 = 1 + share * (final.m1 - 1), share * final.m2
        m3 = final.m3 + _cost_at_right_angle(final.m1, final.m2) - _cost_at_right_angle(m1, m2)
        return Margin(final.scale, m1, m2, max(0.0, m3))

    def learning_rate(self) -> float:
        """For the step about to be taken."""
        config, progress = self.config, self.step / self.steps
        rise = min(1.0, (self.step + 1) / max(1.0, config.warmup * self.steps))
        if config.schedule == "cosine":
            return self.peak_lr * rise * (1 + math.cos(math.pi * progress)) / 2
        return self.peak_lr * rise * 0.1 ** ((progress >= 5 / 8) + (progress >= 7 / 8))


def _cost_at_right_angle(m1: float, m2: float) -> float:
    turns, rest = divmod(m1 * math.pi / 2 + m2, math.pi)
    return 2 * turns - math.cos(rest)


def build_run(config: Config, sets: tuple[Faces, Benchmark | None] | None = None) -> Run:
    """`sets` stands in for the training and validation sets that the config names."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("training uses one device; start it without torchrun")
    device = hardware.pick_device(config.device)
    faces, benchmark = sets or _read_sets(config)
    torch.manual_seed(config.seed)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    backbone = BACKBONES[config.backbone](config.dim, config.dropout)
    if config.output_bias:
        backbone.learn_output_bias()
    backbone.to(device).channels_last()
    head = _build_head(config, faces).to(device)
    parameters = [p for part in (backbone, head) for p in part.parameters() if p.requires_grad]

    precision = hardware.pick_precision(device) if config.precision == "auto" else config.precision
    batch_size = min(
        len(faces), config.batch_size or _fitting_batch(config, backbone, head, precision)
    )
    workers = hardware.pick_workers(device, config.workers)
    steps = config.steps or math.ceil(config.epochs * (len(faces) // batch_size))
    # Linear scaling suits SGD, and the square root Adam.
    ratio = (batch_size / 512) ** (1.0 if config.optimizer == "sgd" else 0.5)
    lr = config.lr or _LR_AT_512[config.optimizer] * ratio
    config = dataclasses.replace(
        config, precision=precision, batch_size=batch_size, workers=workers, steps=steps, lr=lr
    )

    def loader(images: Images, side: int) -> Loader:
        options = {"assume_aligned": config.assume_aligned, "cache": True}
        loader = Loader(images, side, workers=workers, **options)
        loader.check()
        return loader

    return Run(
        config=config,
        device=device,
        faces=faces,
        loader=loader(faces.images, backbone.side),
        benchmark=benchmark,
        val_loader=loader(benchmark.images, SIDE) if benchmark else None,
        augment=ImageAugmentation(rotation=config.rotation, crop=config.crop, jitter=config.jitter),
        backbone=backbone,
        head=head,
        optimizer=_build_optimizer(config, parameters),
        scaler=torch.GradScaler(device.type, enabled=precision == "fp16"),
        batch_size=batch_size,
        steps=steps,
        peak_lr=lr,
    )


def _read_sets(config: Config) -> tuple[Faces, Benchmark | None]:
    if config.data is None:
        faces, others = demo_sets()
        return faces, AllPairs(others, "drawn faces")
    faces = read_faces(config.data, config.image_root)
    if len(faces.identities) < 2:
        raise InputError(f"{config.data} has one identity, and training needs at least two")
    if config.val is None:
        return faces, None
    return faces, read_benchmark(config.val, config.val_pairs, config.detector)


def _build_head(config: Config, faces: Faces) -> AugmentedMarginHead:
    with warnings.catch_warnings(action="ignore"):  # the run's banner says where Σ comes from
        return AugmentedMarginHead(
            config.dim,
            torch.from_numpy(faces.counts),
            config.margin,
            count=config.count if config.method == "angaug" else 0,
            strength=config.strength,
            rare_threshold=config.rare_threshold,
            rate=config.rate,
            backend=config.backend,
        )


def _fitting_batch(
    config: Config, backbone: Backbone, head: AugmentedMarginHead, precision: str
) -> int:
    class_row_mib = 2 * 4 * len(head.weight) / 2**20  # a row of the products, and its gradient
    parameters = sum(p.numel() for part in (backbone, head) for p in part.parameters())
    return hardware.pick_batch_size(
        head.weight.device,
        image_mib=backbone.image_mib * hardware.DTYPES[precision].itemsize / 4 + class_row_mib,
        fixed_mib=1024 + 16 * parameters / 2**20 + config.count * class_row_mib,
    )


def _build_optimizer(config: Config, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    if config.optimizer == "adamw":
        return torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)
    sgd = torch.optim.SGD(parameters, momentum=0.9, weight_decay=config.weight_decay, fused=True)
    # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step, as is usual.
    for parameter in parameters:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
