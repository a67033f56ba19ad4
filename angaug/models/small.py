"""A network that two CPU cores can train in minutes."""

import torch.nn.functional as F
from torch import Tensor, nn

from angaug.models.backbone import Backbone, output_norm


def _unit(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class SmallNet(Backbone):
    side = 56
    image_mib = 0.28
    cpu_batch = 64

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__(dim)
        # Widths are multiples of 16: with others, batch norm's threads share cache lines.
        self.body = nn.Sequential(
            *_unit(3, 16, 2),  # 28×28
            *_unit(16, 32, 2),  # 14×14
            *_unit(32, 32, 1),
            *_unit(32, 64, 2),  # 7×7
            *_unit(64, 64, 1),
        )
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(64 * 7 * 7, dim, bias=False)
        self.features = output_norm(dim)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.side:
            images = F.avg_pool2d(images, 2)
        x = self.body(images).permute(0, 2, 3, 1).flatten(1)  # no copy with channels last
        return self.features(self.fc(self.dropout(x)))
