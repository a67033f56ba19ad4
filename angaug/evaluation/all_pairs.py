"""A labelled set against itself: every pair, and each image against all the others."""

import numpy as np

from angaug.data.faces import Faces
from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors, normalise
from angaug.evaluation.identification import from_ranks
from angaug.evaluation.results import Benchmark, Integers, Result
from angaug.evaluation.verification import FARS, Verification, similarities

_BLOCK = 2**23  # scores held at once


class AllPairs(Benchmark):
    def __init__(self, faces: Faces, name: str) -> None:
        if len(faces.identities) < 2 or faces.counts.max() < 2:
            raise InputError(f"{name} needs at least two identities, one of them with two images")
        self.name, self.labels = f"{name}, all pairs", faces.labels
        self.images, self.identities = faces.images, faces.identities

    def score(self, vectors: Vectors, readable: Mask) -> Result:
        return all_pairs(normalise(vectors[readable]), self.labels[readable])


def all_pairs(units: Vectors, labels: Integers, fars: tuple[float, ...] = FARS) -> Result:
    """Rank-k is leave-one-out, over the images whose identity has another. A tie is a miss."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    images = len(labels)
    verification = Verification((images**2 - int(np.square(counts).sum())) // 2, fars)
    genuine, owners, ranks = [], [], np.empty(images, np.int64)
    size = max(1, _BLOCK // images)
    for first in range(0, images, size):
        rows = slice(first, first + size)
        scores, own = similarities(units[rows], units), labels[rows]
        np.fill_diagonal(scores[:, first:], -np.inf)
        row, column = np.divmod(np.flatnonzero(own[:, None] == labels), images)
        mates, best = scores[row, column], np.full(len(scores), -np.inf, np.float32)
        np.maximum.at(best, row, mates)
        scores[row, column] = -np.inf
        ranks[rows] = 1 + np.count_nonzero(scores >= best[:, None], axis=1)

        later = first + row < column  # each pair once
        genuine.append(mates[later])
        owners.append(own[row[later]].astype(np.int32))
        scores = np.ascontiguousarray(scores[:, first:])
        scores[np.tril_indices(len(scores))] = -np.inf

        def who(at: Integers, first: int = first) -> tuple[Integers, Integers]:
            row, column = np.divmod(at, images - first)
            return labels[first + row], labels[first + column]

        verification.add_impostors(scores, who)

    result = verification.finish(np.concatenate(genuine), np.concatenate(owners), len(counts))
    mated = counts[labels] > 1
    return result | from_ranks(ranks[mated], labels[mated], reported=(1,))
