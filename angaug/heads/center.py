"""Center loss (Wen et al., 2016): softmax, and a pull towards each class's running centre."""

import torch
from torch import Tensor

from angaug.heads.base import Rows
from angaug.heads.softmax import SoftmaxHead

_RATE = 0.5  # the paper's α


class CenterHead(SoftmaxHead):
    centres: Tensor

    def __init__(self, dim: int, class_counts: Tensor, center_weight: float) -> None:
        super().__init__(dim, class_counts)
        self.center_weight = center_weight
        self.register_buffer("centres", torch.zeros(len(class_counts), dim))

    def losses(self, rows: Rows) -> Tensor:
        offsets = rows.embeddings - self.centres[rows.labels]
        with torch.no_grad():  # centres move by this rule, and not by the optimiser
            alike = (rows.labels[:, None] == rows.labels).sum(1, keepdim=True)
            moves = offsets.nan_to_num(0, 0, 0) / (1 + alike)
            self.centres.index_add_(0, rows.labels, moves, alpha=_RATE)
        return super().losses(rows) + self.center_weight / 2 * offsets.square().sum(1)
