"""What a benchmark is, and what scoring it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from angaug.data.faces import Images
from angaug.evaluation.embedding import Mask, Vectors

Integers = NDArray[np.int64]
Scores = NDArray[np.float32]
Weights = NDArray[np.floating[Any]]
Curve = tuple[NDArray[Any], NDArray[Any]]
_RESAMPLES = 200


@dataclass(frozen=True)
class Figure:
    """A fraction, or None if there are too few pairs to resolve it.

    `replicates` gives it again on each resampling of the identities, or else of the `folds`. The
    resamplings depend only on the benchmark, so two models' replicates are paired. It is a
    function because training has no use for it.
    """

    value: float | None
    replicates: Callable[[], list[float]] = list
    folds: tuple[float, ...] = ()

    @staticmethod
    def over_folds(values: Collection[float], value: float | None = None) -> "Figure":
        """`value` stands in for the folds' mean."""
        folds, mean = np.array(list(values)), float(np.mean(list(values)))
        middle = mean if value is None else value

        def statistic(weights: Weights) -> float:
            return middle - mean + float(np.average(folds, weights=weights))

        return Figure(middle, partial(resampled, len(folds), statistic), tuple(folds.tolist()))

    def spread(self) -> dict[str, float]:
        """{"std"} over folds or splits, or {"low", "high"}: a 95% interval."""
        if self.folds:
            return {"std": float(np.std(self.folds))}
        if not (values := [value for value in self.replicates() if np.isfinite(value)]):
            return {}
        low, high = np.percentile(values, [2.5, 97.5]).tolist()
        return {"low": low, "high": high}


def resampled(identities: int, statistic: Callable[[Weights], float]) -> list[float]:
    """The bootstrap over identities. `statistic` gets how often each one was drawn."""
    random = np.random.default_rng(0)
    draws = (random.integers(identities, size=identities) for _ in range(_RESAMPLES))
    with np.errstate(invalid="ignore", divide="ignore"):
        return [statistic(np.bincount(each, minlength=identities) * 1.0) for each in draws]


def share(hits: Mask, owners: Integers) -> Figure:
    """The share of trials that hit, each of which belongs to an identity."""
    if not len(hits):
        return Figure(None)

    def replicates() -> list[float]:
        index = np.unique(owners, return_inverse=True)[1]
        hit, tried = np.bincount(index, hits), np.bincount(index)
        return resampled(len(tried), lambda weights: float(weights @ hit / (weights @ tried)))

    return Figure(float(hits.mean()), replicates)


@dataclass
class Result:
    figures: dict[str, Figure] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)  # "roc": FAR, TAR; "cmc": rank, rate

    def __or__(self, other: "Result") -> "Result":
        return Result(*(mine | vars(other)[name] for name, mine in vars(self).items()))

    def values(self) -> dict[str, float | None]:
        return {key: figure.value for key, figure in self.figures.items()}


class Benchmark(ABC):
    """Images, and a protocol for scoring their embeddings."""

    name: str
    images: Images
    identities: Collection[str] = ()  # their names, where the set has any
    mirror = True

    @abstractmethod
    def score(self, vectors: Vectors, readable: Mask) -> Result:
        """`vectors` are raw, and may be overwritten. Unreadable images are left out."""


def label(key: str) -> str:
    """A figure's key, for people."""
    measure, _, rate = key.partition("@")
    if not rate:
        return measure.replace("rank", "rank-")
    name, _, value = rate.partition("=")
    kind, _, measure = measure.rpartition(" ")
    return f"{kind} {measure.upper()} at {name.upper()} {float(value):.0e}".replace(
        "e-0", "e-"
    ).strip()
