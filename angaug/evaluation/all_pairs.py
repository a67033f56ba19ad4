"""Scores of a labelled set against itself: every pair, and each image against all the others."""

import math

import numpy as np
from numpy.typing import NDArray

FARS = (1e-2, 1e-3)
_BLOCK = 2**23  # scores held at once


def all_pairs(
    embeddings: NDArray[np.float32], labels: NDArray[np.int64], fars: tuple[float, ...] = FARS
) -> dict[str, float | None]:
    """TAR at each FAR, and leave-one-out rank-1. None is a figure that the set cannot resolve.

    With N impostor pairs, a pair is accepted if it scores strictly above the (⌊FAR·N⌋ + 1)-th
    highest of them. Rank-1 is over the images whose identity has another; a tie is a miss.
    """
    images = len(labels)
    counts = np.unique(labels, return_counts=True)[1]
    impostor_pairs = (images**2 - int(np.square(counts).sum())) // 2
    allowed = {far: math.floor(far * impostor_pairs + 1e-9) for far in fars}
    highest, genuine = _Highest(max(allowed.values()) + 1), []
    best_mate, best_other = np.full((2, images), -np.inf, np.float32)

    size = max(1, _BLOCK // images)
    for first in range(0, images, size):
        rows, columns = slice(first, first + size), slice(first, None)
        scores = embeddings[rows] @ embeddings[columns].T
        scores[np.tril_indices(len(scores))] = -np.inf  # each pair once
        row, column = np.nonzero(labels[rows, None] == labels[columns])
        row, column = row[row < column], column[row < column]
        genuine.append(scores[row, column])
        np.maximum.at(best_mate, first + np.r_[row, column], np.tile(genuine[-1], 2))
        scores[row, column] = -np.inf
        best_other[rows] = np.maximum(best_other[rows], scores.max(1))
        best_other[columns] = np.maximum(best_other[columns], scores.max(0))
        highest.add(scores)

    mates, thresholds, mated = np.concatenate(genuine), highest.descending(), best_mate > -np.inf
    results = {
        f"tar@far={far:g}": float((mates > thresholds[k]).mean()) if k and len(mates) else None
        for far, k in allowed.items()
    }
    return results | {
        "rank1": float((best_mate > best_other)[mated].mean()) if len(mates) else None
    }


class _Highest:
    """The `count` highest of a stream of scores."""

    def __init__(self, count: int) -> None:
        self.count, self.floor = count, np.float32(-np.inf)
        self.parts: list[NDArray[np.float32]] = []

    def add(self, scores: NDArray[np.float32]) -> None:
        self.parts.append(scores[scores > self.floor])
        if sum(map(len, self.parts)) > 2 * self.count:
            kept = np.partition(np.concatenate(self.parts), -self.count)[-self.count :]
            self.parts, self.floor = [kept.copy()], kept[0]

    def descending(self) -> NDArray[np.float32]:
        return np.sort(np.concatenate(self.parts))[::-1]
