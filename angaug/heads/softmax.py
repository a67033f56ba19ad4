"""Plain softmax: a linear layer with a bias, and no normalisation, scale or margin."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from angaug.heads.base import Head, Rows, new_weight


class SoftmaxHead(Head):
    def __init__(self, dim: int, class_counts: Tensor) -> None:
        super().__init__()
        self.weight = new_weight(len(class_counts), dim)
        self.bias = nn.Parameter(torch.zeros(len(class_counts)))

    def losses(self, rows: Rows) -> Tensor:
        logits = self.scores(rows.embeddings, slice(None))
        return F.cross_entropy(logits.float(), rows.labels, reduction="none")

    def scores(self, embeddings: Tensor, classes: slice) -> Tensor:
        return F.linear(embeddings, self.weight[classes], self.bias[classes])
