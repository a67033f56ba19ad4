"""1:1 metrics, as pure functions of scores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from angaug.evaluation.embedding import Mask, Vectors
from angaug.evaluation.results import Figure, Integers, Result, Scores, Weights, resampled

FARS = (1e-2, 1e-3)
Who = Callable[[Integers], tuple[Integers, Integers]]  # the two identities at flat positions


def similarities(left: Vectors, right: Vectors) -> Scores:
    # NumPy allocates: a stream of torch's aligned blocks fragments glibc's heap by gigabytes.
    scores = np.empty((len(left), len(right)), np.float32)
    torch.mm(torch.from_numpy(left), torch.from_numpy(right).T, out=torch.from_numpy(scores))
    return scores


def pair_scores(units: Vectors, first: Integers, second: Integers) -> Scores:
    used = [np.bincount(side, minlength=len(units)) > 0 for side in (first, second)]
    if int(used[0].sum()) * int(used[1].sum()) <= 8 * len(first):  # dense, as IJB-C's list is
        table = similarities(units[used[0]], units[used[1]])
        return table[(np.cumsum(used[0]) - 1)[first], (np.cumsum(used[1]) - 1)[second]]
    chunks = [slice(at, at + 4096) for at in range(0, len(first), 4096)]
    return np.concatenate(
        [np.einsum("nd,nd->n", units[first[c]], units[second[c]]) for c in chunks]
    )


def connected(size: int, first: Integers, second: Integers) -> Integers:
    """Identities from genuine pairs alone: things that a chain of them links are one person."""
    parents = list(range(size))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for a, b in zip(first.tolist(), second.tolist(), strict=True):
        parents[root(a)] = root(b)
    return np.unique([root(node) for node in range(size)], return_inverse=True)[1]


def fold_accuracy(scores: Scores, same: Mask, folds: Integers) -> Figure:
    """InsightFace's: each fold is scored at the threshold that is best on the others."""
    distances, thresholds = 2 - 2 * scores.astype(np.float64), np.arange(400) / 100

    def right(chosen: Mask) -> NDArray[Any]:
        below = [
            np.searchsorted(np.sort(distances[chosen & kind]), thresholds) for kind in (same, ~same)
        ]
        return below[0] + (chosen & ~same).sum() - below[1]

    names, sizes = np.unique(folds, return_counts=True)
    if len(names) < 2 or same.all() or not same.any():
        return Figure(None)
    counts = np.stack([right(folds == name) for name in names])  # (folds, thresholds)
    best = (counts.sum(0) - counts).argmax(1)
    return Figure.over_folds(counts[np.arange(len(names)), best] / sizes)


class _Highest:
    """The `count` highest of every `step`-th score of a stream, with their identities if asked."""

    def __init__(self, count: int, step: int = 1) -> None:
        self.count, self.step, self.floor, self.phase = count, step, np.float32(-np.inf), 0
        self.parts: list[tuple[NDArray[Any], ...]] = []

    def add(self, scores: Scores, who: Who | None = None) -> None:
        taken = scores[self.phase :: self.step]
        at = np.flatnonzero(taken > self.floor)
        self.parts.append((taken[at], *(who(self.phase + at * self.step) if who else ())))
        self.phase = (self.phase - len(scores)) % self.step
        if sum(len(part[0]) for part in self.parts) > 1.5 * self.count:
            kept = self._joined()
            if who:
                order = np.argpartition(kept[0], -self.count)[-self.count :]
                self.parts = [tuple(each[order] for each in kept)]
            else:
                kept[0].partition(-self.count)
                self.parts = [(kept[0][-self.count :].copy(),)]
            self.floor = self.parts[0][0][0]

    def _joined(self) -> list[NDArray[Any]]:
        parts, self.parts = self.parts, []
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def descending(self) -> list[NDArray[Any]]:
        kept = self._joined()
        if len(kept) == 1:
            kept[0].sort()
            return [kept[0][::-1]]
        order = np.argsort(kept[0])[::-1]
        return [each[order] for each in kept]


