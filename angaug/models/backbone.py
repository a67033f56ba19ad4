"""What the trainer needs of a backbone."""

from typing import Self

import torch
from torch import nn

from angaug.data.images import SIDE


class Backbone(nn.Module):
    """Maps (B, 3, 112, 112) RGB in [-1, 1] to (B, D) embeddings, which are not normalised.

    Attributes:
        side: the resolution that it works at. It takes images of this size as well.
        image_mib: the memory that training holds for one image, in float32.
        cpu_batch: how many images it embeds fastest on a CPU, where more would outgrow the cache.
    """

    side = SIDE
    image_mib: float
    cpu_batch = 16

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def learn_output_bias(self) -> None:
        *_, last = (each for each in self.modules() if isinstance(each, nn.BatchNorm1d))
        last.bias.requires_grad_()

    def channels_last(self) -> Self:
        """The layout in which convolutions are fastest, on CPUs and with tensor cores."""
        return self.to(memory_format=torch.channels_last)


def output_norm(dim: int) -> nn.BatchNorm1d:
    """A batch norm with its weight fixed at 1 and its bias at 0.

    An angular margin costs least at θ = π. With a bias to learn, a young network can lower its loss
    by turning every embedding one way and every centre the other, and then learns nothing.
    Embeddings whose mean is 0 cannot do that as easily.
    """
    return nn.BatchNorm1d(dim).requires_grad_(False)
