"""`angaug compare`."""

import csv
import re
import subprocess
import sys

import miniatures
import numpy as np
import pytest
from builds import ROOT

from angaug.comparison.intervals import estimate
from angaug.comparison.plan import plan
from angaug.evaluation.results import Figure, share


def arguments(drawn, out, *more):
    fixed = "--recipe cpu --batch-size 16 --steps 6 --devices cpu --jobs 1"
    sets = "--data", drawn / "train", "--benchmark", "val", drawn / "val", "--out", out
    return ["compare", *fixed.split(), *map(str, (*sets, *more))]


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_killed_half_way_it_repeats_nothing_and_gives_the_same_tables(command, drawn, tmp_path):
    what = "--methods", "angaug", "softmax", "--seeds", 0, 1
    line = [sys.executable, "-m", "angaug", *arguments(drawn, tmp_path / "broken", *what)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        assert any(each.startswith("[2/4]") for each in process.stdout)
        process.kill()
        process.communicate()  # which ends when the run in progress has gone too
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("broken/scores/*")}
    assert "4 runs, of which 2 are finished" in command(*arguments(drawn, "broken", *what))
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    command(*arguments(drawn, "whole", *what))
    for name in ("comparison.md", "comparison.csv", "comparison-val.png"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()

    ours, theirs, lead = (
        r for r in table(tmp_path / "whole/comparison.csv") if r["figure"] == "rank1"
    )
    assert float(lead["mean"]) == pytest.approx(
        float(ours["mean"]) - float(theirs["mean"]), abs=2e-5
    )
    runs = [path for path in tmp_path.glob("whole/runs/softmax-*") if path.is_dir()]
    shown = [command("eval", run, "--data", drawn / "val", "--json") for run in runs]
    values = [float(re.search(r'"rank1": ([\d.]+)', each)[1]) for each in shown]
    assert float(theirs["mean"]) == pytest.approx(np.mean(values), abs=1e-5) and len(values) == 2


def test_it_carries_on_past_a_run_that_fails(command, drawn, tmp_path):
    what = "--methods", "cosface:accumulate=99", "arcface", "--seeds", 0
    assert "1 of 2 runs failed" in command(*arguments(drawn, "out", *what), fails=True)
    shown = (tmp_path / "out/comparison.md").read_text()
    assert "| cosface:accumulate=99 | 0, 1 failed | failed |" in shown
    assert re.search(r"\| arcface \| 1 \| \d", shown) and "cannot be split in 99" in shown


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--methods", "arcfase"], "--method must be one of"),
        (["--methods", "arcface:scale"], "as in scale=32"),
        (["--methods", "arcface:scal=3"], "did you mean scale"),
        (["--sweep", "count=1,x"], "--count must be a whole number, got 'x'"),
        (["--sweep", "seed=1,2"], "see --methods, --seeds"),
        (["--sweep", "lr=1", "lr=2"], "swept twice"),
        (["--sweep", *(f"{k}=1,2,3,4,5,6,7,8" for k in ("lr", "clip", "m1", "m3"))], "over 10,000"),
        (["--benchmark", "=1+1", "x"], "needs a name of letters"),
        (["--benchmark", "VAL", "x"], "two benchmarks are named"),
        (["--benchmark", "lfw", "nowhere"], "nowhere does not exist"),
        (["--name", "../up"], "needs a name of letters"),
    ],
)
def test_a_mistake_shows_before_any_training(command, drawn, tmp_path, more, message):
    assert message in command(*arguments(drawn, "out", *more), fails=True)
    assert not (tmp_path / "out").exists()


def test_runs_are_told_apart_by_what_decides_them(drawn):
    def names(method, *sweep, **flags):
        flags = {"data": drawn / "train", "recipe": "cpu"} | flags
        return [row.jobs[0].name for row in plan([method], [0], sweep, flags, None)]

    assert len(set(names("angaug", "count=1,10", "drop-rare=True,false"))) == 4
    assert len(set(names("arcface", "count=1,10", "workers=0,1"))) == 1
    assert names("arcface:scale=9", steps=3) == names("arcface", "steps=3", scale=9.0, epochs=1.0)
    assert names("arcface") != names("arcface", data=drawn / "val")


def test_intervals_cover_the_truth_and_pairing_narrows_them():
    """Two methods, 2 points apart, on 300 identities of differing difficulty and 3 seeds."""
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(60):
        luck, owners = random.random((300, 4)), np.arange(1200) // 4
        ease = np.clip(random.normal(0.6, 0.15, (300, 1)), 0, 1)
        tables = []
        for gain in (0.02, 0):
            hits = [luck < ease + gain + random.normal(0, 0.01) for _ in range(3)]
            figures = [share(each.ravel(), owners) for each in hits]
            tables.append(np.array([[each.value, *each.replicates()] for each in figures]))
        mean, lead = (estimate(t[:, 0], t[:, 1:]) for t in (tables[1], tables[0] - tables[1]))
        covered.append([mean.low < 0.6 < mean.high, lead.low < 0.02 < lead.high])
        widths.append([mean.high - mean.low, lead.high - lead.low])
    assert np.mean(covered, 0).min() >= 0.9
    assert np.mean(widths, 0)[1] < 0.9 * np.mean(widths, 0)[0]


def test_folds_are_resampled_where_there_are_no_identities():
    figure = Figure.over_folds([0.1, 0.5, 0.6], value=0.45)
    assert np.mean(figure.replicates()) == pytest.approx(0.45, abs=0.02)
    assert np.std(figure.replicates()) == pytest.approx(figure.spread()["std"] / 3**0.5, rel=0.15)


def test_the_documented_commands(command, drawn, people, tmp_path):
    page = (ROOT / "docs/comparing.md").read_text(encoding="utf-8")
    script = re.search(r"```sh\n(SETS=.*?)```", page, re.DOTALL)[1]
    small = "--backbone small --dim 16 --steps 3 --seeds 0 --devices cpu --no-tensorboard"
    echo = f'angaug() {{ echo "$@" {small}; }}\n{script}'
    lines = subprocess.run(["bash", "-c", echo], capture_output=True, text=True, check=True).stdout
    (tmp_path / "casia").symlink_to(drawn / "train")
    for name in ("lfw", "ytf", "ijb_a", "megaface"):
        getattr(miniatures, name)(tmp_path / name.replace("_", "-"), people)
    for line in lines.splitlines():
        command(*line.split())

    for name, rows in {"methods": 7, "draws": 5, "batch": 4}.items():
        found = [row for row in table(tmp_path / f"paper/{name}.csv") if not row["minus"]]
        wanted = {
            "LFW": "tar@far=0.01",
            "YTF": "tar@far=0.01",
            "IJB-A": "rank1",
            "MegaFace": "rank1",
        }
        for benchmark, figure in wanted.items():
            own = [r for r in found if (r["benchmark"], r["figure"]) == (benchmark, figure)]
            assert len(own) == rows and all(0 < float(r["mean"]) <= 1 for r in own)
            assert (tmp_path / f"paper/{name}-{benchmark}.png").exists()
