"""1:N metrics, as pure functions of scores."""

import math
from functools import partial

import numpy as np

from angaug.evaluation.embedding import Vectors, normalise
from angaug.evaluation.results import Figure, Integers, Result, Scores, Weights, resampled, share

MOST_RANK = 100
FPIRS = (0.1, 0.01)


def from_ranks(ranks: Integers, owners: Integers, reported: tuple[int, ...] = (1, 5)) -> Result:
    """Each trial's rank counts from 1."""
    result = Result({f"rank{k}": share(ranks <= k, owners) for k in reported})
    if len(ranks):
        at = np.arange(1, MOST_RANK + 1)
        result.curves["cmc"] = at, np.searchsorted(np.sort(ranks), at, side="right") / len(ranks)
    return result


def pool_templates(
    vectors: Vectors, faces: Integers, templates: Integers, media: Integers
) -> Vectors:
    """The mean within each medium, summed over a template's media and normalised.

    The arguments have an entry for each appearance of a face. Templates count from 0.
    """
    _, medium = np.unique(media, return_inverse=True)
    _, group, sizes = np.unique(
        templates * (medium.max() + 1) + medium, return_inverse=True, return_counts=True
    )
    pooled = np.zeros((templates.max() + 1, vectors.shape[1]), np.float32)
    order = np.argsort(templates, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(templates[order])) + 1):
        pooled[templates[rows[0]]] = (1 / sizes[group[rows]]) @ vectors[faces[rows]]
    return normalise(pooled)


def search(scores: Scores, probes: Integers, gallery: Integers) -> Result:
    """Rank-k over the probes whose subject is in the gallery, and open-set TPIR. A tie is a miss.

    `scores` is (probes, gallery), and the other two are their subjects.
    """
    is_mate = probes[:, None] == gallery
    mated, mate = is_mate.any(1), np.max(scores, 1, where=is_mate, initial=-np.inf)
    ranks = 1 + ((scores >= mate[:, None]) & ~is_mate).sum(1)
    result = from_ranks(ranks[mated], probes[mated])
    result.counts = {"mated_probes": int(mated.sum()), "other_probes": int((~mated).sum())}

    names, owners = np.unique(probes, return_inverse=True)
    alarms = scores[~mated].max(1, initial=-np.inf)
    order, found = np.argsort(-alarms), np.where(ranks == 1, mate, -np.inf)[mated]

    def tpir(fpir: float, weights: Weights) -> float:
        raised, tried = np.cumsum(weights[owners[~mated]][order]), weights[owners[mated]]
        at = int(np.searchsorted(raised, max(math.floor(fpir * raised[-1] + 1e-9), 1)))
        threshold = alarms[order[min(at, len(order) - 1)]]
        return float(tried @ (found > threshold) / tried.sum())

    for fpir in FPIRS:
        figure = Figure(None)
        if mated.any() and fpir * len(alarms) >= 1:
            statistic = partial(tpir, fpir)
            figure = Figure(
                statistic(np.ones(len(names))), partial(resampled, len(names), statistic)
            )
        result.figures[f"tpir@fpir={fpir:g}"] = figure
    return result


def mean_over(splits: list[Result]) -> Result:
    """Each figure's mean and spread, the counts' sums, and the curves' means."""
    if len(splits) == 1:
        return splits[0]
    result = Result(counts={k: sum(each.counts[k] for each in splits) for k in splits[0].counts})
    for key in splits[0].figures:
        values = [value for each in splits if (value := each.figures[key].value) is not None]
        result.figures[key] = (
            Figure.over_folds(values) if len(values) == len(splits) else Figure(None)
        )
    for name, (at, _) in splits[0].curves.items():
        curves = [np.interp(at, *each.curves[name]) for each in splits if name in each.curves]
        result.curves[name] = at, np.mean(curves, axis=0)
    return result
