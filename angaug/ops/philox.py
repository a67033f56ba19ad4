"""csrc/philox.h in PyTorch, for any device."""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10, with each 32-bit word in an int64. Products wrap, which keeps their bits."""
    a, b, c, d = counter
    low, high = key & _WORD, (key >> 32) & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = ((second >> 32) ^ b ^ low) & _WORD, ((first >> 32) ^ d ^ high) & _WORD
        b, d = second & _WORD, first & _WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return [a, b, c, d]


def normals(seed: Tensor, count: int, width: int, dtype: torch.dtype) -> Tensor:
    draw, group = torch.meshgrid(
        torch.arange(count, device=seed.device),
        torch.arange((width + 3) // 4, device=seed.device),
        indexing="ij",
    )
    zero = torch.zeros_like(draw)
    words = torch.stack(philox([group, draw, zero, zero], seed), dim=2)  # (M, K / 4, 4)
    uniform = ((words >> 9).to(dtype) + 0.5) * 2.0**-23
    radius, angle = (-2 * uniform[..., ::2].log()).sqrt(), 2 * math.pi * uniform[..., 1::2]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=3).flatten(1)[:, :width]
