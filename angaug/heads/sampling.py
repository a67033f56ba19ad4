"""Partial FC (An et al., 2022): a step uses the batch's classes and a random share of the rest."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from angaug.ops.checks import in_range


def sample_classes(labels: Tensor, classes: int, rate: float, seed: int) -> tuple[Tensor, Tensor]:
    """The chosen classes in order, and the labels as positions among them, or -1 if not here."""
    here = in_range(labels, classes)
    own = labels[here].unique()
    generator = torch.Generator(labels.device).manual_seed(seed)
    priority = torch.rand(classes, generator=generator, device=labels.device).index_fill_(0, own, 2)
    chosen = priority.topk(max(1, len(own), int(rate * classes)), sorted=False).indices.sort()[0]
    return chosen, torch.searchsorted(chosen, labels).where(here, -1)


class _Copied(torch.autograd.Function):
    """`copy` is these rows of the weight, whose gradient is then sparse."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, copy: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, weight.shape
        return copy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        with torch.sparse.check_sparse_tensor_invariants(False):
            return torch.sparse_coo_tensor(ctx.rows[None], gradients[0], ctx.shape), None, None


class RowUpdates:
    """Lets optimisers that know only dense gradients update the sampled rows alone.

    For the length of `step()`, the weight, its gradient and its state are swapped for those rows.
    State that an optimiser makes on its first step starts at zero in the other rows. The space for
    the copies is kept, since on a CPU new memory takes ten times as long as the copying.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.lent = weight, False
        self.spaces: dict[str, Tensor] = {}
        self.swapped: tuple[Tensor, Tensor, Tensor, dict[str, Tensor]] | None = None

    def attach(self, optimizer: Optimizer) -> None:
        held = (each for group in optimizer.param_groups for each in group["params"])
        if not any(each is self.weight for each in held):
            raise ValueError("the optimizer must hold the head's weight")
        optimizer.register_step_pre_hook(self._swap_in)
        optimizer.register_step_post_hook(self._swap_out)

    def take(self, rows: Tensor) -> Tensor:
        if self.lent:  # an earlier batch's backward pass may still need the space
            self.spaces.pop("weight", None)
        self.lent, copy = True, self._copy("weight", self.weight.data, rows)
        return cast(Tensor, _Copied.apply(self.weight, rows, copy))

    def _copy(self, key: str, whole: Tensor, rows: Tensor) -> Tensor:
        space = self.spaces.get(key)
        if space is None or (space.dtype, space.device) != (whole.dtype, whole.device):
            space = self.spaces[key] = whole.new_empty(0)
        return torch.index_select(whole, 0, rows, out=space.resize_(len(rows), whole.shape[1]))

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
        weight.data = self._copy("weight", weight.data, rows)
        weight.grad = gradient._values()
        optimizer.state[weight] |= {k: self._copy(k, whole, rows) for k, whole in state.items()}

    def _swap_out(self, optimizer: Optimizer, *_: Any) -> None:
        self.lent = False
        if self.swapped is None:
            return
        (rows, whole, gradient, state), weight, self.swapped = self.swapped, self.weight, None
        weight.grad = None
        weight.data = whole.index_copy_(0, rows, weight.data)
        weight.grad = gradient
        for key, part in self._per_row(optimizer).items():
            target = state[key] if key in state else torch.zeros_like(whole)
            optimizer.state[weight][key] = target.index_copy_(0, rows, part)
