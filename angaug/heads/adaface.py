"""AdaFace (Kim, Jain and Liu, 2022): the margin follows the embedding's norm, a proxy for quality.

With z the norm's standard score times h, clipped to ±1, the label's logit is
s·(cos(θ − m·z) − m·(1 + z)). The poorest images get ArcFace's margin, average ones CosFace's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from angaug.heads.base import Head, Rows, new_weight

_H, _RATE, _EPSILON = 0.333, 0.01, 1e-3  # the authors' values


class AdaFaceHead(Head):
    norm_moments: Tensor  # the running mean and standard deviation, from the authors' start

    def __init__(self, dim: int, class_counts: Tensor, scale: float, m3: float) -> None:
        super().__init__()
        self.weight, self.scale, self.m = new_weight(len(class_counts), dim), scale, m3
        self.register_buffer("norm_moments", torch.tensor([20.0, 100.0]))

    def losses(self, rows: Rows) -> Tensor:
        norms = rows.embeddings.detach().norm(dim=1).clamp(0.001, 100)
        if len(norms) > 1:
            moments = torch.stack([norms.mean(), norms.std()])
            self.norm_moments.lerp_(moments.where(moments.isfinite(), self.norm_moments), _RATE)
        mean, deviation = self.norm_moments
        shift = self.m * (_H * (norms - mean) / (deviation + _EPSILON)).clamp(-1, 1)

        own = F.cosine_similarity(rows.embeddings, self.weight[rows.labels])
        angle = own.clamp(_EPSILON - 1, 1 - _EPSILON).acos() - shift
        target = angle.clamp(_EPSILON, math.pi - _EPSILON).cos() - self.m - shift
        cosines = self.scores(rows.embeddings, slice(None)).float()
        logits = self.scale * cosines.scatter(1, rows.labels[:, None], target[:, None])
        return F.cross_entropy(logits, rows.labels, reduction="none")
