"""A finished run's scores, as one small file. With it, the run's folder is no longer needed."""

import json
from pathlib import Path
from typing import Any

from angaug.comparison.plan import Job, Test
from angaug.errors import InputError
from angaug.evaluation.results import Result
from angaug.files import replacing

FORMAT_VERSION = 1
Scores = dict[str, Any]


def _path(out: Path, job: Job) -> Path:
    return out / "scores" / f"{job.name}.json"


def read_scores(out: Path, job: Job) -> Scores:
    """`benchmarks` maps a fingerprint to each figure's `value` and its bootstrap `replicates`."""
    path = _path(out, job)
    if not path.exists():
        return {"format_version": FORMAT_VERSION, "settings": job.settings, "benchmarks": {}}
    try:
        scores: Scores = json.loads(path.read_bytes())
        version, _ = scores["format_version"], scores["benchmarks"].keys()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged; delete it to score that run again") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade angaug")
    return scores


def missing(scores: Scores, tests: list[Test]) -> list[Test]:
    return [test for test in tests if test.fingerprint not in scores["benchmarks"]]


def add_scores(out: Path, job: Job, test: Test, result: Result, summary: dict[str, Any]) -> None:
    scores = read_scores(out, job) | {"collapsed": summary["collapsed"]}
    scores["benchmarks"][test.fingerprint] = {
        key: {"value": each.value, "replicates": [round(x, 4) for x in each.replicates()]}
        for key, each in result.figures.items()
        if each.value is not None
    }
    _path(out, job).parent.mkdir(exist_ok=True)
    with replacing(_path(out, job)) as file:
        file.write(json.dumps(scores, separators=(",", ":")).encode() + b"\n")
