"""The bench's bookkeeping. Nothing here asserts a time."""

import json
import re

import pytest
import torch

from bench import rivals, scale, step, sweep, tuning
from bench.__main__ import main
from bench.inputs import Problem, Size


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr("bench.peak._STEPS", 1000)


def run(tmp_path, *arguments):
    flags = ["--size", "6,4,50,32", "--rounds", "1", "--seconds", "0", "--device", "cpu"]
    main([*flags, "--out", str(tmp_path / "bench"), *arguments])
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    return {row["name"]: row for row in case["results"]}


@pytest.mark.parametrize(
    ("flags", "some"),
    [([], "plain"), (["--size", "6,0,50,32"], "metric-learning"), (["--logits"], "eager")],
)
def test_every_rival_gives_the_right_answer(tmp_path, flags, some):
    if some == "metric-learning":
        pytest.importorskip("pytorch_metric_learning")
    rows = run(tmp_path, *flags)
    assert some in rows and all(row["median_ms"] > 0 for row in rows.values())
    assert all(0 < row["error"] < 1e-5 for name, row in rows.items() if name != "products")


def test_half_precision_is_timed_beside_float32(tmp_path):
    rows = run(tmp_path, "--precision", "bf16")
    assert rows["float32"]["error"] < 1e-5 < rows["eager"]["error"]


def test_a_tuned_run_starts_again_with_the_settings(tmp_path):
    flags = ["--size", "6,4,50,32", "--rounds", "1", "--seconds", "0", "--rivals", "eager"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*flags, "--tuned", "--device", "cpu", "--out", str(tmp_path / "bench")])
    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["machine"]["allocator"] == tuning.ALLOCATOR
    assert all(row["error"] < 1e-5 for row in written["cases"][0]["results"])


def test_the_sweep_holds_its_rivals_to_the_right_answer(tmp_path, monkeypatch):
    size, threads = Size(10, 3, 40, 32), torch.get_num_threads()
    problems = [Problem(size, 0.3), Problem(size, 0), Problem(size, confident=True)]
    monkeypatch.setattr(sweep, "points", lambda *_: [(each, threads) for each in problems])
    sweep.main(["--out", str(tmp_path / "sweep"), "--seconds", "0"])
    cases = json.loads((tmp_path / "sweep.json").read_text())["cases"]
    assert len(cases) == 3 and (tmp_path / "sweep.png").exists()
    for case in cases[:2]:
        assert all(row["error"] < 1e-5 for row in case["results"][:-1])
    assert cases[2]["lead"] > 0


@pytest.mark.parametrize(
    ("fused", "rival", "products", "met"),
    [(1, 1.1, 0.1, True), (1, 0.9, 1, False), (4, 7, 1, False), (4, 7, 3.5, True), (4, 8, 1, True)],
)
def test_the_sweeps_aim(fused, rival, products, met):
    times = {"fused": fused, "eager": 100, "compiled": rival, "products": products}
    rows = [{"name": name, "median_ms": time, "failure": None} for name, time in times.items()]
    found = sweep.verdict({"results": rows})
    assert (found["best_rival"], found["aim_met"]) == ("compiled", met)


def test_a_shape_with_no_working_rival_is_not_a_win():
    rows = [{"name": name, "median_ms": 1, "failure": None} for name in ("fused", "products")]
    rows.append({"name": "compiled", "median_ms": None, "failure": "wrong answer"})
    assert sweep.verdict({"results": rows}) == {"best_rival": None, "lead": None, "aim_met": None}


@pytest.mark.parametrize(
    ("broken", "failure"),
    [
        (lambda *inputs: torch.empty(2**46), "out of memory"),
        (lambda *inputs: rivals.direct(*inputs[:3], None, inputs[4]), "wrong answer"),
        (lambda *inputs: 1 / 0, "cannot compile: division by zero"),
    ],
)
def test_a_rival_that_fails_is_marked_and_the_rest_go_on(tmp_path, monkeypatch, broken, failure):
    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    rows = run(tmp_path, "--rivals", "compiled", "plain")
    assert (rows["compiled"]["failure"], rows["compiled"]["median_ms"]) == (failure, None)
    assert rows["plain"]["median_ms"] > 0


def test_the_scale_bench_sends_what_its_formula_says(capfd):
    scale.main(["--classes", "300", "--sample-rate", "0.5", "--ranks", "2", "--steps", "3"])
    *_, sent, formula = capfd.readouterr().out.splitlines()[-1].split(" | ")
    assert float(formula) == 1.56 <= float(sent)  # other tests may use the interface too


def test_the_step_bench_runs_each_part(capsys, monkeypatch):
    monkeypatch.setattr(step, "times_ms", lambda work, *_: [work(), 1.0][1:])
    step.main(["--recipe", "cpu", "--identities", "10", "--batch-size", "4", "--rounds", "1"])
    parts = re.findall(r"(\w[\w ]*) 1.0 ms", capsys.readouterr().out)
    assert parts[2:] == ["backbone", "head", "optimiser", "step", "step with no draws"]
