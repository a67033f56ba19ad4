"""Counts the steps that were skipped for not being finite. It lives on the device."""

import torch
from torch import Tensor

_MEMORY = 32  # steps; 22 skips in a row fail the run, and fp16's loss scale needs at most 16


class Skips:
    def __init__(self, device: torch.device) -> None:
        # Their number, their recent share, and the latest run of losses that were not finite.
        self.state = torch.zeros(3, device=device)

    def add(self, skipped: Tensor, loss: Tensor) -> None:
        count, share, streak = self.state
        count += skipped
        share.lerp_(skipped.float(), 1 / _MEMORY)
        streak.add_(1).mul_(~loss.isfinite())

    @property
    def count(self) -> int:
        return int(self.state[0])

    @property
    def hopeless(self) -> bool:
        return bool(self.state[1] > 0.5)

    @property
    def failing(self) -> bool:
        """Whether the weights, though finite, may be what makes the loss not so."""
        return bool(self.state[2] >= 2)
