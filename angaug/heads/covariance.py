"""The shared covariance Σ: who teaches it, how it is annealed, and its factor.

The functions that run at every step never make the host wait for a device.
"""

import torch
from torch import Tensor

from angaug import distributed
from angaug.ops import checks

# Added to each variance, in proportion, so that a singular Σ factorises in float32.
_JITTER = 1e-3


def random_start(dim: int) -> Tensor:
    """Positive definite, with a trace of about 1."""
    root = torch.randn(2 * dim, dim, dtype=torch.float32) / (2**0.5 * dim)
    return _gram(root)


def validated(covariance: Tensor, dim: int) -> Tensor:
    checks.floating("covariance", covariance, f"({dim}, {dim})")
    if covariance.shape != (dim, dim):
        raise ValueError(f"covariance must be ({dim}, {dim}), got {tuple(covariance.shape)}")
    covariance = covariance.detach().to(torch.float32, copy=True)
    tolerance = 1e-4 * covariance.abs().max().item()
    symmetric = bool((covariance - covariance.T).abs().max() <= tolerance)  # false for NaN too
    if not symmetric or torch.linalg.cholesky_ex(_jittered(covariance)).info:
        raise ValueError("covariance must be finite, symmetric and positive semi-definite")
    return covariance


def best_photographed(counts: Tensor) -> Tensor:
    """The tenth of the identities with the most images, ties included, that have at least two."""
    least = counts.topk(max(1, len(counts) // 10)).values[-1]
    return counts >= least.clamp(min=2)


def estimate(residuals: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean of the residuals' outer products over all ranks, and the total weight.

    A row that is not finite is left out.
    """
    finite = residuals.isfinite().all(1)
    shares = shares * finite
    scatter = _gram(residuals.where(finite[:, None], 0) * shares.sqrt()[:, None])
    total = shares.sum()
    if distributed.ranks() > 1:
        both = distributed.total(torch.cat([scatter.flatten(), total[None]]))
        scatter, total = both[:-1].view_as(scatter), both[-1]
    return scatter / total.clamp(min=1e-30), total


def factorise(covariance: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(_jittered(covariance)).L


def _jittered(covariance: Tensor) -> Tensor:
    jittered = covariance.clone()
    jittered.diagonal().mul_(1 + _JITTER).add_(1e-20)
    return jittered


def _gram(rows: Tensor) -> Tensor:
    if rows.is_meta:  # which has no autocast
        return rows.T @ rows
    with torch.autocast(rows.device.type, enabled=False):
        return rows.T @ rows
