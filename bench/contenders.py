"""One forward and backward pass of each contender, on the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import angaug
from angaug.ops import philox
from bench import rivals

RIVALS = ("eager", "compiled", "compiled-factorised", "plain", "products")
Answer = tuple[Tensor, ...]  # the loss, and the gradients of the embeddings and the weight


class Size(NamedTuple):
    rows: int
    draws: int
    classes: int
    width: int

    def __str__(self) -> str:
        return f"B={self.rows} M={self.draws} C={self.classes:,} D={self.width}"


@dataclass(frozen=True)
class Contender:
    step: Callable[[], object]  # makes fresh draws
    error: Callable[[], float | None]  # with fixed draws: its worst relative error


class Inputs:
    def __init__(self, size: Size, device: torch.device, precision: torch.dtype) -> None:
        torch.manual_seed(0)
        self.size, self.device, self.precision = size, device, precision
        with device:
            self.embeddings = torch.randn(size.rows, size.width, requires_grad=True)
            self.weight = torch.empty(size.classes, size.width).normal_(0, 0.01).requires_grad_()
            self.labels = torch.randint(size.classes, (size.rows,))
            self.factor = torch.randn(size.width, size.width) * 0.7 / size.width  # tr Σ near 0.5
            self.strength, self.seed = torch.tensor(1.0), torch.tensor(7)
        self._exact: dict[bool, Answer] = {}

    def autocast(self) -> torch.autocast:
        half = self.precision != torch.float32
        return torch.autocast(self.device.type, self.precision, half, cache_enabled=False)

    def answer(self, loss: Callable[..., Tensor], *noise: object, **options: object) -> Answer:
        with self.autocast():
            value = loss(self.embeddings, self.weight, self.labels, *noise, **options)
        return value.detach(), *torch.autograd.grad(value, (self.embeddings, self.weight))

    def gaussian(self, seed: Tensor | None) -> angaug.Gaussian:
        return angaug.Gaussian(self.factor, self.size.draws, self.strength, seed)

    def error(self, answer: Answer, *, draws: bool = True) -> float:
        """Against float64. The reference would not fit at large sizes, so this uses `torch`."""
        if draws not in self._exact:
            inputs = [t.detach().double().requires_grad_() for t in (self.embeddings, self.weight)]
            noise = self.gaussian(self.seed) if draws else None
            loss = angaug.margin_loss(inputs[0], inputs[1], self.labels, noise, backend="torch")
            exact = (loss.detach(), *torch.autograd.grad(loss, inputs))
            self._exact[draws] = tuple(each.float().cpu() for each in exact)
        pairs = zip(answer, self._exact[draws], strict=True)
        return float(torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max())


def build(name: str, inputs: Inputs) -> Contender:
    """`name` is a rival, "fused", or "fused-" and a back end."""
    size = inputs.size
    if name.startswith("fused"):
        backend = name.partition("-")[2] or "auto"

        def fused(seed: Tensor | None) -> Answer:
            return inputs.answer(angaug.margin_loss, inputs.gaussian(seed), backend=backend)

        return Contender(lambda: fused(None), lambda: inputs.error(fused(inputs.seed)))

    if name == "plain":
        return Contender(
            lambda: inputs.answer(rivals.plain),
            lambda: inputs.error(inputs.answer(rivals.plain), draws=False),
        )

    if name == "products":
        weight = inputs.weight.detach().to(inputs.precision)
        features = weight.new_empty((size.rows + size.draws, size.width)).normal_()
        return Contender(lambda: rivals.products(features, weight, size.rows), lambda: None)

    form = rivals.factorised if name == "compiled-factorised" else rivals.direct
    loss = form if name == "eager" else torch.compile(form, fullgraph=True, dynamic=False)
    shape = (size.draws, size.width)
    fixed = philox.normals(inputs.seed, *shape, torch.float32).contiguous()
    return Contender(
        lambda: inputs.answer(loss, torch.randn(shape, device=inputs.device), inputs.factor),
        lambda: inputs.error(inputs.answer(loss, fixed, inputs.factor)),
    )
