"""MobileFaceNet, with arcface_torch's widths and state-dict keys."""

from torch import Tensor, nn

from angaug.models.backbone import Backbone, output_norm


class _Layers(nn.Module):
    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def _unit(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, linear: bool = False
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, int(size == 3), groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return _Layers(conv, nn.BatchNorm2d(outputs), *([] if linear else [nn.PReLU(outputs)]))


def _bottleneck(inputs: int, middle: int, outputs: int, stride: int) -> nn.Module:
    return _Layers(
        _unit(inputs, middle, 1),
        _unit(middle, middle, 3, stride, groups=middle),
        _unit(middle, outputs, 1, linear=True),
        residual=stride == 1,
    )


def _stack(width: int, blocks: int) -> nn.Module:
    return _Layers(*(_bottleneck(width, width, width, 1) for _ in range(blocks)))


class MobileFaceNet(Backbone):
    image_mib = 47.0

    def __init__(self, dim: int, dropout: float) -> None:
        """It has no dropout."""
        super().__init__(dim)
        self.layers = nn.Sequential(
            _unit(3, 128, 3, stride=2),  # 56×56
            _unit(128, 128, 3, groups=64),
            _bottleneck(128, 128, 128, 2),  # 28×28
            _stack(128, 4),
            _bottleneck(128, 256, 256, 2),  # 14×14
            _stack(256, 6),
            _bottleneck(256, 512, 256, 2),  # 7×7
            _stack(256, 2),
        )
        self.conv_sep = _unit(256, 512, 1)
        linear = nn.Linear(512, dim, bias=False)
        nn.init.kaiming_normal_(linear.weight, mode="fan_out")
        pool = _unit(512, 512, 7, groups=512, linear=True)
        self.features = _Layers(pool, nn.Flatten(), linear, output_norm(dim))

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.conv_sep(self.layers(images)))
