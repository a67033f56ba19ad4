"""The classifier head that lends the normal identities' variation to the rare ones."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from angaug.heads import COVARIANCES
from angaug.heads import covariance as sigma
from angaug.heads.base import Head, Rows, new_weight
from angaug.ops import checks
from angaug.ops.functional import DEFAULT_MARGIN, margin_loss
from angaug.ops.margin import Margin
from angaug.ops.values import Gaussian, seed_tensor

_SOURCES = {
    "normal": "Σ is learnt from the normal identities",
    "given": "no identity is normal, so Σ is the starting run's",
    "largest": "no identity is normal, so Σ is learnt from those with the most images",
}


class AugmentedMarginHead(Head):
    """Owns the class centres, `weight`, and the shared covariance Σ, `covariance`.

    Args:
        dim: the embeddings' width.
        class_counts: each identity's number of training images, in the order of the labels.
        count: the draws a step, M. With 0 this is a plain margin head.
        strength: λ0. Draws come from N(0, λ0 · progress · Σ).
        rare_threshold: an identity with at most this many images is rare, and gets draws.
        rate: α, the share of Σ that each batch's estimate replaces.
        covariance: a (dim, dim) Σ to start from. It stays fixed if no identity is normal.
        covariance_of: the normal identities' "residuals", or their "centres". Two controls keep
            only the residuals' trace: "isotropic" spreads it evenly, and "shrink" makes no draws
            but scales the rare rows' cosines as draws do on average.
        seed: of the draws. None takes one from torch's generator.

    Attributes:
        source: where Σ comes from. "normal" identities; failing those, "given"; failing that,
            the "largest" identities; and if all have one image, "none": there are no draws.
        start_share: the share of Σ that is still its random start.
    """

    covariance: Tensor
    start_share: Tensor
    class_counts: Tensor
    given: Tensor
    seed: Tensor
    step: Tensor
    rare: Tensor
    donor: Tensor

    def __init__(
        self,
        dim: int,
        class_counts: Sequence[int] | Tensor,
        margin: Margin = DEFAULT_MARGIN,
        count: int = 60,
        strength: float = 1.0,
        rare_threshold: int = 20,
        *,
        rate: float = 0.05,
        covariance: Tensor | None = None,
        covariance_of: str = "residuals",
        seed: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        checks.whole("dim", dim, least=1)
        checks.whole("count", count, least=0)
        checks.whole("rare_threshold", rare_threshold, least=0)
        checks.within("strength", strength, math.inf)
        checks.within("rate", rate, 1)
        if not isinstance(margin, Margin):
            raise TypeError(f"margin must be an angaug.Margin, got {margin!r}")
        if covariance_of not in COVARIANCES:
            raise ValueError(f"covariance_of must be one of {COVARIANCES}, got {covariance_of!r}")
        self.covariance_of = covariance_of
        counts = _validated_counts(class_counts)
        self.margin, self.count, self.strength = margin, count, strength
        self.rare_threshold, self.rate, self.backend = rare_threshold, rate, backend

        self.weight = self._new_weight(len(counts), dim)
        device, given = self.weight.device, covariance is not None
        start = sigma.random_start(dim) if covariance is None else sigma.validated(covariance, dim)
        self.register_buffer("covariance", start.to(device))
        self.register_buffer("start_share", torch.tensor(not given, dtype=torch.float32))
        self.register_buffer("class_counts", counts.to(device))
        self.register_buffer("given", torch.tensor(given))
        self.register_buffer("seed", seed_tensor(seed, device))
        self.register_buffer("step", torch.tensor(0))
        self._assign_roles()
        if count and self.source == "none" and self.rare.any():
            warnings.warn(
                "angaug cannot augment: no identity has two images, so there is no variation to "
                "learn. Training uses the plain margin loss. Pass covariance= to supply one.",
                stacklevel=2,
            )

    def _new_weight(self, classes: int, dim: int) -> nn.Parameter:
        return new_weight(classes, dim)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        progress: float | Tensor | None = None,
        *,
        reduction: str = "mean",
    ) -> Tensor:
        """The loss. `progress`, step / steps, is needed in training mode.

        In eval mode this is the plain margin loss, and nothing changes.
        """
        checks.batch(embeddings, self.weight, labels)
        noise = augment = None
        if self.training:
            if progress is None:
                raise ValueError("progress is needed in training mode: pass progress=step / steps")
            progress = checks.scalar("progress", progress, 1, torch.float32, self.weight.device)
            # The op reports a label that is out of range; until then it must not be an index.
            classes = labels.long().clamp(0, len(self.class_counts) - 1)
            if self.count and self.source != "none":
                noise, augment = self._noise(self.strength * progress), self.rare[classes]
        loss = self._loss(embeddings, labels, noise, augment, reduction)
        if noise is not None and self.source != "given":
            self._anneal(embeddings.detach(), classes, self.holds(labels))
        if self.training:
            self.step.add_(1)
        return loss

    def _noise(self, strength: Tensor) -> Gaussian | Tensor:
        covariance = self.covariance
        if self.covariance_of == "shrink":
            return F.pad((strength * covariance.trace()).sqrt().view(1, 1), (len(covariance), 0))
        if self.covariance_of == "isotropic":
            covariance = covariance.diagonal().mean().expand(len(covariance)).diag()
        return Gaussian(sigma.factorise(covariance), self.count, strength, self.seed + self.step)

    def _operands(self, embeddings: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The "shrink" control has one draw, along an axis that is added here and nothing uses."""
        if (
            self.covariance_of == "shrink"
            and self.training
            and self.count
            and self.source != "none"
        ):
            return F.pad(embeddings, (0, 1)), F.pad(weight, (0, 1))
        return embeddings, weight

    def _loss(
        self,
        embeddings: Tensor,
        labels: Tensor,
        noise: Gaussian | Tensor | None,
        augment: Tensor | None,
        reduction: str,
    ) -> Tensor:
        return margin_loss(
            *self._operands(embeddings, self.weight),
            labels,
            noise,
            margin=self.margin,
            augment=augment,
            reduction=reduction,
            backend=self.backend,
        )

    def _anneal(self, embeddings: Tensor, classes: Tensor, valid: Tensor) -> None:
        shares = (self.donor[classes] & valid) / self.class_counts[classes].clamp(min=1).float()
        centres = self.weight.detach()[(classes - self.first_class).where(valid, 0)]
        vectors = F.normalize(centres.float())
        if self.covariance_of != "centres":
            vectors = F.normalize(embeddings.float()) - vectors
        estimate, total = sigma.estimate(vectors, shares)
        rate = (total > 0).float() * self.rate
        self.covariance.lerp_(estimate, rate)
        self.start_share.mul_(1 - rate)

    def _assign_roles(self) -> None:
        rare = self.class_counts <= self.rare_threshold
        donor, self.source = ~rare, "normal"
        if not donor.any() and self.given:
            self.source = "given"
        elif not donor.any():
            donor = sigma.best_photographed(self.class_counts)
            self.source = "largest" if donor.any() else "none"
        self.register_buffer("rare", rare, persistent=False)
        self.register_buffer("donor", donor, persistent=False)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._assign_roles()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Buffers follow `.to()` and `.half()` to a device, but keep their types."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if getattr(self, name).dtype != buffer.dtype:
                setattr(self, name, buffer.to(self.weight.device))
        return self

    def losses(self, rows: Rows) -> Tensor:
        return self(rows.embeddings, rows.labels, rows.progress, reduction="none")

    def describe(self) -> str:
        if not self.count:
            return "no draws"
        if self.source == "none":
            return "cannot augment, as no identity has two images to learn Σ from"
        if not self.rare.any():
            return "no identity is rare, so no row gets draws (see --rare-threshold)"
        return f"{self.count} draws for each rare row; {_SOURCES[self.source]}"

    def metrics(self, progress: float) -> dict[str, float]:
        if not self.count or self.source == "none":
            return {}
        strength, trace = self.strength * progress, self.covariance.trace().item()
        return {"strength": strength, "covariance_trace": trace, "spread": strength * trace}

    def extra_repr(self) -> str:
        classes, dim = len(self.class_counts), self.weight.shape[1]
        return (
            f"dim={dim}, classes={classes}, {self.margin}, count={self.count}, "
            f"strength={self.strength}, rare_threshold={self.rare_threshold}"
        )


def _validated_counts(class_counts: Sequence[int] | Tensor) -> Tensor:
    expected = "class_counts must be a sequence with each identity's number of images"
    try:
        counts = torch.as_tensor(class_counts)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{expected}, got {type(class_counts).__name__}") from None
    if counts.dim() != 1 or len(counts) == 0:
        raise ValueError(f"{expected}, got shape {tuple(counts.shape)}")
    wrong = (counts < 0) | (counts != counts.long())
    if wrong.any():
        raise ValueError(f"{expected}, got {counts[wrong][0].item()} among them")
    return counts.to(torch.int64, copy=True)
