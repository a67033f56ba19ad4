"""What every contender is given, and the exact answer that it is held to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import angaug

Answer = tuple[Tensor, ...]  # the output, and the gradients of the embeddings and the weight
ARCFACE = angaug.Margin(m2=0.5, m3=0.0)


class Size(NamedTuple):
    rows: int
    draws: int
    classes: int
    width: int

    def __str__(self) -> str:
        return f"B={self.rows} M={self.draws} C={self.classes:,} D={self.width}"


PAPER = Size(64, 60, 10_575, 512)


@dataclass(frozen=True)
class Problem:
    size: Size
    share: float = 1.0  # of the rows, that are augmented
    confident: bool = False  # each embedding is at a cosine of 0.95 to its centre
    logits: bool = False  # in place of the loss

    @property
    def rare(self) -> int:
        return round(self.share * self.size.rows) if self.size.draws else 0

    @property
    def product_rows(self) -> int:
        return self.size.rows + (self.size.draws if self.rare else 0)

    @property
    def product_flops(self) -> int:
        """Of the three matrix products that the factorised form needs."""
        return 2 * (2 * self.product_rows + self.size.rows) * self.size.classes * self.size.width

    def __str__(self) -> str:
        notes = {
            f"{self.share:.0%} augmented": self.share < 1,
            "confident": self.confident,
            "logits": self.logits,
        }
        return ", ".join([str(self.size), *(note for note, holds in notes.items() if holds)])


class Inputs:
    def __init__(self, problem: Problem, device: torch.device, precision: torch.dtype) -> None:
        torch.manual_seed(0)
        self.problem, self.device, self.precision = problem, device, precision
        rows, draws, classes, width = problem.size
        self.margin = angaug.Margin() if draws else ARCFACE
        with device:
            self.embeddings = torch.randn(rows, width)
            self.weight = torch.empty(classes, width).normal_(0, 0.01)
            self.labels = torch.randint(classes, (rows,))
            self.factor = torch.randn(width, width) * 0.7 / width  # tr Σ near 0.5
            self.strength, self.seed = torch.tensor(1.0), torch.tensor(7)
            self.augment = torch.arange(rows) < problem.rare if problem.share < 1 else None
            self.upstream = torch.randn(rows, draws or 1, classes) if problem.logits else None
        if problem.confident:
            centres = F.normalize(self.weight[self.labels])
            self.embeddings = centres + F.normalize(self.embeddings) / 3
        self.embeddings.requires_grad_()
        self.weight.requires_grad_()
        self._exact: dict[bool, Answer] = {}

    def answer(self, output: Callable[[], Tensor]) -> Answer:
        """Forward and backward."""
        if self.precision == torch.float32:
            value = output()
        else:
            with torch.autocast(self.device.type, self.precision, cache_enabled=False):
                value = output()
        leaves = self.embeddings, self.weight
        return value.detach(), *torch.autograd.grad(value, leaves, self.upstream)

    def fused(self, *leaves: Tensor, seed: Tensor | None, draws: bool, backend: str) -> Tensor:
        count = self.problem.size.draws if draws else 0
        noise = angaug.Gaussian(self.factor, count, self.strength, seed) if count else None
        function = angaug.margin_logits if self.problem.logits else angaug.margin_loss
        batch = leaves[0], leaves[1], self.labels, noise
        return function(*batch, margin=self.margin, augment=self.augment, backend=backend)

    def error(self, answer: Answer, *, draws: bool = True) -> float:
        """Against float64. The reference would not fit at large sizes, so this uses `torch`."""
        if draws not in self._exact:
            leaves = [t.detach().double().requires_grad_() for t in (self.embeddings, self.weight)]
            output = self.fused(*leaves, seed=self.seed, draws=draws, backend="torch")
            upstream = None if self.upstream is None else self.upstream.double()
            exact = (output.detach(), *torch.autograd.grad(output, leaves, upstream))
            self._exact[draws] = tuple(each.float().cpu() for each in exact)
        pairs = zip(answer, self._exact[draws], strict=True)
        return float(torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max())
