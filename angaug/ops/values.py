"""The noise, as a value."""

import math
import operator
from numbers import Integral

import torch
from torch import Tensor

from angaug.ops import checks, custom_op


class Gaussian:
    """``count`` draws from N(0, strength · factor · factorᵀ), the same ones at every use.

    ``factor`` is (D, K). ``strength`` and ``seed`` are numbers or 0-d tensors. Without a seed, one
    is taken from torch's generator now. No gradient reaches the factor or the strength.
    """

    def __init__(
        self,
        factor: Tensor,
        count: int = 60,
        strength: float | Tensor = 1.0,
        seed: int | Tensor | None = None,
    ) -> None:
        checks.floating("factor", factor, "(D, K)")
        checks.whole("count", count, least=1)
        self.factor = factor.detach()
        self.count = operator.index(count)
        dtype = torch.promote_types(factor.dtype, torch.float32)
        self.strength = checks.scalar("strength", strength, math.inf, dtype, factor.device)
        self.seed = seed_tensor(seed, factor.device)

    def sample(self) -> Tensor:
        """The (M, D) draws that the ops make inside: float32, or float64 if the factor is."""
        factor = self.factor.to(self.strength.dtype)
        return custom_op.draw(factor, self.strength, self.seed, self.count)

    def __repr__(self) -> str:
        return (
            f"Gaussian(factor of shape {tuple(self.factor.shape)}, count={self.count}, "
            f"strength={self.strength.item():g}, seed={self.seed.item()})"
        )


def seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, Tensor):
        if seed.dim() != 0 or not checks.is_integer(seed):
            raise TypeError(f"seed must be an integer or a 0-d tensor of one, got {seed!r}")
        return seed.to(device, torch.int64, non_blocking=device.type == "cuda")
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"seed must be an integer or a 0-d tensor of one, got {seed!r}")
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit 64 bits, got {seed}")
    return torch.full((), seed if seed < 2**63 else seed - 2**64, dtype=torch.int64, device=device)