def _odd_step(total: int, wanted: int) -> int:
    """Odd, so that a sample does not keep to the same columns of a block."""
    return total // wanted | 1


class Verification:
    """TAR at some FARs, from impostor scores that arrive in blocks and are mostly not kept.

    With N impostor pairs, a pair is accepted if it scores strictly above the (⌊FAR·N⌋ + 1)-th
    highest of them. The figures are exact. Their intervals use even samples of large sets.
    """

    def __init__(self, impostor_pairs: int, fars: tuple[float, ...] = FARS) -> None:
        self.total = impostor_pairs
        self.allowed = {far: math.floor(far * impostor_pairs + 1e-9) for far in fars}
        # A small set's whole ROC is kept.
        self.exact = _Highest(max(*self.allowed.values(), min(impostor_pairs, 2**21)) + 1)
        self.uniform = _Highest(2**20, _odd_step(impostor_pairs, 50_000))
        self.tails = {}
        for far, allowed in self.allowed.items():
            step = _odd_step(allowed, 5000)
            self.tails[far] = _Highest(4 * allowed // step + 200, step)

    def add_impostors(self, scores: Scores, who: Who) -> None:
        """A score of -inf is no pair."""
        self.exact.add(scores.ravel())
        for sample in (self.uniform, *self.tails.values()):
            sample.add(scores.ravel(), who)

    def finish(self, genuine: Scores, owners: Integers, identities: int) -> Result:
        counts = {"genuine_pairs": len(genuine), "impostor_pairs": self.total}
        result = Result({f"tar@far={far:g}": Figure(None) for far in self.allowed}, counts)
        self.thresholds: dict[float, float] = {}
        if not (len(genuine) and self.total):
            return result
        (impostors,), (_, *everyone) = self.exact.descending(), self.uniform.descending()
        step = _odd_step(len(genuine), 100_000)
        for far, allowed in self.allowed.items():
            if allowed:
                threshold = self.thresholds[far] = impostors[allowed]
                tail = self.tails[far].descending()
                tar = partial(
                    _weighted_tar, genuine[::step], owners[::step], tail, everyone, threshold
                )
                figure = Figure(
                    float((genuine > threshold).mean()), partial(resampled, identities, tar)
                )
                result.figures[f"tar@far={far:g}"] = figure
        ranks = (
            np.unique(np.geomspace(1, min(len(impostors), self.exact.count), 300).astype(int)) - 1
        )
        rejected = np.searchsorted(np.sort(genuine), impostors[ranks], side="right")
        result.curves["roc"] = ranks / self.total, 1 - rejected / len(genuine)
        return result


def _weighted_tar(
    genuine: Scores,
    owners: Integers,
    tail: list[NDArray[Any]],
    everyone: list[Integers],
    threshold: float,
    weights: Weights,
) -> float:
    """An impostor pair counts as often as both of its identities were drawn."""
    scores, first, second = tail
    weights = np.r_[weights, 1]  # identity -1, a distractor, is not resampled
    if len(scores):
        allowed = (scores > threshold).sum() * (weights[everyone[0]] * weights[everyone[1]]).mean()
        accepted = np.cumsum(weights[first] * weights[second])
        threshold = scores[min(int(np.searchsorted(accepted, allowed, "right")), len(scores) - 1)]
    return float(weights[owners] @ (genuine > threshold) / weights[owners].sum())


def listed_pairs(
    scores: Scores, same: Mask, first: Integers, second: Integers, fars: tuple[float, ...] = FARS
) -> tuple[Result, dict[float, float]]:
    """The result and its thresholds. `first` and `second` are each pair's identities."""
    others = np.flatnonzero(~same)
    verification = Verification(len(others), fars)
    verification.add_impostors(scores[others], lambda at: (first[others[at]], second[others[at]]))
    identities = 1 + int(max(first.max(), second.max()))
    return verification.finish(scores[same], first[same], identities), verification.thresholds
