"""Hands tensors to the native module, which trusts the addresses that it is given."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from angaug.ops.backend import Batch, Saved, Upstream, padded


def address(
    tensor: Tensor | None, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
) -> int:
    """The public functions never fail this check. It guards direct calls of `torch.ops`."""
    if tensor is None:
        return 0
    fits = tensor.shape == shape and tensor.dtype == dtype and tensor.device == like.device
    if not (fits and tensor.is_contiguous()):
        raise ValueError(
            f"the kernel needs a contiguous {dtype} tensor of shape {shape} on {like.device}, got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on "
            f"{tensor.device}"
        )
    return tensor.data_ptr()


def pack_batch(module: ModuleType, batch: Batch, saved: Saved) -> Any:
    like = batch.embeddings
    (rows, width), count, classes = like.shape, batch.draws.shape[0], batch.weight.shape[0]
    stride, table = padded(classes), (rows, batch.slots, 4)
    return module.Batch(
        *(rows, count, classes, width, stride, *batch.margin),
        address(batch.embeddings, like, (rows, width)),
        address(batch.weight, like, (classes, width)),
        address(batch.labels, like, (rows,), torch.int64),
        address(batch.augment, like, (rows,), torch.bool),
        address(batch.draws, like, (count, width)),
        address(saved.products, like, (rows + count, stride)),
        address(saved.inverse_norms, like, (stride,)),
        address(saved.targets, like, table, torch.float64),
        address(saved.terms, like, table),
    )


def pack_upstream(module: ModuleType, batch: Batch, upstream: Upstream) -> Any:
    dimensions = upstream.values.dim()
    shape = (batch.embeddings.shape[0], batch.slots, batch.weight.shape[0])[:dimensions]
    values = address(upstream.values, batch.embeddings, shape)
    return module.Upstream(values, upstream.of_logits, min(dimensions, 1), upstream.factor)
