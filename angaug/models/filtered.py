"""FTL's filter, which follows the backbone and so is a part of the finished model."""

from torch import Tensor, nn

from angaug.models.backbone import Backbone


class Filter(nn.Module):
    """Starts as the identity."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.widen, self.narrow = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim, bias=False)
        nn.init.zeros_(self.narrow.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.narrow(self.widen(features).relu())


class Filtered(Backbone):
    def __init__(self, encoder: Backbone, filter: nn.Module) -> None:
        super().__init__(encoder.dim)
        self.encoder, self.filter = encoder, filter
        self.training, self.cpu_batch = encoder.training, encoder.cpu_batch

    def forward(self, images: Tensor) -> Tensor:
        return self.filter(self.encoder(images))
