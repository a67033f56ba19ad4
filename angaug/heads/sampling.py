"""Partial FC (An et al., 2022): a step uses the batch's classes and a random share of the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def sample_classes(labels: Tensor, classes: int, rate: float, seed: int) -> tuple[Tensor, Tensor]:
    """The chosen classes in order, and the labels as positions among them, or -1 if not here."""
    here = (labels >= 0) & (labels < classes)
    own = labels[here].unique()
    generator = torch.Generator(labels.device).manual_seed(seed)
    priority = torch.rand(classes, generator=generator, device=labels.device).index_fill_(0, own, 2)
    chosen = priority.topk(max(1, len(own), int(rate * classes)), sorted=False).indices.sort()[0]
    return chosen, torch.searchsorted(chosen, labels).where(here, -1)


class RowUpdates:
    """Lets an optimiser that knows only dense gradients update the rows of a sparse one.

    For the length of `step()`, the weight, its gradient and its state are swapped for those rows.
    State that the optimiser makes on its first step starts at zero in the other rows.
    """

    def __init__(self, weight: Tensor, optimizer: Optimizer) -> None:
        if not any(weight is each for group in optimizer.param_groups for each in group["params"]):
            raise ValueError("the optimizer must hold the head's weight")
        self.weight = weight
        self.swapped: tuple[Tensor, Tensor, Tensor, dict[str, Tensor]] | None = None
        optimizer.register_step_pre_hook(self._swap_in)
        optimizer.register_step_post_hook(self._swap_out)

    def _per_row(self, optimizer: Optimizer) -> dict[str, Tensor]:
        state = optimizer.state[self.weight]
        return {k: v for k, v in state.items() if isinstance(v, Tensor) and v.dim() == 2}

    def _swap_in(self, optimizer: Optimizer, *_: Any) -> None:
        weight, gradient = self.weight, self.weight.grad
        if gradient is None or not gradient.is_sparse:
            return
        if not (gradient._indices().diff() > 0).all():  # several batches were accumulated
            gradient = gradient.coalesce()
        rows, state = gradient._indices()[0], self._per_row(optimizer)
        self.swapped = rows, weight.data, gradient, state
        weight.grad = None
        weight.data = weight.data.index_select(0, rows)
        weight.grad = gradient._values()
        optimizer.state[weight] |= {k: whole.index_select(0, rows) for k, whole in state.items()}

    def _swap_out(self, optimizer: Optimizer, *_: Any) -> None:
        if self.swapped is None:
            return
        (rows, whole, gradient, state), weight, self.swapped = self.swapped, self.weight, None
        weight.grad = None
        weight.data = whole.index_copy_(0, rows, weight.data)
        weight.grad = gradient
        for key, part in self._per_row(optimizer).items():
            target = state[key] if key in state else torch.zeros_like(whole)
            optimizer.state[weight][key] = target.index_copy_(0, rows, part)
