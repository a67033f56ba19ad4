"""Reports a label that is out of range on a GPU without making the host wait.

The device writes the label and the number of classes to pinned host memory, and each later call
looks there.
"""

import functools

import torch
from torch import Tensor

from angaug.ops import checks


class LabelWatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            self.report = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._seen = self.report.numpy()

    def raise_pending(self) -> None:
        if not self._seen[1]:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # or queued work could report it again
        error = checks.label_error(*self._seen.tolist())
        self._seen[:] = 0
        raise ValueError(f"{error}, in an earlier call; that row's loss was NaN")

    def record(self, labels: Tensor, classes: int) -> None:
        """What the native kernels do in passing, in plain PyTorch."""
        if labels.numel():
            low, high = torch.aminmax(labels)
            found = torch.stack([low.where(low < 0, high), torch.full_like(low, classes)])
            earlier = self.report.to(self.device, non_blocking=True)
            self.report.copy_(
                found.where((low < 0) | (high >= classes), earlier), non_blocking=True
            )


@functools.cache
def watch(device: torch.device) -> LabelWatch:
    return LabelWatch(device)
