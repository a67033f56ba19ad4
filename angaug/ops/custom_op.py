"""The torch custom ops: one forward for the loss and the logits, its backward, and the draws."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from angaug.ops.backend import Backend, Batch, Gradients, Saved, Upstream
from angaug.ops.selection import choose

_BATCH = "Tensor embeddings, Tensor weight, Tensor labels, Tensor? augment"
_SETTINGS = "float[] margin, ScalarType precision, str output, str backend"
_library = torch.library.Library("angaug", "DEF")
_library.define("draw(Tensor factor, Tensor strength, Tensor seed, int count) -> Tensor")
# `noise` is a factor if there is a seed, and ready draws if not. `output` is a reduction or
# "logits". The results are the output, the draws and the fields of `Saved`.
_library.define(
    f"margin({_BATCH}, Tensor? noise, Tensor? strength, Tensor? seed, int count, {_SETTINGS}) "
    f"-> ({', '.join(['Tensor'] * (2 + len(Saved._fields)))})"
)
_library.define(
    f"margin_backward(Tensor upstream, {_BATCH}, Tensor draws, Tensor[] saved, bool[2] wanted, "
    f"{_SETTINGS}) -> (Tensor, Tensor)"
)
draw = torch.ops.angaug.draw.default
_margin = torch.ops.angaug.margin.default
_margin_backward = torch.ops.angaug.margin_backward.default


def _draw(factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
    return choose("auto", factor.device, factor.dtype).draw(factor, strength, seed, count)


def _draw_fake(factor: Tensor, strength: Tensor, seed: Tensor, count: int) -> Tensor:
    return factor.new_empty((count, factor.shape[0]))


def _forward(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    augment: Tensor | None,
    noise: Tensor | None,
    strength: Tensor | None,
    seed: Tensor | None,
    count: int,
    margin: list[float],
    precision: torch.dtype,
    output: str,
    backend: str,
) -> tuple[Tensor, ...]:
    kernels = choose(backend, embeddings.device, embeddings.dtype)
    if noise is None:
        draws = embeddings.new_empty((0, embeddings.shape[1]))
    elif strength is None or seed is None:
        draws = noise.clone(memory_format=torch.contiguous_format)
    else:
        draws = kernels.draw(noise, strength, seed, count)
    batch = Batch(embeddings, weight, labels, augment, draws, margin, precision)
    kernels.check_labels(batch)
    saved = kernels.allocate(batch)

    if embeddings.shape[0] == 0:
        result = _allocate_result(batch, output).zero_()
    elif output == "logits":
        result = kernels.logits(batch, saved)
    else:
        result = kernels.loss(batch, saved, output)
    return result, draws, *saved


def _allocate_result(batch: Batch, output: str) -> Tensor:
    shape = (batch.embeddings.shape[0], batch.slots, batch.weight.shape[0])
    return batch.embeddings.new_empty(shape[: {"logits": 3, "none": 1}.get(output, 0)])


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    embeddings, weight, labels, augment, noise, _, seed, count, *settings = arguments
    margin, precision, output, backend = settings
    count = 0 if noise is None else noise.shape[0] if seed is None else count
    draws = embeddings.new_empty((count, embeddings.shape[1]))
    batch = Batch(embeddings, weight, labels, augment, draws, margin, precision)
    saved = choose(backend, embeddings.device, embeddings.dtype).allocate(batch)
    return _allocate_result(batch, output), draws, *saved


def _backward(
    upstream: Tensor,
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    augment: Tensor | None,
    draws: Tensor,
    saved: list[Tensor],
    wanted: list[bool],
    margin: list[float],
    precision: torch.dtype,
    output: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    kernels = choose(backend, embeddings.device, embeddings.dtype)
    d_embeddings, d_weight = _allocate_gradients(embeddings, weight, wanted, kernels)
    rows = embeddings.shape[0]
    if rows == 0:
        return d_embeddings, d_weight.zero_()
    kernels.backward(
        Batch(embeddings, weight, labels, augment, draws, margin, precision),
        Saved(*saved),
        Upstream(upstream.contiguous(), 1 / rows if output == "mean" else 1.0),
        Gradients(d_embeddings if wanted[0] else None, d_weight if wanted[1] else None),
    )
    return d_embeddings, d_weight


def _allocate_gradients(
    embeddings: Tensor, weight: Tensor, wanted: list[bool], kernels: Backend
) -> tuple[Tensor, Tensor]:
    return (
        kernels.large_empty(embeddings, embeddings.shape if wanted[0] else (0,)),
        kernels.large_empty(weight, weight.shape if wanted[1] else (0,)),
    )


def _backward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, embeddings, weight, _, _, _, _, wanted, *_, backend = arguments
    kernels = choose(backend, embeddings.device, embeddings.dtype)
    return _allocate_gradients(embeddings, weight, wanted, kernels)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a zero gradient of the products
    ctx.settings = inputs[8:]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * 12
    tensors, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    direct = _is_eager(upstream, tensors[1]) and not torch.is_grad_enabled()
    backward: Any = _backward if direct else _margin_backward
    gradients = backward(upstream, *tensors[:5], list(tensors[5:]), wanted, *ctx.settings)
    return *(g if w else None for g, w in zip(gradients, wanted, strict=True)), *[None] * 10


class _Direct(torch.autograd.Function):
    """The op without the dispatcher, whose Python layers take longer than a small GPU pass."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_differentiate)


def _is_eager(*tensors: Tensor) -> bool:
    """Whether these hold real data, and nothing is tracing or profiling that should see the op."""
    return not (
        torch.compiler.is_compiling()
        or any(type(each) not in (Tensor, torch.nn.Parameter) or each.is_meta for each in tensors)
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def margin(*inputs: Any) -> Tensor:
    """The output of `torch.ops.angaug.margin`."""
    result: Tensor = _Direct.apply(*inputs) if _is_eager(*inputs[:2]) else _margin(*inputs)[0]
    return result


def _refuse_second_derivative(ctx: Any, *_: Tensor) -> None:
    raise RuntimeError('only backend="reference" has second derivatives')


for _name, _real, _fake in (
    ("draw", _draw, _draw_fake),
    ("margin", _forward, _forward_fake),
    ("margin_backward", _backward, _backward_fake),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"angaug::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "angaug::margin", _differentiate, setup_context=_set_up, lib=_library
)
torch.library.register_autograd("angaug::margin_backward", _refuse_second_derivative, lib=_library)
