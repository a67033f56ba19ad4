"""A comparison's figures, from its runs' scores."""

from pathlib import Path

import numpy as np

from angaug.comparison.intervals import Estimate, estimate
from angaug.comparison.plan import Row, Test
from angaug.comparison.scores import read_scores


class Results:
    def __init__(self, rows: list[Row], out: Path, failures: dict[str, str]) -> None:
        self.rows, self.failures = rows, failures
        self.scores = {job.name: read_scores(out, job) for row in rows for job in row.jobs}

    def keys(self, test: Test) -> list[str]:
        """The figures that this benchmark can resolve."""
        found = (each["benchmarks"].get(test.fingerprint, ()) for each in self.scores.values())
        return list(dict.fromkeys(key for figures in found for key in figures))

    def _by_seed(self, row: Row, test: Test, key: str) -> dict[int, list[float]]:
        """The value, and then its replicates."""
        return {
            job.config.seed: [figure["value"], *figure["replicates"]]
            for job in row.jobs
            if (figure := self.scores[job.name]["benchmarks"].get(test.fingerprint, {}).get(key))
        }

    def mean(self, row: Row, test: Test, key: str) -> Estimate | None:
        table = np.array(list(self._by_seed(row, test, key).values()))
        return estimate(table[:, 0], table[:, 1:], least=0) if len(table) else None

    def difference(self, row: Row, other: Row, test: Test, key: str) -> Estimate | None:
        """`row` less `other`, over the seeds that both finished."""
        ours, theirs = (self._by_seed(each, test, key) for each in (row, other))
        table = np.array([np.subtract(ours[seed], theirs[seed]) for seed in ours if seed in theirs])
        return estimate(table[:, 0], table[:, 1:]) if len(table) else None

    def failed(self, row: Row) -> int:
        return sum(job.name in self.failures for job in row.jobs)

    def collapsed(self, row: Row) -> int:
        return sum(self.scores[job.name].get("collapsed", False) for job in row.jobs)
