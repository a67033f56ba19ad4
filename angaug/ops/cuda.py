"""The `cuda` back end: the kernels in csrc/cuda."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from angaug.ops.backend import Batch, Saved, Upstream
from angaug.ops.gpu import GpuBackend, Operands
from angaug.ops.native import address, pack_batch, pack_upstream


class _Call(NamedTuple):
    queue: Any
    batch: Any
    operands: Any
    upstream: Any


class CudaBackend(GpuBackend):
    description = "cuda (native kernel)"

    def __init__(self, module: ModuleType, has_bfloat16: bool = True) -> None:
        super().__init__(has_bfloat16)
        self.module, self.kernels = module, module.cuda
        names = module.cuda.Precision.__members__
        self.precisions = {getattr(torch, name): value for name, value in names.items()}

    def _queue(self, like: Tensor) -> Any:
        if not like.is_cuda:  # the tests' emulator
            return self.kernels.Queue(0, 0)
        index = like.get_device()
        return self.kernels.Queue(index, torch._C._cuda_getCurrentRawStream(index))

    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        if factor.dtype != torch.float32 or factor.dim() != 2:
            raise ValueError(f"the factor must be a float32 matrix, got {factor.dtype}")
        draws = factor.new_empty((count, factor.shape[0]))
        scalars = address(strength, factor, ()), address(seed, factor, (), torch.int64)
        layout = factor.data_ptr(), *factor.shape, *factor.stride()
        self.kernels.draw(self._queue(factor), *layout, *scalars, count, draws.data_ptr())
        return draws

    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        rows, ranges = batch.embeddings.shape[0], sums.shape[0]
        losses = batch.embeddings.new_empty((rows,))
        self.kernels.finish(
            self._queue(losses),
            pack_batch(self.module, batch, saved),
            address(sums, losses, (ranges, rows, batch.slots, 3)),
            ranges,
            losses.data_ptr(),
        )
        return losses

    def pack(
        self, batch: Batch, saved: Saved, operands: Operands, upstream: Upstream | None = None
    ) -> _Call:
        features, centres, copies = operands
        return _Call(
            self._queue(batch.embeddings),
            pack_batch(self.module, batch, saved),
            self.kernels.Operands(
                self.precisions[features.dtype], features.data_ptr(), _optional(centres), copies
            ),
            upstream and pack_upstream(self.module, batch, upstream),
        )

    def prepare(self, call: _Call, report: Tensor | None) -> None:
        self.kernels.prepare(*call[:3], _optional(report))

    def pair_sums(self, call: _Call, span: int, sums: Tensor) -> None:
        self.kernels.pair_sums(*call[:3], span, sums.data_ptr())

    def write_logits(self, call: _Call, whole: bool, logits: Tensor) -> None:
        self.kernels.logits(*call[:3], whole, logits.data_ptr())

    def logit_terms(self, call: _Call) -> None:
        self.kernels.logit_terms(*call)

    def pair_backward(self, call: _Call, gradient: Tensor, radial: Tensor) -> None:
        self.kernels.pair_backward(*call, gradient.data_ptr(), radial.data_ptr())

    def row_backward(
        self, call: _Call, scratch: Tensor, d_embeddings: Tensor | None, d_centres: Tensor
    ) -> None:
        arrays = scratch.data_ptr(), _optional(d_embeddings), d_centres.data_ptr()
        self.kernels.row_backward(call.queue, call.batch, call.upstream, *arrays)

    def class_backward(
        self, call: _Call, radial: Tensor, d_centres: Tensor, d_weight: Tensor
    ) -> None:
        arrays = radial.data_ptr(), d_centres.data_ptr(), d_weight.data_ptr()
        self.kernels.class_backward(*call[:3], *arrays)


def _optional(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
