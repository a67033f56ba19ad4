"""Means and differences over seeds, with 95% intervals that resample identities and seeds."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SEED_RESAMPLES = 50  # for each resampling of the identities


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    seeds: int


def estimate(values: NDArray[Any], replicates: NDArray[Any], least: float = -1) -> Estimate:
    """`values` is (seeds,), and `replicates` (seeds, R): each seed's figure on the same R
    resamplings of the identities. For a paired interval, pass the differences of both."""
    seeds, mean, random = len(values), float(values.mean()), np.random.default_rng(0)
    samples = replicates.mean(0)
    samples = samples[np.isfinite(samples)] if np.isfinite(samples).any() else np.array([mean])
    if seeds > 1:
        size = _SEED_RESAMPLES, len(samples)
        moves = random.choice(values, (*size, seeds)).mean(2) - mean
        # A few seeds understate their own spread: with three, a plain bootstrap's 95% interval
        # holds the truth about 80% of the time. This factor gives it the width of Student's t.
        samples = samples + moves * np.sqrt(seeds / random.chisquare(seeds - 1, size))
    low, high = np.percentile(samples, [2.5, 97.5]).clip(least, 1).tolist()
    return Estimate(mean, low, high, seeds)
