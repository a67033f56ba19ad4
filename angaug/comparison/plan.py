"""The rows of a comparison, and the runs behind them."""

import dataclasses
import hashlib
import itertools
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from angaug.data.faces import Images
from angaug.data.images import SIDE
from angaug.data.loader import Loader
from angaug.errors import InputError
from angaug.evaluation.benchmarks import read_benchmark
from angaug.evaluation.results import Benchmark
from angaug.models.loading import locate
from angaug.training.build import read_training_set
from angaug.training.config import FREE, Config, make_config, parse_setting
from angaug.training.run import digest

MOST_RUNS = 10_000
_OF_DRAWS = ("count", "strength", "rate", "covariance_of")
_ALWAYS = ("recipe", "epochs", "accumulate")  # of the free settings, these tell runs apart


class Test(NamedTuple):
    """A benchmark, as the command line names it."""

    name: str
    data: Path
    pairs: Path | None
    fingerprint: str = ""

    def read(self, config: Config) -> Benchmark:
        return read_benchmark(self.data, self.pairs, config.detector)


class Job(NamedTuple):
    name: str  # the same for the same settings and data, in every comparison
    config: Config
    settings: dict[str, Any]  # those that decide the result


class Row(NamedTuple):
    variant: str  # a method, with any settings of its own
    swept: dict[str, Any]
    jobs: list[Job]  # one for each seed

    @property
    def label(self) -> str:
        return " ".join([self.variant, *(f"{key}={value}" for key, value in self.swept.items())])


def check_name(flag: str, name: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name):
        raise InputError(f"{flag} needs a name of letters, digits, dots and dashes, got {name!r}")
    return name


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _brightness(images: Images, config: Config) -> float:
    sample = Loader(images, SIDE, assume_aligned=config.assume_aligned).check()
    return round(statistics.fmean(sample or [0]), 1)


def read_tests(given: Sequence[Sequence[str]], config: Config) -> list[Test]:
    """Opens each one, so that a mistake shows before any training."""
    tests: dict[str, Test] = {}
    for words in given:
        if len(words) not in (2, 3):
            raise InputError(f"--benchmark takes NAME DATA [PAIRS], got {' '.join(words)}")
        if check_name("--benchmark", words[0]).casefold() in tests:
            raise InputError(f"two benchmarks are named {words[0]}")
        test = Test(words[0], Path(words[1]), Path(words[2]) if words[2:] else None)
        benchmark, listing = test.read(config), test.pairs or test.data
        about = len(benchmark.images), sorted(benchmark.identities)
        lists = _file_hash(listing) if listing.is_file() else None
        fingerprint = _hash(about, lists, _brightness(benchmark.images, config))
        tests[test.name.casefold()] = test._replace(fingerprint=fingerprint)
    return list(tests.values())


def _assignment(text: str) -> tuple[str, list[Any]]:
    key, equals, values = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} must be a setting and its value, as in scale=32")
    parsed = [parse_setting(key, value) for value in values.split(",")]
    if (name := parsed[0][0]) in ("method", "seed", "out", "device"):
        raise InputError(f"{name} cannot be swept; see --methods, --seeds, --out and --devices")
    return name, list(dict.fromkeys(value for _, value in parsed))


def plan(
    variants: Sequence[str],
    seeds: Sequence[int],
    sweeps: Sequence[str],
    flags: dict[str, Any],
    file: Path | None,
) -> list[Row]:
    """A variant's own settings outrank the swept ones, which outrank the flags."""
    axes = dict(map(_assignment, sweeps))
    if len(axes) < len(sweeps):
        raise InputError("a setting is swept twice")
    variants, seeds = list(dict.fromkeys(variants)), list(dict.fromkeys(seeds))
    points = list(itertools.islice(itertools.product(*axes.values()), MOST_RUNS + 1))
    if len(points) * len(variants) * len(seeds) > MOST_RUNS:
        raise InputError(f"that is over {MOST_RUNS:,} runs")

    rows: list[Row] = []
    sets: dict[object, str] = {}
    for variant, point in itertools.product(variants, points):
        method, *rest = re.split(r"[:,]", variant)
        own = {name: value for name, (value,) in map(_assignment, rest)}
        swept = dict(zip(axes, point, strict=True))
        settings = flags | swept | own | {"method": method}
        for length, other in (("steps", "epochs"), ("epochs", "steps")):
            if length in swept | own and other not in swept | own:
                settings.pop(other, None)
        jobs = [_job(make_config(settings | {"seed": seed}, file), sets) for seed in seeds]
        rows.append(Row(variant, swept, jobs))
    return rows


def _job(config: Config, sets: dict[object, str]) -> Job:
    plain = Config()
    if config.method != "angaug":  # so that a sweep of the draws trains such a method only once
        config = dataclasses.replace(config, **{key: getattr(plain, key) for key in _OF_DRAWS})
    source = config.data, config.image_root, config.init
    if source not in sets:
        faces = read_training_set(dataclasses.replace(config, drop_rare=False))
        start = _file_hash(locate(config.init)) if config.init else None
        sets[source] = _hash(digest(faces), _brightness(faces.images, config), start)
    # Defaults are left out, so that a new setting does not rename every run.
    settings = {
        key: value
        for key, value in config.as_dict().items()
        if (key in _ALWAYS or key not in FREE) and value != getattr(plain, key)
    }
    return Job(f"{config.method}-{_hash(settings, sets[source])}", config, settings)
