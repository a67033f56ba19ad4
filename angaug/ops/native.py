"""Hands tensors to the native module, which trusts the addresses that it is given."""

import math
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


def check_batch(batch: Batch, saved: Saved) -> tuple[int, ...]:
    """The addresses of the arrays, in the order of csrc/batch.h."""
    like = batch.embeddings
    (rows, width), count, classes = like.shape, batch.draws.shape[0], batch.weight.shape[0]
    stride, table = padded(classes), (rows, count or 1, 4)
    return (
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


def check_upstream(batch: Batch, upstream: Upstream) -> int:
    shape = (batch.embeddings.shape[0], batch.slots, batch.weight.shape[0])
    return address(upstream.values, batch.embeddings, shape[: upstream.values.dim()])


def pack_batch(module: ModuleType, batch: Batch, saved: Saved) -> Any:
    (rows, width), classes, m2 = batch.embeddings.shape, batch.weight.shape[0], batch.margin[2]
    sizes = rows, batch.draws.shape[0], classes, width, padded(classes)
    return module.Batch(
        *sizes, *batch.margin, math.cos(m2), math.sin(m2), *check_batch(batch, saved)
    )


def pack_upstream(module: ModuleType, batch: Batch, upstream: Upstream) -> Any:
    values = check_upstream(batch, upstream)
    return module.Upstream(values, upstream.of_logits, upstream.step, upstream.factor)
