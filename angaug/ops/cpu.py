"""The `cpu` back end: the SIMD kernels in csrc/cpu, which do their own matrix products."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from angaug.ops import recycling
from angaug.ops.backend import Backend, Batch, Gradients, Saved, Upstream
from angaug.ops.native import address, pack_batch, pack_upstream


class CpuBackend(Backend):
    large_empty = staticmethod(recycling.empty)

    def __init__(self, module: ModuleType, instructions: str) -> None:
        self.module = module
        self.kernels = module.cpu_kernels[instructions]
        self.narrow = module.bfloat16_kernels.get(instructions, self.kernels)
        self.description = f"cpu (native kernel, {instructions})"

    def _multiplying(self, batch: Batch) -> Any:
        return self.narrow if batch.precision == torch.bfloat16 else self.kernels

    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        width, rank = factor.shape
        transposed = factor.stride() == (1, width)  # as a Cholesky factor is
        matrix = factor.T if transposed else factor.contiguous()
        draws = torch.empty((count, width), dtype=torch.float32, device="cpu")
        self.kernels.draw(
            *(address(matrix, draws, matrix.shape), width, rank, transposed),
            *(strength.item(), seed.item(), count, draws.data_ptr()),
            _threads(count * rank * (64 + width)),
        )
        return draws

    def partial_sums(self, batch: Batch, saved: Saved) -> Tensor:
        return self._sums(batch, pack_batch(self.module, batch, saved), _parts(batch))

    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        address(sums, batch.embeddings, (len(sums), len(batch.embeddings), batch.slots, 3))
        return self._losses(pack_batch(self.module, batch, saved), sums, _parts(batch), "none")

    def loss(self, batch: Batch, saved: Saved, reduction: str) -> Tensor:
        packed, parts = pack_batch(self.module, batch, saved), _parts(batch)
        return self._losses(packed, self._sums(batch, packed, parts), parts, reduction)

    def _sums(self, batch: Batch, packed: Any, parts: int) -> Tensor:
        sums = batch.embeddings.new_empty((parts, batch.embeddings.shape[0], batch.slots, 3))
        self._multiplying(batch).forward(packed, sums.data_ptr(), 0, parts)
        return sums

    def _losses(self, packed: Any, sums: Tensor, parts: int, reduction: str) -> Tensor:
        ranges, rows, _, _ = sums.shape
        losses = sums.new_empty((rows,))
        total = self.kernels.finish(packed, sums.data_ptr(), ranges, losses.data_ptr(), parts)
        if reduction == "none":
            return losses
        return losses.new_full((), total / rows if reduction == "mean" else total)

    def logits(self, batch: Batch, saved: Saved) -> Tensor:
        logits = self.large_empty(saved.terms, (*saved.terms.shape[:2], batch.weight.shape[0]))
        packed = pack_batch(self.module, batch, saved)
        self._multiplying(batch).forward(packed, 0, logits.data_ptr(), _parts(batch))
        return logits

    def backward(self, batch: Batch, saved: Saved, upstream: Upstream, out: Gradients) -> None:
        self._multiplying(batch).backward(
            pack_batch(self.module, batch, saved),
            pack_upstream(self.module, batch, upstream),
            address(out.embeddings, batch.embeddings, batch.embeddings.shape),
            address(out.weight, batch.embeddings, batch.weight.shape),
            _parts(batch),
        )


def _parts(batch: Batch) -> int:
    (rows, width), classes = batch.embeddings.shape, batch.weight.shape[0]
    pairs = rows * batch.slots
    return _threads((rows + batch.slots) * width * classes + pairs * 8 * (classes + width))


def _threads(operations: int) -> int:
    """A thread is worth waking for about 10 µs of multiply-adds."""
    return max(1, min(torch.get_num_threads(), operations >> 18))
