"""The loss as a careful user would write it in PyTorch, and two yardsticks.

Each loss takes standard normals and turns them into draws itself, so that a compiler sees that too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from angaug import Margin

MARGIN = Margin()


def _with_margin(cosine: Tensor) -> Tensor:
    """Without the continuation past π, which the bench's inputs never reach."""
    angle = cosine.float().clamp(-1 + 1e-7, 1 - 1e-7).acos()
    return torch.cos(MARGIN.m1 * angle + MARGIN.m2) - MARGIN.m3


def _softmax_loss(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    # The scale goes on the small operand, and the margin in place, to save passes over the logits.
    centres = F.normalize(weight)
    logits = (MARGIN.scale * features.flatten(0, 1)) @ centres.T  # (B * M, C)
    target = MARGIN.scale * _with_margin((features * centres[labels, None]).sum(2))
    labels = labels.repeat_interleave(features.shape[1])
    logits.scatter_(1, labels[:, None], target.view(-1, 1).to(logits.dtype))
    return F.cross_entropy(logits, labels)


def direct(
    embeddings: Tensor, weight: Tensor, labels: Tensor, normals: Tensor, factor: Tensor
) -> Tensor:
    features = F.normalize(F.normalize(embeddings)[:, None] + normals @ factor.T, dim=2)
    return _softmax_loss(features, weight, labels)


def factorised(
    embeddings: Tensor, weight: Tensor, labels: Tensor, normals: Tensor, factor: Tensor
) -> Tensor:
    """angaug's own algebra: one product of B + M rows, and the label's class kept apart."""
    units, draws = F.normalize(embeddings), (normals @ factor.T).float()
    products = (torch.cat([units, draws]) @ weight.T) / weight.norm(dim=1)  # (B + M, C)
    a, p = products.split([len(units), len(draws)])
    r = (1 + 2 * units @ draws.T + draws.square().sum(1)).rsqrt()  # (B, M)
    own = a.gather(1, labels[:, None]) + p.gather(1, labels.expand(len(p), -1)).T
    target = MARGIN.scale * _with_margin(r * own)
    a = a.scatter(1, labels[:, None], -1e4)
    others = ((MARGIN.scale * r)[:, :, None] * (a[:, None] + p)).logsumexp(2)
    return F.softplus(others - target).mean()


def plain(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The margin loss with no draws."""
    return _softmax_loss(F.normalize(embeddings)[:, None], weight, labels)


def products(features: Tensor, weight: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The factorised form's three matrix products, and nothing else."""
    scores = features @ weight.T
    return scores[:rows] @ weight, scores.T @ features
