"""A network that two CPU cores can train in minutes."""

import os

import torch.nn.functional as F
from torch import Tensor, nn

from angaug.models.backbone import Backbone, output_norm


def _unit(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class SmallNet(Backbone):
    side = 56
    image_mib = 1.0

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        layers, c, s = [], 3, 56
        for t in os.environ.get("NET", "24s,48s,48,96s,96").split(","):
            o = int(t.rstrip("s"))
            layers += _unit(c, o, 1 + t.endswith("s"))
            c, s = o, (s + 1) // 2 if t.endswith("s") else s
        self.body = nn.Sequential(*layers)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(c * s * s, dim, bias=False)
        self.features = output_norm(dim)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.side:
            images = F.avg_pool2d(images, 2)
        x = self.body(images).permute(0, 2, 3, 1).flatten(1)  # no copy with channels last
        return self.features(self.fc(self.dropout(x)))
