"""The margin loss over classes that are divided among ranks, each running the kernel on its own.

Forward exchanges four floats for each (row, draw), and backward the embeddings' gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from angaug import distributed
from angaug.ops.backend import Backend, Batch, Gradients, Saved, Upstream, merge_sums
from angaug.ops.checks import in_range
from angaug.ops.functional import kernel_inputs
from angaug.ops.margin import Margin
from angaug.ops.selection import choose
from angaug.ops.values import Gaussian


def sharded_losses(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    noise: Gaussian | Tensor | None,
    *,
    margin: Margin,
    augment: Tensor | None,
    backend: str,
) -> Tensor:
    """Each row's loss. Ranks differ only in `weight`, and count `labels` from its first class."""
    if backend == "reference":
        raise ValueError('backend="reference" cannot be sharded; use backend="torch"')
    inputs, numbers, precision = kernel_inputs(embeddings, weight, labels, augment, margin)
    embeddings, weight = inputs[:2]
    draws = noise.sample() if isinstance(noise, Gaussian) else noise
    draws = (weight[:0] if draws is None else draws).detach().to(weight.dtype)
    batch = Batch(*inputs, draws, numbers, precision, whole=False)
    losses: Tensor = _Sharded.apply(
        embeddings, weight, batch, choose(backend, weight.device, weight.dtype)
    )
    return losses


def _join(batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
    """Returns all ranks' sums, and gives every rank each label's logit."""
    shift, scaled = merge_sums(sums).split([1, 2], dim=2)
    top = distributed.largest(shift.clone(memory_format=torch.contiguous_format))
    owned = in_range(batch.labels, len(batch.weight))
    logits = saved.targets[..., 2:3].to(sums).where(owned[:, None, None], 0)
    joined = distributed.total(torch.cat([scaled * (shift - top).exp2(), logits], dim=2))
    saved.targets[..., 2] = joined[..., 2]
    return torch.cat([top, joined[..., :2]], dim=2)[None]


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, weight: Tensor, batch: Batch, kernels: Backend
    ) -> Tensor:
        saved = kernels.allocate(batch)
        if len(embeddings):
            sums = _join(batch, saved, kernels.partial_sums(batch, saved))
            losses = kernels.finish(batch, saved, sums)
        else:
            losses = embeddings.new_empty((0,))
        ctx.save_for_backward(*batch[:5], *saved)
        ctx.kernels, ctx.settings = kernels, batch[5:]
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        batch, saved = Batch(*tensors[:5], *ctx.settings), Saved(*tensors[5:])
        # The embeddings' gradient is made even if unwanted, since another rank may want its rows.
        d_embeddings = torch.empty_like(batch.embeddings)
        wanted = ctx.needs_input_grad[1]
        d_weight = ctx.kernels.large_empty(batch.weight, batch.weight.shape) if wanted else None
        if len(upstream):
            gradients = Gradients(d_embeddings, d_weight)
            ctx.kernels.backward(batch, saved, Upstream(upstream.contiguous()), gradients)
            distributed.total(d_embeddings)
        elif d_weight is not None:
            d_weight.zero_()
        return d_embeddings, d_weight, None, None
