"""Feature Transfer Learning (Yin et al., 2019). docs/comparing.md lists where this departs from it.

The backbone is the encoder. After pre-training, two stages alternate. In the first the encoder is
frozen, and normal identities' offsets from their centres are moved to rare identities. In the
second the classifier is frozen.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from angaug.heads.base import Head, Rows, Survey, new_weight
from angaug.models.filtered import Filter

_SIDE = 28  # of the decoded image
_KEPT = 150 / 320  # the share of the directions that a transfer keeps
_STAGES = 4
PRETRAIN, TRANSFER, ENCODE = range(3)


def _decoder(dim: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(dim, 16 * 7 * 7),
        nn.Unflatten(1, (16, 7, 7)),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1),
    )


class FtlHead(Head):
    filter: nn.Module
    centres: Tensor  # (C, D), of the encoder's features
    radii: Tensor  # (C,): a class's root-mean-square distance from its centre
    basis: Tensor  # (D, kept): the leading directions of the normal identities' scatter
    rare: Tensor
    recipients: Tensor

    def __init__(
        self,
        dim: int,
        class_counts: Tensor,
        rare_threshold: int,
        ftl_penalty: float,
        ftl_pretrain: float,
    ) -> None:
        super().__init__()
        classes, rare = len(class_counts), class_counts <= rare_threshold
        self.weight, self.filter = new_weight(classes, dim), Filter(dim)
        self.decoder = _decoder(dim)
        self.penalty, self.pretrain, self.stage = ftl_penalty, ftl_pretrain, PRETRAIN
        self.transfers = bool(rare.any() and not rare.all())
        self.register_buffer("centres", torch.zeros(classes, dim))
        self.register_buffer("radii", torch.zeros(classes))
        self.register_buffer("basis", torch.zeros(dim, round(_KEPT * dim)))
        self.register_buffer("rare", rare, persistent=False)
        self.register_buffer("recipients", rare.nonzero()[:, 0], persistent=False)

    def _stage_at(self, step: int, steps: int) -> int:
        first = round(self.pretrain * steps)
        if step < first or not self.transfers:
            return PRETRAIN
        return TRANSFER + (step - first) * _STAGES // (steps - first) % 2

    def begin_step(self, step: int, steps: int, survey: Survey) -> bool:
        self.stage = self._stage_at(step, steps)
        if self.stage == TRANSFER != self._stage_at(step - 1, steps):
            self.estimate(survey)
        return self.stage != TRANSFER

    @torch.no_grad()
    def estimate(self, survey: Survey) -> None:
        sums, dim = torch.zeros_like(self.centres), self.centres.shape[1]
        counts, squares = torch.zeros_like(self.radii), torch.zeros_like(self.radii)
        scatter = torch.zeros(dim, dim, dtype=torch.float64)
        for features, labels in survey():
            sums.index_add_(0, labels, features)
            squares.index_add_(0, labels, features.square().sum(1))
            counts.index_add_(0, labels, counts.new_ones(len(labels)))
            normal = features[~self.rare[labels]]
            scatter += (normal.T @ normal).cpu()
        self.centres.copy_(sums / counts.clamp_(min=1)[:, None])
        self.radii.copy_((squares / counts - self.centres.square().sum(1)).clamp(min=0).sqrt())
        scatter -= (self.centres[~self.rare].T @ sums[~self.rare]).cpu()
        self.basis.copy_(torch.linalg.eigh(scatter).eigenvectors[:, -self.basis.shape[1] :])

    def losses(self, rows: Rows) -> Tensor:
        features, labels = rows.embeddings, rows.labels
        if self.stage != TRANSFER:
            error = self.decoder(features).float() - rows.thumbnails(_SIDE)
            return self._classify(features, labels) + error.square().mean((1, 2, 3))

        generator = torch.Generator().manual_seed(rows.seed)
        picks = torch.randint(len(self.recipients), labels.shape, generator=generator)
        recipients, offsets = self.recipients[picks], features - self.centres[labels]
        moved = self.centres[recipients] + offsets @ self.basis @ self.basis.T
        rare = self.rare[labels]
        donor = ~rare & (offsets.norm(dim=1) > self.radii[labels])
        # The donors, the rare rows and the moved rows each make a third of the loss.
        donor, rare = (len(kind) / 3 * kind / kind.sum().clamp(min=1) for kind in (donor, rare))
        own = self._classify(features, labels)
        return (donor + rare) * own + donor * self._classify(moved, recipients)

    def _classify(self, features: Tensor, labels: Tensor) -> Tensor:
        weight = self.weight.detach() if self.stage == ENCODE else self.weight
        logits = F.linear(self.filter(features), weight).float()
        penalty = self.penalty * logits.square().mean(1)
        return F.cross_entropy(logits, labels, reduction="none") + penalty

    def scores(self, embeddings: Tensor, classes: slice) -> Tensor:
        return F.linear(embeddings, self.weight[classes])

    def describe(self) -> str:
        return "" if self.transfers else "no transfer, which needs both normal and rare identities"
