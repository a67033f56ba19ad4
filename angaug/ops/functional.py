"""The public functions: they validate, bring the inputs to the kernels' form and call the op."""

import torch
from torch import Tensor

from angaug.ops import BACKENDS, checks, custom_op, reference
from angaug.ops.backend import reduce
from angaug.ops.margin import Margin
from angaug.ops.values import Gaussian

DEFAULT_MARGIN = Margin()


def margin_loss(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    noise: Gaussian | Tensor | None = None,
    *,
    margin: Margin = DEFAULT_MARGIN,
    augment: Tensor | None = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Cross-entropy of `margin_logits`, averaged over the draws, without storing the logits.

    Args:
        embeddings: (B, D), not normalised.
        weight: (C, D) class centres, not normalised.
        labels: (B,) integers from 0 to C - 1.
        noise: a `Gaussian`, (M, D) ready draws, or None for the plain margin loss. An augmented
            row becomes ``normalize(normalize(row) + draw)`` for each draw. Draws get no gradient.
        augment: (B,) bool, the rows to perturb. None is all of them.
        reduction: "mean", "sum", or "none" for one loss a row.
        backend: "auto" for the fastest that can run, or one by name.

    Returns:
        float32, or float64 if the embeddings or the weight are.
    """
    checks.reduction(reduction)
    return _run(embeddings, weight, labels, noise, margin, augment, reduction, backend)


def margin_logits(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    noise: Gaussian | Tensor | None = None,
    *,
    margin: Margin = DEFAULT_MARGIN,
    augment: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The (B, M, C) scaled cosines, with the margin on each label's; M is 1 without noise.

    The arguments are those of `margin_loss`. A row that is not augmented repeats its logits.
    """
    return _run(embeddings, weight, labels, noise, margin, augment, "logits", backend)


def _run(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    noise: Gaussian | Tensor | None,
    margin: Margin,
    augment: Tensor | None,
    output: str,
    backend: str,
) -> Tensor:
    checks.batch(embeddings, weight, labels)
    _check_options(embeddings, noise, margin, augment, backend)
    inputs, numbers, precision = kernel_inputs(embeddings, weight, labels, augment, margin)
    dtype, labels = inputs[0].dtype, inputs[2]

    if backend == "reference":
        if not torch.compiler.is_compiling():
            checks.label_range(labels, weight.shape[0])
        draws = noise.sample() if isinstance(noise, Gaussian) else noise
        draws = None if draws is None else draws.detach()
        result = reference.logits(embeddings, weight, labels, augment, draws, numbers)
        if output != "logits":
            result = reduce(reference.losses(result, labels), output)
        return result.to(dtype)

    source: tuple[Tensor | None, Tensor | None, Tensor | None, int]
    if isinstance(noise, Gaussian):
        source = _cast(noise.factor, dtype), _cast(noise.strength, dtype), noise.seed, noise.count
    else:
        source = None if noise is None else _cast(noise.detach(), dtype), None, None, 0
    return custom_op.margin(*inputs, *source, numbers, precision, output, backend)


def kernel_inputs(
    embeddings: Tensor, weight: Tensor, labels: Tensor, augment: Tensor | None, margin: Margin
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor | None], list[float], torch.dtype]:
    """The four tensors, the margin and the precision, as a `Batch` has them."""
    dtype = torch.float64 if torch.float64 in (embeddings.dtype, weight.dtype) else torch.float32
    augment = None if augment is None else augment.contiguous()
    inputs = _plain(embeddings, dtype), _plain(weight, dtype), _plain(labels, torch.int64), augment
    numbers = [float(margin.scale), float(margin.m1), float(margin.m2), float(margin.m3)]
    return inputs, numbers, _precision(embeddings, weight)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return _cast(tensor, dtype).contiguous()


def _precision(embeddings: Tensor, weight: Tensor) -> torch.dtype:
    """The type in which PyTorch itself would multiply these."""
    kind = "cuda" if embeddings.is_cuda else "cpu" if embeddings.is_cpu else None
    if kind and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return torch.promote_types(embeddings.dtype, weight.dtype)


def _check_options(
    embeddings: Tensor,
    noise: Gaussian | Tensor | None,
    margin: Margin,
    augment: Tensor | None,
    backend: str,
) -> None:
    if not isinstance(margin, Margin):
        raise TypeError(f"margin must be an angaug.Margin, got {margin!r}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    if augment is not None:
        checks.per_row("augment", augment, embeddings)
        if augment.dtype != torch.bool:
            raise TypeError(f"augment must be a bool tensor, got {augment.dtype}")

    width = embeddings.shape[1]
    if isinstance(noise, Gaussian):
        checks.beside("noise.factor", noise.factor, embeddings)
        if noise.factor.shape[0] != width:
            raise ValueError(
                f"noise.factor must be ({width}, K) to match embeddings, "
                f"got {tuple(noise.factor.shape)}"
            )
    elif isinstance(noise, Tensor):
        checks.floating("noise", noise, "(M, D)")
        checks.beside("noise", noise, embeddings)
        if noise.shape[1] != width or noise.shape[0] == 0:
            raise ValueError(
                f"noise must be (M, {width}) with M at least 1, got {tuple(noise.shape)}"
            )
    elif noise is not None:
        raise TypeError(f"noise must be a Gaussian, a tensor or None, got {type(noise).__name__}")
