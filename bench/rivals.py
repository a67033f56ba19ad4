"""The loss as a careful user would write it in PyTorch, and a yardstick.

Each form takes standard normals and turns them into draws itself, so that a compiler sees that too.
It is told that the first `rare` rows are the augmented ones, which spares it reading a mask.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from angaug import Margin


class Noise(NamedTuple):
    normals: Tensor  # (M, D)
    factor: Tensor  # (D, D)
    rare: int


def _label_logit(cosine: Tensor, margin: Margin) -> Tensor:
    """Without the continuation past π, which the bench's inputs never reach."""
    angle = cosine.float().clamp(-1 + 1e-7, 1 - 1e-7).acos()
    return margin.scale * (torch.cos(margin.m1 * angle + margin.m2) - margin.m3)


def _direct(
    embeddings: Tensor, weight: Tensor, labels: Tensor, noise: Noise | None, margin: Margin
) -> tuple[Tensor, Tensor]:
    """The logits and the label of each feature: M for an augmented row, one for any other."""
    features, centres = F.normalize(embeddings), F.normalize(weight)
    if noise:
        rare, count = noise.rare, len(noise.normals)
        drawn = F.normalize(features[:rare, None] + noise.normals @ noise.factor.T, dim=2)
        cosine = (drawn * centres[labels[:rare], None]).sum(2).flatten()
        if rare < len(labels):
            cosine = torch.cat([cosine, (features[rare:] * centres[labels[rare:]]).sum(1)])
        features = _join(drawn.flatten(0, 1), features[rare:])
        labels = _join(labels[:rare].repeat_interleave(count), labels[rare:])
    else:
        cosine = (features * centres[labels]).sum(1)
    # The scale goes on the small operand, and the margin in place, to save passes over the logits.
    logits = (margin.scale * features) @ centres.T
    logits.scatter_(1, labels[:, None], _label_logit(cosine, margin)[:, None].to(logits.dtype))
    return logits, labels


def _join(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second]) if len(second) else first


def direct_logits(
    embeddings: Tensor, weight: Tensor, labels: Tensor, noise: Noise | None, margin: Margin
) -> Tensor:
    return _direct(embeddings, weight, labels, noise, margin)[0].view(len(labels), -1, len(weight))


def direct(
    embeddings: Tensor, weight: Tensor, labels: Tensor, noise: Noise | None, margin: Margin
) -> Tensor:
    losses = F.cross_entropy(*_direct(embeddings, weight, labels, noise, margin), reduction="none")
    if noise is None:
        return losses.mean()
    count = len(noise.normals)
    drawn = noise.rare * count
    return (losses[:drawn].sum() / count + losses[drawn:].sum()) / len(labels)


def factorised(
    embeddings: Tensor, weight: Tensor, labels: Tensor, noise: Noise | None, margin: Margin
) -> Tensor:
    """angaug's own algebra: one product of B + M rows, and the label's class kept apart."""
    units, rows, rare = F.normalize(embeddings), len(labels), noise.rare if noise else 0
    draws = (noise.normals @ noise.factor.T).float() if noise else units[:0]
    products = (_join(units, draws) @ weight.T) / weight.norm(dim=1)  # (B + M, C)
    a, p = products.split([rows, len(draws)])
    own, a = a.gather(1, labels[:, None]), a.scatter(1, labels[:, None], -1e4)
    losses = []
    if rare:
        r = (1 + 2 * units[:rare] @ draws.T + draws.square().sum(1)).rsqrt()  # (rare, M)
        cosine = r * (own[:rare] + p.gather(1, labels[:rare].expand(len(p), -1)).T)
        others = ((margin.scale * r)[:, :, None] * (a[:rare, None] + p)).logsumexp(2)
        losses.append(F.softplus(others - _label_logit(cosine, margin)).mean(1))
    if rare < rows:
        others = (margin.scale * a[rare:]).logsumexp(1)
        losses.append(F.softplus(others - _label_logit(own[rare:, 0], margin)))
    return torch.cat(losses).mean()


def products(features: Tensor, weight: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The factorised form's three matrix products, and nothing else."""
    scores = features @ weight.T
    return scores[:rows] @ weight, scores.T @ features
