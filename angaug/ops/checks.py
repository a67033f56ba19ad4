"""Checks on arguments. Each error names the argument, what it should be and what it is."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def is_integer(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def floating(name: str, value: Tensor, shape: str) -> None:
    """A matrix of floats with at least one column."""
    tensor(name, value)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")
    if value.dim() != 2 or value.shape[1] == 0:
        raise ValueError(f"{name} must be {shape}, got {tuple(value.shape)}")


def whole(name: str, value: int, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def within(name: str, value: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (0 <= value <= most and value < math.inf):
        allowed = "at least 0 and finite" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


def scalar(
    name: str, value: float | Tensor, most: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A number from 0 to `most` as a 0-d tensor, which compiled code and graphs can vary."""
    compiling = torch.compiler.is_compiling()
    if isinstance(value, Tensor):
        if value.dim() != 0:
            raise ValueError(f"{name} must be a number or a 0-d tensor, got {tuple(value.shape)}")
        if value.is_cpu and not compiling:
            within(name, value.item(), most)
        if (value.device, value.dtype) == (device, dtype):
            return value.detach()
        return value.detach().to(device, dtype, non_blocking=device.type == "cuda")
    if compiling:
        # Arithmetic keeps a traced number symbolic; torch.full would recompile for each value.
        return torch.ones((), dtype=dtype, device=device) * value
    within(name, value, most)
    return torch.full((), value, dtype=dtype, device=device)


def beside(name: str, value: Tensor, embeddings: Tensor) -> None:
    if value.device != embeddings.device:
        raise ValueError(
            f"{name} must be on {embeddings.device}, like embeddings, but is on {value.device}"
        )


def per_row(name: str, value: Tensor, embeddings: Tensor) -> None:
    tensor(name, value)
    if value.shape != embeddings.shape[:1]:
        raise ValueError(
            f"{name} must be ({embeddings.shape[0]},), one for each row of embeddings, "
            f"got {tuple(value.shape)}"
        )
    beside(name, value, embeddings)


def batch(embeddings: Tensor, weight: Tensor, labels: Tensor) -> None:
    floating("embeddings", embeddings, "(B, D)")
    floating("weight", weight, "(C, D)")
    if weight.shape[1] != embeddings.shape[1]:
        raise ValueError(
            f"weight is (C, {weight.shape[1]}), so embeddings must be (B, {weight.shape[1]}); got "
            f"weight {tuple(weight.shape)} and embeddings {tuple(embeddings.shape)}"
        )
    if not 0 < weight.shape[0] <= 2**30:
        raise ValueError(f"weight must have from 1 to 2^30 classes, got {tuple(weight.shape)}")
    beside("weight", weight, embeddings)
    per_row("labels", labels, embeddings)
    if not is_integer(labels):
        raise TypeError(f"labels must be integers, got {labels.dtype}")


def reduction(value: str) -> None:
    if value not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {value!r}')


def in_range(labels: Tensor, classes: int) -> Tensor:
    return (labels >= 0) & (labels < classes)


def label_error(label: int, classes: int) -> ValueError:
    return ValueError(
        f"labels must be from 0 to {classes - 1}, as weight has {classes} classes, got {label}"
    )


def label_range(labels: Tensor, classes: int) -> None:
    """Reads the labels, so the host waits for their device."""
    few = labels.shape[0] <= 64  # which Python reads sooner than torch starts
    for label in labels.tolist() if few else map(int, torch.aminmax(labels)):
        if not 0 <= label < classes:
            raise label_error(label, classes)
