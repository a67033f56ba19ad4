"""The `cpu` back end: the SIMD kernels in csrc/cpu, which do their own matrix products."""

from types import ModuleType

import torch
from torch import Tensor

from angaug.ops.backend import Backend, Batch, Gradients, Saved, Upstream
from angaug.ops.native import address, pack_batch, pack_upstream


class CpuBackend(Backend):
    def __init__(self, module: ModuleType, instructions: str) -> None:
        self.module = module
        self.kernels = module.cpu_kernels[instructions]
        self.description = f"cpu (native kernel, {instructions})"

    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        width, rank = factor.shape
        normals = torch.empty((count, rank), dtype=torch.float32, device="cpu")
        self.kernels.normals(
            int(seed), count, rank, normals.data_ptr(), _threads(count * rank * 64)
        )
        # With `out`, autocast leaves the product in float32.
        draws = torch.mm(normals, factor.T, out=normals.new_empty((count, width)))
        return draws.mul_(strength.sqrt())

    def partial_sums(self, batch: Batch, saved: Saved) -> Tensor:
        parts = _parts(batch)
        sums = batch.embeddings.new_empty((parts, *saved.terms.shape[:2], 3))
        self.kernels.forward(pack_batch(self.module, batch, saved), sums.data_ptr(), 0, parts)
        return sums

    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        rows, ranges = batch.embeddings.shape[0], sums.shape[0]
        losses = batch.embeddings.new_empty((rows,))
        self.kernels.finish(
            pack_batch(self.module, batch, saved),
            address(sums, losses, (ranges, rows, batch.slots, 3)),
            ranges,
            losses.data_ptr(),
            _parts(batch),
        )
        return losses

    def logits(self, batch: Batch, saved: Saved) -> Tensor:
        logits = batch.embeddings.new_empty((*saved.terms.shape[:2], batch.weight.shape[0]))
        packed = pack_batch(self.module, batch, saved)
        self.kernels.forward(packed, 0, logits.data_ptr(), _parts(batch))
        return logits

    def backward(self, batch: Batch, saved: Saved, upstream: Upstream, out: Gradients) -> None:
        self.kernels.backward(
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
