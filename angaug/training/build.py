"""Builds a run from its config."""

import dataclasses
import inspect
import math
import pkgutil
import warnings
from typing import Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from angaug import distributed
from angaug.data.augment import ImageAugmentation
from angaug.data.demo import demo_sets
from angaug.data.faces import Faces
from angaug.data.images import SIDE
from angaug.data.loader import Loader
from angaug.data.readers import read_faces
from angaug.errors import InputError
from angaug.evaluation.all_pairs import AllPairs
from angaug.evaluation.benchmarks import read_benchmark
from angaug.evaluation.results import Benchmark
from angaug.heads.augmented import AugmentedMarginHead
from angaug.heads.base import Head
from angaug.heads.sharded import ShardedMarginHead
from angaug.models import BACKBONES
from angaug.models.backbone import Backbone
from angaug.training import hardware
from angaug.training.config import Config
from angaug.training.optimizers import build_optimizer, default_lr
from angaug.training.order import Order
from angaug.training.recipes import METHODS
from angaug.training.run import Run, digest
from angaug.training.skips import Skips
from angaug.training.start import Start, read_start


def build_run(config: Config, sets: tuple[Faces, Benchmark | None] | None = None) -> Run:
    """`sets` stands in for the training and validation sets that the config names."""
    device = hardware.pick_device(config.device)
    faces, benchmark = sets or _read_sets(config)
    start = read_start(config.init) if config.init else None
    torch.manual_seed(config.seed)
    torch.backends.cudnn.benchmark = True
    backbone = BACKBONES[config.backbone](config.dim, config.dropout)
    if start:
        backbone.load_state_dict(start.backbone.state_dict())
    if config.output_bias:
        backbone.learn_output_bias()
    backbone.to(device).channels_last()
    head = _build_head(config, faces, start).to(device)
    config = _settle(config, faces, backbone, head)
    batch_size = cast(int, config.batch_size)

    parameters = [p for part in (backbone, head) for p in part.parameters() if p.requires_grad]
    names = filter(None, (config.optimizer, config.rare_optimizer))
    optimizers = [build_optimizer(name, parameters, config.weight_decay) for name in names]
    if isinstance(head, ShardedMarginHead) and config.sample_rate < 1:
        for optimizer in optimizers:
            head.update_sampled_rows_only(optimizer)

    options: dict[str, Any] = {"workers": config.workers, "assume_aligned": config.assume_aligned}
    loader = Loader(faces.images, backbone.side, cache=True, **options)
    val = Loader(benchmark.images, SIDE, cache=True, **options) if benchmark else None
    sizes = [each.abs().sum().item() for each in start.backbone.parameters()] if start else []
    return Run(
        config=config,
        device=device,
        faces=faces,
        rare_classes=torch.from_numpy(faces.counts <= config.rare_threshold).to(device),
        order=Order(faces, config, batch_size),
        loader=loader,
        benchmark=benchmark,
        val_loader=val,
        fingerprints={
            "data": (digest(faces), loader.check()),
            "val": ("none", []) if val is None else (f"{len(val.images)} images", val.check()),
            "init": (start.name if start else "none", sizes),
        },
        augment=ImageAugmentation(rotation=config.rotation, crop=config.crop, jitter=config.jitter),
        backbone=backbone,
        network=_wrap(backbone, config.compile),
        head=head,
        optimizers=optimizers,
        peak_lrs=list(filter(None, (config.lr, config.rare_lr))),
        scaler=torch.GradScaler(device.type, enabled=config.precision == "fp16"),
        skips=Skips(device),
        batch_size=batch_size,
        steps=cast(int, config.steps),
    )


def read_training_set(config: Config) -> Faces:
    faces = read_faces(config.data, config.image_root) if config.data else demo_sets()[0]
    if config.drop_rare:
        faces = faces.only(faces.counts > config.rare_threshold)
    if len(faces.identities) < 2:
        has = "fewer than two normal identities" if config.drop_rare else "one identity"
        raise InputError(f"{config.data or 'the demo'} has {has}, and training needs at least two")
    return faces


def _read_sets(config: Config) -> tuple[Faces, Benchmark | None]:
    faces = read_training_set(config)
    if config.data is None:
        return faces, AllPairs(demo_sets()[1], "drawn faces")
    if config.val is None:
        return faces, None
    return faces, read_benchmark(config.val, config.val_pairs, config.detector)


def _build_head(config: Config, faces: Faces, start: Start | None) -> Head:
    kind = pkgutil.resolve_name(f"angaug.heads.{METHODS[config.method].head}")
    known = vars(config) | {
        "class_counts": torch.from_numpy(faces.counts),
        "margin": config.margin,
        "count": config.count if config.method == "angaug" else 0,
        "covariance": start.covariance if start else None,
        "seed": None,
    }
    settings = {name: known[name] for name in inspect.signature(kind).parameters}
    if kind is AugmentedMarginHead and (distributed.ranks() > 1 or config.sample_rate < 1):
        if len(faces.identities) < distributed.ranks():
            raise InputError(f"{len(faces.identities)} identities are fewer than the ranks")
        kind, settings["sample_rate"] = ShardedMarginHead, config.sample_rate
    with warnings.catch_warnings(action="ignore"):  # the run's banner says where Σ comes from
        return cast(Head, kind(**settings))


def _settle(config: Config, faces: Faces, backbone: Backbone, head: Head) -> Config:
    """Makes the choices that were left open. Those that change the result are rank 0's."""
    device, pieces = head.weight.device, distributed.ranks() * config.accumulate
    precision = hardware.pick_precision(device) if config.precision == "auto" else config.precision
    fitting = min(512, pieces * _fitting_batch(config, backbone, head, precision))
    precision, batch_size = distributed.from_first(
        (precision, min(len(faces), config.batch_size or fitting))
    )
    if batch_size < 2 * pieces:
        raise InputError(
            f"a batch of {batch_size} images cannot be split in {pieces} (ranks times "
            "--accumulate), since batch norm needs two images in each piece"
        )
    rare = config.rare_optimizer
    return dataclasses.replace(
        config,
        precision=precision,
        batch_size=batch_size,
        workers=hardware.pick_workers(device, config.workers),
        steps=config.steps or math.ceil(config.epochs * (len(faces) // batch_size)),
        lr=config.lr or default_lr(config.optimizer, batch_size, config),
        rare_lr=config.rare_lr or (default_lr(rare, batch_size, config) if rare else None),
    )


def _fitting_batch(config: Config, backbone: Backbone, head: Head, precision: str) -> int:
    """For one card. A row of the products and its gradient is held for every rank's images."""
    class_row_mib = 2 * 4 * config.sample_rate * len(head.weight) / 2**20
    parameters = sum(p.numel() for part in (backbone, head) for p in part.parameters())
    image_mib = backbone.image_mib * hardware.DTYPES[precision].itemsize / 4
    return hardware.pick_batch_size(
        head.weight.device,
        image_mib=image_mib + distributed.ranks() * class_row_mib,
        fixed_mib=1024 + 16 * parameters / 2**20 + config.count * class_row_mib,
    )


def _wrap(backbone: Backbone, compile: bool) -> Any:
    """The head is never wrapped: its kernel is fused already, and its classes may be sharded."""
    network: Any = backbone
    if distributed.ranks() > 1:
        network = DistributedDataParallel(backbone, gradient_as_bucket_view=True)
    return torch.compile(network) if compile else network
