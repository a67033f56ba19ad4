"""The plan that the `cuda` and `triton` back ends share: their kernels around torch's products.

Forward:   draw, prepare, X·Wᵀ, pair sums, finish
Backward:  pair backward, G·W, row backward, Gᵀ·X, class backward

In half precision `prepare` writes a normalised half copy of the weight, in place of autocast's
cast. The products are float32 either way.
"""

import functools
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from angaug.ops import labels
from angaug.ops.backend import Backend, Batch, Gradients, Saved, Upstream, padded

SUMS_TILE = 128  # classes that a block of the forward pair pass takes at a time
_MOST_COPIES = 8


class Operands(NamedTuple):
    """The matrix products' inputs."""

    features: Tensor  # X, (B + copies·M, D): the unit embeddings, then the draws `copies` times
    centres: Tensor | None  # (C padded, D) unit centres; None in float32, where the weight serves
    copies: int  # the ranges of rows that the backward pair pass is split into


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # an interpreter or an emulator, which follows an H100's plan
        return 132
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class GpuBackend(Backend):
    """`call` is whatever a back end's kernels need of a batch, from `pack`."""

    def __init__(self, has_bfloat16: bool = True) -> None:
        """Without bfloat16, products that ask for it are made in float32."""
        self.has_bfloat16 = has_bfloat16

    def allocate_operands(self, batch: Batch) -> Tensor:
        (rows, width), dtype = batch.embeddings.shape, batch.precision
        if dtype == torch.bfloat16 and not self.has_bfloat16:
            dtype = torch.float32
        centres = 0 if dtype == torch.float32 else padded(batch.weight.shape[0])
        size = centres + rows + _MOST_COPIES * batch.draws.shape[0]
        return batch.embeddings.new_empty((size, width), dtype=dtype)

    def check_labels(self, batch: Batch) -> None:
        labels.watch(batch.labels.device).raise_pending()

    def partial_sums(self, batch: Batch, saved: Saved) -> Tensor:
        call = self._products(batch, saved)
        rows, classes = batch.embeddings.shape[0], batch.weight.shape[0]
        # Enough ranges for 16 blocks a multiprocessor, so that the last wave is a small share.
        blocks = ceil_div(rows, 8) * ceil_div(batch.slots, 32) * ceil_div(classes, SUMS_TILE)
        span = SUMS_TILE * max(1, blocks // (16 * multiprocessors(batch.weight.device)))
        sums = batch.embeddings.new_empty((ceil_div(classes, span), rows, batch.slots, 3))
        self.pair_sums(call, span, sums)
        return sums

    def logits(self, batch: Batch, saved: Saved) -> Tensor:
        logits = batch.embeddings.new_empty((*saved.terms.shape[:2], batch.weight.shape[0]))
        self.write_logits(self._products(batch, saved), batch.whole, logits)
        return logits

    def backward(self, batch: Batch, saved: Saved, upstream: Upstream, out: Gradients) -> None:
        if upstream.of_logits:
            saved = saved._replace(terms=torch.empty_like(saved.terms))
        operands = _operands(batch, saved)
        call = self.pack(batch, saved, operands, upstream)
        if upstream.of_logits:
            self.logit_terms(call)
        (rows, width), classes = batch.embeddings.shape, batch.weight.shape[0]
        stride, new = padded(classes), batch.embeddings.new_empty
        gradient = operands.features.new_empty((operands.features.shape[0], stride))  # G
        radial, d_centres = new((operands.copies, stride)), new((rows, width))
        self.pair_backward(call, gradient, radial)

        if out.embeddings is not None:
            centres = batch.weight if operands.centres is None else operands.centres
            _multiply(gradient[:rows, : centres.shape[0]], centres, out.embeddings)
        scratch = new((rows, 2, width), dtype=torch.float64)
        self.row_backward(call, scratch, out.embeddings, d_centres)
        if out.weight is not None:
            _multiply(gradient[:, :classes].T, operands.features, out.weight)
            self.class_backward(call, radial, d_centres, out.weight)

    def _products(self, batch: Batch, saved: Saved) -> Any:
        operands = _operands(batch, saved)
        call = self.pack(batch, saved, operands)
        self.prepare(call, labels.watch(batch.labels.device).report if batch.whole else None)
        centres = batch.weight if operands.centres is None else operands.centres
        features = operands.features[: saved.products.shape[0]]
        _multiply(features, centres.T, saved.products[:, : centres.shape[0]])
        return call

    @abstractmethod
    def pack(
        self, batch: Batch, saved: Saved, operands: Operands, upstream: Upstream | None = None
    ) -> Any: ...

    @abstractmethod
    def prepare(self, call: Any, report: Tensor | None) -> None:
        """Writes the targets, the operands and the inverse norms, and reports a bad label."""

    @abstractmethod
    def pair_sums(self, call: Any, span: int, sums: Tensor) -> None:
        """Writes the sums of each `span` classes."""

    @abstractmethod
    def write_logits(self, call: Any, whole: bool, logits: Tensor) -> None: ...

    @abstractmethod
    def logit_terms(self, call: Any) -> None:
        """Fills the terms from the logits' gradient, with d logit / d (A + P) as the gain."""

    @abstractmethod
    def pair_backward(self, call: Any, gradient: Tensor, radial: Tensor) -> None:
        """Writes G, with zeros for padding, and each class's sum of cosine · d loss / d cosine."""

    @abstractmethod
    def row_backward(
        self, call: Any, scratch: Tensor, d_embeddings: Tensor | None, d_centres: Tensor
    ) -> None:
        """Turns G·W into the embeddings' gradient, and writes each row's part of its centre's."""

    @abstractmethod
    def class_backward(
        self, call: Any, radial: Tensor, d_centres: Tensor, d_weight: Tensor
    ) -> None:
        """Turns Gᵀ·X into the weight's gradient."""


def _operands(batch: Batch, saved: Saved) -> Operands:
    (rows, width), count = batch.embeddings.shape, batch.draws.shape[0]
    stride, kept = padded(batch.weight.shape[0]), saved.operands
    first = 0 if kept.dtype == torch.float32 else stride
    if kept.shape != (first + rows + _MOST_COPIES * count, width):
        raise ValueError(f"the saved operands do not fit this batch, got {tuple(kept.shape)}")
    # With few classes, split the rows too, until each multiprocessor has two blocks.
    wanted = 2 * multiprocessors(kept.device) // (stride // 32)
    copies = max(1, min(wanted, rows // 16, _MOST_COPIES))
    features = kept[first : first + rows + copies * count]
    return Operands(features, kept[:first] if first else None, copies)


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Into float32. cuBLAS uses TF32 if torch is set to; `out` keeps autocast away."""
    if left.dtype == torch.float32 or not left.is_cuda:
        torch.mm(left.float(), right.float(), out=out)
    else:
        torch.mm(left, right, out_dtype=torch.float32, out=out)
