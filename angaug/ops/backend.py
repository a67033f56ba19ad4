"""What a back end supplies, and the arrays that pass between its steps.

The steps serve any range of classes: `weight` may be a shard, with `labels` counted from its first
class. A label outside the range is "not here": it matches no column, and its logit is NaN. To join
ranges, concatenate their sums, give every range each label's logit from the one that owns it, and
add up their gradients of the embeddings.

The fields of `targets`, `sums` and `terms` are described in csrc/margin.h.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from angaug.ops import checks

MIN_NORM = 1e-12
MAX_COSINE = 1 - 1e-13
MASKED = -1e30


class Batch(NamedTuple):
    """The inputs: contiguous, on one device, and float32 or (the `torch` back end only) float64."""

    embeddings: Tensor  # (B, D)
    weight: Tensor  # (C, D)
    labels: Tensor  # (B,) int64
    augment: Tensor | None  # (B,) bool, or None for every row
    draws: Tensor  # (M, D), with M = 0 for no noise
    margin: list[float]  # scale, m1, m2, m3
    precision: torch.dtype  # the narrowest type that the matrix products may use
    whole: bool = True  # False for a shard, where a label that is not here is no error

    @property
    def slots(self) -> int:
        """The pairs that a row has room for."""
        return self.draws.shape[0] or 1


class Saved(NamedTuple):
    """What forward leaves for backward."""

    products: Tensor  # (B + M, C padded): A above P, in the back end's own order
    inverse_norms: Tensor  # (C padded,)
    targets: Tensor  # (B, slots, 4) float64: r, cosine, logit, slope
    terms: Tensor  # (B, slots, 4): gain, offset, d_target, radial
    operands: Tensor  # the matrix products' inputs, where a back end keeps copies


class Upstream(NamedTuple):
    """The gradient that arrives, to be multiplied by `factor`."""

    values: Tensor  # (B, slots, C) of the logits; (B,) of the rows' losses, or () for all of them
    factor: float = 1.0

    @property
    def of_logits(self) -> bool:
        return self.values.dim() == 3

    @property
    def step(self) -> int:
        """From one row's value to the next."""
        return min(self.values.dim(), 1)


class Gradients(NamedTuple):
    """Where backward writes. None is not wanted."""

    embeddings: Tensor | None
    weight: Tensor | None


def padded(classes: int) -> int:
    return (classes + 31) // 32 * 32


def merge_sums(sums: Tensor) -> Tensor:
    """Adds (ranges, B, slots, 3) sums over the ranges."""
    shifts = sums[..., :1]
    shift = shifts.amax(0)
    return torch.cat([shift, (sums[..., 1:] * (shifts - shift).exp2()).sum(0)], dim=2)


def reduce(losses: Tensor, reduction: str) -> Tensor:
    """The mean of no rows is 0, not NaN, so that an empty batch cannot spoil a run."""
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and len(losses) else losses.sum()


class Backend(ABC):
    """No step is given an empty batch."""

    description: str

    @staticmethod
    def large_empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """For the arrays that grow with the classes."""
        return like.new_empty(shape)

    def allocate(self, batch: Batch) -> Saved:
        rows, stride = batch.embeddings.shape[0], padded(batch.weight.shape[0])
        new = batch.embeddings.new_empty
        return Saved(
            products=self.large_empty(batch.embeddings, (rows + batch.draws.shape[0], stride)),
            inverse_norms=new((stride,)),
            targets=self.allocate_targets(batch.embeddings, (rows, batch.slots, 4)),
            terms=new((rows, batch.slots, 4)),
            operands=self.allocate_operands(batch),
        )

    def allocate_targets(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape, dtype=torch.float64)

    def allocate_operands(self, batch: Batch) -> Tensor:
        return batch.embeddings.new_empty((0,))

    def check_labels(self, batch: Batch) -> None:
        """Raises for a label that is out of range: at once, or on a GPU at a later call."""
        checks.label_range(batch.labels, batch.weight.shape[0])

    def loss(self, batch: Batch, saved: Saved, reduction: str) -> Tensor:
        """Over these classes alone."""
        return reduce(self.finish(batch, saved, self.partial_sums(batch, saved)), reduction)

    @abstractmethod
    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        """The (M, D) draws."""

    @abstractmethod
    def partial_sums(self, batch: Batch, saved: Saved) -> Tensor:
        """Fills `saved` but for its terms. Returns (ranges, B, slots, 3): shift, total, moment."""

    @abstractmethod
    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        """Adds the sums over ranges and fills the terms. Returns each row's loss."""

    @abstractmethod
    def logits(self, batch: Batch, saved: Saved) -> Tensor:
        """Fills `saved` but for its terms. Returns (B, slots, C)."""

    @abstractmethod
    def backward(self, batch: Batch, saved: Saved, upstream: Upstream, out: Gradients) -> None:
        """Writes the gradients, and leaves `saved` as it is."""
