"""ArcFace's ResNet: no bottlenecks and no pooling. Its state dict has arcface_torch's keys."""

import torch
from torch import Tensor, nn

from angaug.models.backbone import Backbone, output_norm


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.normal_(conv.weight, std=0.1)
    return conv


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.prelu = nn.PReLU(outputs)
        self.conv2 = _conv(outputs, outputs, stride=stride)
        self.bn3 = nn.BatchNorm2d(outputs)
        shortcut = (
            [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if stride > 1 else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(residual)) + self.downsample(x)


def _stage(inputs: int, outputs: int, blocks: int) -> nn.Sequential:
    rest = (Block(outputs, outputs, 1) for _ in range(blocks - 1))
    return nn.Sequential(Block(inputs, outputs, 2), *rest)


class IResNet(Backbone):
    def __init__(self, blocks: tuple[int, int, int, int], dim: int, dropout: float) -> None:
        super().__init__(dim)
        self.blocks = blocks
        # A block keeps six maps for backward. A stage's first has larger ones, as does the stem.
        self.image_mib = 26.7 + sum(6 * 0.766 * count / 2**at for at, count in enumerate(blocks))
        self.conv1 = _conv(3, 64)
        self.bn1 = nn.BatchNorm2d(64)
        self.prelu = nn.PReLU(64)
        self.layer1 = _stage(64, 64, blocks[0])
        self.layer2 = _stage(64, 128, blocks[1])
        self.layer3 = _stage(128, 256, blocks[2])
        self.layer4 = _stage(256, 512, blocks[3])
        self.bn2 = nn.BatchNorm2d(512)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(512 * 7 * 7, dim)
        self.features = output_norm(dim)

    def forward(self, images: Tensor) -> Tensor:
        x = self.prelu(self.bn1(self.conv1(images)))  # (B, 64, 112, 112)
        x = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(x)))))  # (B, 512, 7, 7)
        x = self.dropout(x.flatten(1))
        with torch.autocast(x.device.type, enabled=False):  # 25,088 terms can overflow float16
            return self.features(self.fc(x.float()))
