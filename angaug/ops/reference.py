"""The `reference` back end: the loss as it is defined, in float64, with autograd's gradients.

It is the oracle of the other back ends and shares no code with them. It stores B × M × C values.
"""

import math

import torch.nn.functional as F
from torch import Tensor


def logits(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    augment: Tensor | None,
    draws: Tensor | None,
    margin: list[float],
) -> Tensor:
    scale, m1, m2, m3 = margin
    features = F.normalize(embeddings.double(), dim=1)[:, None]  # (B, 1, D)
    if draws is not None:
        perturbed = F.normalize(features + draws.double(), dim=2)  # (B, M, D)
        features = (
            perturbed if augment is None else perturbed.where(augment[:, None, None], features)
        )
    cosine = features @ F.normalize(weight.double(), dim=1).T  # (B, M, C), in [-1, 1]

    index = _label_index(labels, cosine)
    # The angle has no derivative at ±1. The clamp moves it by at most 4.5e-7 radians.
    angle = m1 * cosine.gather(2, index).clamp(-1 + 1e-13, 1 - 1e-13).acos() + m2
    turns = (angle.detach() / math.pi).floor()
    target = (1 - 2 * (turns % 2)) * angle.cos() - 2 * turns - m3
    return scale * cosine.scatter(2, index, target)


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, averaged over the draws, in a form that keeps its digits when it is tiny."""
    index = _label_index(labels, logits)
    others = logits.scatter(2, index, -1e300).logsumexp(2)  # (B, M)
    gap = others - logits.gather(2, index)[..., 0]
    return F.softplus(gap, threshold=50).mean(1)


def _label_index(labels: Tensor, like: Tensor) -> Tensor:
    return labels[:, None, None].expand(-1, like.shape[1], 1)
