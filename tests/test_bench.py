"""The bench's bookkeeping. Nothing here asserts a time."""

import json

import pytest
import torch

from bench import rivals, scale
from bench.__main__ import main


def run(tmp_path, *names):
    flags = ["--size", "6,4,50,32", "--rounds", "1", "--seconds", "0", "--device", "cpu"]
    main([*flags, "--out", str(tmp_path / "bench"), "--rivals", *names])
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    return {row["name"]: row for row in case["results"]}


def test_every_rival_gives_the_right_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    rows = run(tmp_path, "eager", "compiled", "compiled-factorised", "plain", "products")
    assert all(row["median_ms"] > 0 for row in rows.values())
    assert rows.pop("products")["error"] is None
    assert all(0 < row["error"] < 1e-5 for row in rows.values())


@pytest.mark.parametrize(
    ("broken", "failure"),
    [
        (lambda *inputs: torch.empty(2**46), "out of memory"),
        (lambda *inputs: rivals.plain(*inputs[:3]), "wrong answer"),
        (lambda *inputs: 1 / 0, "cannot compile: division by zero"),
    ],
)
def test_a_rival_that_fails_is_marked_and_the_rest_go_on(tmp_path, monkeypatch, broken, failure):
    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    rows = run(tmp_path, "compiled", "plain")
    assert (rows["compiled"]["failure"], rows["compiled"]["median_ms"]) == (failure, None)
    assert rows["plain"]["median_ms"] > 0


def test_the_scale_bench_sends_what_its_formula_says(capfd):
    scale.main(["--classes", "300", "--sample-rate", "0.5", "--ranks", "2", "--steps", "3"])
    *_, sent, formula = capfd.readouterr().out.splitlines()[-1].split(" | ")
    assert float(formula) == 1.56 <= float(sent)  # other tests may use the interface too
