"""One forward and backward pass of each contender, on the same inputs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from angaug.errors import require
from angaug.ops import philox
from bench import rivals
from bench.inputs import Answer, Inputs, Problem

DIRECT = ("eager", "compiled")
RIVALS = (*DIRECT, "compiled-factorised", "plain", "metric-learning", "products", "float32")


@dataclass(frozen=True)
class Contender:
    step: Callable[[], object]  # makes fresh draws
    error: Callable[[], float | None]  # with fixed draws: its worst relative error


def rivals_of(problem: Problem, half: bool = False) -> list[str]:
    """Those that can do this job, and the yardsticks."""
    own = ["float32"] if half else []
    if problem.logits:
        return [*DIRECT, *own]
    other = "plain" if problem.size.draws else "metric-learning"
    return [*DIRECT, "compiled-factorised", other, "products", *own]


def build(name: str, inputs: Inputs) -> Contender:
    """`name` is a rival, "fused", or "fused-" and a back end."""
    if name.startswith("fused"):
        return _fused(inputs, name.partition("-")[2] or "auto")
    if name == "float32":  # the fused op outside autocast
        inputs = copy.copy(inputs)
        inputs.precision = torch.float32
        return _fused(inputs, "auto")
    if name == "products":
        return _products(inputs)
    if name == "metric-learning":
        return _metric_learning(inputs)
    return _written_in_torch(name, inputs)


def _fused(inputs: Inputs, backend: str) -> Contender:
    leaves = inputs.embeddings, inputs.weight

    def answer(seed: Tensor | None) -> Answer:
        return inputs.answer(lambda: inputs.fused(*leaves, seed=seed, draws=True, backend=backend))

    return Contender(lambda: answer(None), lambda: inputs.error(answer(inputs.seed)))


def _written_in_torch(name: str, inputs: Inputs) -> Contender:
    problem = inputs.problem
    form: Any = rivals.direct_logits if problem.logits else rivals.direct
    if name.startswith("compiled"):
        form = rivals.factorised if name == "compiled-factorised" else form
        form = torch.compile(form, fullgraph=True, dynamic=False)
    rare, shape = 0 if name == "plain" else problem.rare, (problem.size.draws, problem.size.width)

    def answer(normals: Callable[[], Tensor]) -> Answer:
        noise = rivals.Noise(normals(), inputs.factor, rare) if rare else None
        batch = inputs.embeddings, inputs.weight, inputs.labels
        return inputs.answer(lambda: form(*batch, noise, inputs.margin))

    def fixed() -> Tensor:
        return philox.normals(inputs.seed, *shape, torch.float32).contiguous()

    return Contender(
        lambda: answer(lambda: torch.randn(shape, device=inputs.device)),
        lambda: inputs.error(answer(fixed), draws=name != "plain"),
    )


def _metric_learning(inputs: Inputs) -> Contender:
    losses = require("pytorch_metric_learning.losses", "dev", "this rival")
    head = losses.ArcFaceLoss(*inputs.weight.shape, inputs.margin.m2, inputs.margin.scale)
    del head.weight  # or it would accept only a Parameter
    head.weight = inputs.weight

    def answer() -> Answer:
        return inputs.answer(lambda: head(inputs.embeddings, inputs.labels))

    return Contender(answer, lambda: inputs.error(answer()))


def _products(inputs: Inputs) -> Contender:
    weight, problem = inputs.weight.detach().to(inputs.precision), inputs.problem
    features = weight.new_empty((problem.product_rows, problem.size.width)).normal_()
    return Contender(lambda: rivals.products(features, weight, problem.size.rows), lambda: None)
