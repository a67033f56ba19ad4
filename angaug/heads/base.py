"""What the trainer needs of a method."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from angaug.ops.checks import in_range


class Rows(NamedTuple):
    """A batch. Under torchrun it is the same on every rank, so a method needs no code for that."""

    embeddings: Tensor  # (B, D)
    labels: Tensor  # (B,)
    progress: float
    seed: int  # for a method's own random choices
    thumbnails: Callable[[int], Tensor]  # the images, as (B, 3, side, side) for a given side


# A pass over the training set: each image's embedding and its mirror image's, with their labels.
Survey = Callable[[], Iterator[tuple[Tensor, Tensor]]]


def new_weight(classes: int, dim: int, generator: torch.Generator | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(classes, dim).normal_(std=0.01, generator=generator))


class Head(nn.Module):
    """A classifier and its loss. A new method needs only `weight` and `losses`.

    The trainer calls the constructor with `dim`, `class_counts`, and every setting that it names.
    """

    weight: Tensor  # (classes held here, D)
    first_class = 0
    sharded = False

    def __init__(self) -> None:
        super().__init__()
        # What turns the backbone's embeddings into the finished model's, if anything does.
        self.filter: nn.Module | None = None

    def losses(self, rows: Rows) -> Tensor:
        """(B,)"""
        raise NotImplementedError

    def begin_step(self, step: int, steps: int, survey: Survey) -> bool:
        """Returns whether the backbone learns in this step."""
        return True

    def scores(self, embeddings: Tensor, classes: slice) -> Tensor:
        """(B, these rows of `weight`), with no margin. The highest is the predicted class."""
        return F.normalize(embeddings) @ F.normalize(self.weight[classes]).T

    def holds(self, labels: Tensor) -> Tensor:
        """Which of these classes have their row of `weight` here."""
        return in_range(labels.long() - self.first_class, len(self.weight))

    def model_state(self) -> dict[str, Tensor]:
        """The state dict, less what ties it to this rank."""
        return dict(self.state_dict())

    def describe(self) -> str:
        return ""

    def metrics(self, progress: float) -> dict[str, float]:
        return {}
