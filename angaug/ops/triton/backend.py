"""The `triton` back end: the grid of each kernel, and its launch."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from angaug.ops.backend import Batch, Saved, Upstream
from angaug.ops.gpu import GpuBackend, Operands, ceil_div
from angaug.ops.native import check_batch, check_upstream
from angaug.ops.triton import backward, forward, prepare

Call = dict[str, Any]  # the kernels' arguments, by name


class TritonBackend(GpuBackend):
    description = "triton (native kernel)"

    @staticmethod
    def obstacle(device: torch.device) -> str:
        """Triton compiles a small C launcher at its first use, and that can fail."""
        if device.type == "cuda":
            try:
                triton.runtime.driver.active.get_current_target()
            except Exception as error:
                return f"Triton cannot start ({error}); it needs gcc and Python's headers"
        return ""

    def launch(self, kernel: Any, programs: int, call: Call, warps: int = 4, **more: Any) -> None:
        device, named = call["device"], call | more
        # The interpreter computes with NumPy, which would warn of the infinities that mask.
        on: contextlib.AbstractContextManager[Any]
        on = torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
        with on:
            kernel[programs,](*[named[name] for name in kernel.arg_names], **options(warps))

    def draw(self, factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
        (width, rank), tile = factor.shape, prepare.DRAW_TILE.value
        draws = factor.new_empty((count, width))
        call = {"device": factor.device, "factor": factor, "strength": strength, "seed": seed}
        call |= {"width": width, "rank": rank, "count": count, "draws": draws}
        call |= {"row_stride": factor.stride(0), "column_stride": factor.stride(1)}
        self.launch(prepare.draw_kernel, ceil_div(width, tile) * ceil_div(count, tile), call)
        return draws

    def finish(self, batch: Batch, saved: Saved, sums: Tensor) -> Tensor:
        call = _arguments(batch, saved)
        losses = batch.embeddings.new_empty((call["rows"],))
        more = {"sums": sums, "ranges": sums.shape[0], "losses": losses}
        self.launch(forward.finish_kernel, call["rows"], call | more)
        return losses

    def pack(
        self, batch: Batch, saved: Saved, operands: Operands, upstream: Upstream | None = None
    ) -> Call:
        check_batch(batch, saved)
        call = (
            _arguments(batch, saved) | operands._asdict() | {"HALF": operands.centres is not None}
        )
        if upstream is not None:
            check_upstream(batch, upstream)
            call |= {"upstream": upstream.values, "factor": upstream.factor}
            call |= {"step": upstream.step, "OF_LOGITS": upstream.of_logits}
        return call

    def prepare(self, call: Call, report: Tensor | None) -> None:
        rows, vectors = call["rows"], prepare.VECTORS.value
        programs = rows * ceil_div(call["slots"], prepare.TARGET_DRAWS.value)
        programs += ceil_div(len(call["features"]), vectors) + call["stride"] // vectors
        self.launch(prepare.prepare_kernel, programs, call, report=report)

    def pair_sums(self, call: Call, span: int, sums: Tensor) -> None:
        programs = len(sums) * ceil_div(call["rows"], forward.SUMS_ROWS.value)
        programs *= ceil_div(call["slots"], forward.SUMS_DRAWS.value)
        self.launch(forward.pair_sums_kernel, programs, call, warps=8, span=span, sums=sums)

    def write_logits(self, call: Call, whole: bool, logits: Tensor) -> None:
        programs = call["rows"] * ceil_div(call["classes"], forward.LOGITS_CLASSES.value)
        self.launch(forward.logits_kernel, programs, call, WHOLE=whole, logits=logits)

    def logit_terms(self, call: Call) -> None:
        self.launch(backward.logit_terms_kernel, call["rows"] * call["slots"], call)

    def pair_backward(self, call: Call, gradient: Tensor, radial: Tensor) -> None:
        programs = call["stride"] // backward.PAIR_CLASSES.value * call["copies"]
        self.launch(backward.pair_backward_kernel, programs, call, gradient=gradient, radial=radial)

    def row_backward(
        self, call: Call, scratch: Tensor, d_embeddings: Tensor | None, d_centres: Tensor
    ) -> None:
        more = {"scratch": scratch, "d_embeddings": d_embeddings, "d_centres": d_centres}
        self.launch(backward.row_backward_kernel, call["rows"], call | more)

    def class_backward(
        self, call: Call, radial: Tensor, d_centres: Tensor, d_weight: Tensor
    ) -> None:
        more = {"radial": radial, "d_centres": d_centres, "d_weight": d_weight}
        programs = ceil_div(call["classes"], backward.CLASSES.value)
        self.launch(backward.class_backward_kernel, programs, call | more)


def options(warps: int) -> dict[str, int]:
    """Left to choose its own limit, the assembler spills registers to fit more programs."""
    return {"num_warps": warps, "maxnreg": 255}


def _arguments(batch: Batch, saved: Saved) -> Call:
    (rows, width), (scale, m1, m2, m3) = batch.embeddings.shape, batch.margin
    return {
        **batch._asdict(),
        **saved._asdict(),
        "device": batch.embeddings.device,
        "rows": rows,
        "count": batch.draws.shape[0],
        "slots": batch.slots,
        "classes": batch.weight.shape[0],
        "width": width,
        "stride": saved.products.shape[1],
        "scale": scale,
        "m1": m1,
        "m2": m2,
        "m3": m3,
    }
