"""Everything that a run consists of."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from angaug import distributed
from angaug.data.augment import ImageAugmentation
from angaug.data.faces import Faces
from angaug.data.loader import Decoded, Loader
from angaug.evaluation.results import Benchmark
from angaug.heads.base import Head
from angaug.models.backbone import Backbone
from angaug.ops.margin import Margin
from angaug.training.config import Config
from angaug.training.optimizers import lr_factor
from angaug.training.order import Order
from angaug.training.skips import Skips

# What tells a set from another, wherever it lies: a text, and some images' brightness.
Fingerprint = tuple[str, list[float]]


def digest(faces: Faces) -> str:
    return hashlib.sha256(faces.labels.tobytes() + repr(faces.identities).encode()).hexdigest()


@dataclass
class Run:
    config: Config  # with every automatic choice filled in
    device: torch.device
    faces: Faces
    rare_classes: Tensor  # (C,) bool, on the device
    order: Order
    loader: Loader
    benchmark: Benchmark | None
    val_loader: Loader | None
    fingerprints: dict[str, Fingerprint]
    augment: ImageAugmentation
    backbone: Backbone
    network: Callable[[Tensor], Tensor]  # the backbone, under DDP and torch.compile if those apply
    head: Head
    optimizers: list[torch.optim.Optimizer]  # a second one is for the passes over rare identities
    peak_lrs: list[float]
    scaler: torch.GradScaler
    skips: Skips
    batch_size: int
    steps: int
    step: int = 0
    unlogged: list[Tensor] = field(default_factory=list)  # the steps' results

    @property
    def steps_per_epoch(self) -> int:
        return len(self.faces) // self.batch_size

    @property
    def loaders(self) -> list[Loader]:
        return [self.loader, self.val_loader] if self.val_loader is not None else [self.loader]

    def _validates(self, step: int) -> bool:
        interval = math.ceil(self.config.val_every * self.steps_per_epoch)
        return step % interval == 0 or step == self.steps

    @property
    def at_validation(self) -> bool:
        return self._validates(self.step) if self.step else self.config.val_untrained

    def logs(self, step: int) -> bool:
        """Whether there is a line of metrics once this many steps are taken."""
        return step == 1 or step % self.config.log_every == 0 or self._validates(step)

    def batches(self) -> Iterator[Decoded]:
        """This rank's share of each batch that is left."""
        place = distributed.rank(), distributed.ranks()
        order = self.order.batches(range(self.step, self.steps))
        shares = (batch[distributed.share(len(batch), *place)] for batch in order)
        return self.loader.batches(shares, pin=self.device.type == "cuda")

    def optimizer_at(self, step: int) -> tuple[torch.optim.Optimizer, float]:
        """With its learning rate."""
        which = -1 if self.order.in_rare_pass(step) else 0
        lr = self.peak_lrs[which] * lr_factor(self.config, step, self.steps)
        return self.optimizers[which], lr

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


def _cost_at_right_angle(m1: float, m2: float) -> float:
    turns, rest = divmod(m1 * math.pi / 2 + m2, math.pi)
    return 2 * turns - math.cos(rest)
