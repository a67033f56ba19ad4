"""A run that is stopped, in any way, goes on to the result of one that was not."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
import torch
from builds import ROOT

from angaug.cli import main
from angaug.models.loading import load_checkpoint
from angaug.training import hardware, loop


def flags(drawn, out, *more, steps=14):
    settings = (
        f"--recipe cpu --device cpu --batch-size 16 --dropout 0.2 --steps {steps} --log-every 3"
    )
    sets = "--data", drawn / "train", "--val", drawn / "val", "--out", out
    return ["train", *settings.split(), *map(str, (*sets, "--val-every", 2, *more))]


def assert_same_run(folder, other):
    for name in ("checkpoint.pt", "best.pt"):
        ours, theirs = (load_checkpoint(each / name) for each in (folder, other))
        assert ours["step"] == theirs["step"] and ours.get("scaler") == theirs.get("scaler")
        tensors = [
            [each["backbone"], each["head"], [o["state"] for o in each.get("optimizers", [])]]
            for each in (ours, theirs)
        ]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    ours, theirs = (
        [
            json.loads(line) | {"seconds": 0}
            for line in (each / "metrics.jsonl").read_bytes().splitlines()
        ]
        for each in (folder, other)
    )
    assert ours == theirs


PAPER = "--recipe paper --backbone small --dim 16 --batch-size 8"  # passes of 5 and of 2 steps


@pytest.mark.parametrize(
    ("settings", "stop"),
    [
        ("--optimizer adamw", 7),
        ("--optimizer sgd --precision fp16 --sample-rate 0.9", 7),
        ("--optimizer ranger", 7),
        ("--sample-rate 0.5 --accumulate 2 --oversample 4", 7),
        (PAPER, 6),
        (f"{PAPER} --optimizer ranger", 10),
        *[(f"--method {name}", 7) for name in ("softmax", "center", "adaface", "cosface")],
        ("--method ftl --ftl-pretrain 0.4", 7),
        ("--method ftl --ftl-pretrain 0.4", 9),
    ],
)
def test_stopped_in_the_middle_of_an_epoch(command, drawn, tmp_path, monkeypatch, settings, stop):
    number = signal.SIGINT if stop % 2 else signal.SIGTERM
    whole, broken, step = tmp_path / "whole", tmp_path / "broken", loop.train_step
    command(*flags(drawn, whole, *settings.split()))

    def signalled(run, batch):
        if run.step == stop - 1:
            for _ in range(2 if number == signal.SIGTERM else 1):
                signal.raise_signal(number)
        return step(run, batch)

    monkeypatch.setattr(loop, "train_step", signalled)
    assert main(flags(drawn, broken, *settings.split())) == 130
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert f"going on from step {stop}" in command(
        *flags(drawn, broken, *settings.split(), "--workers", 1)
    )
    assert_same_run(broken, whole)
    rows = map(json.loads, (whole / "metrics.jsonl").read_bytes().splitlines())
    best = max((row for row in rows if "rank1" in row), key=lambda row: row["tar@far=0.01"])
    assert load_checkpoint(whole / "best.pt")["step"] == best["step"]


@pytest.mark.slow
def test_the_papers_resnet50_stopped_in_each_pass(command, drawn, tmp_path, monkeypatch):
    whole, broken, step = tmp_path / "whole", tmp_path / "broken", loop.train_step
    paper = "--recipe", "paper", "--batch-size", 8
    command(*flags(drawn, whole, *paper, steps=7))

    def signalled(run, batch):
        if run.step in (2, 5):
            signal.raise_signal(signal.SIGTERM)
        return step(run, batch)

    monkeypatch.setattr(loop, "train_step", signalled)
    assert [main(flags(drawn, broken, *paper, steps=7)) for _ in range(3)] == [130, 130, 0]
    assert_same_run(broken, whole)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_killed_at_random_moments(drawn, tmp_path, capsys, kills):
    def start(name):
        arguments = flags(drawn, tmp_path / name, "--save-every", 2, steps=25 * kills)
        shown = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        return subprocess.Popen([sys.executable, "-m", "angaug", *arguments], **shown), arguments

    moments = random.Random(0)
    for _ in range(kills):
        process, arguments = start("broken")
        with process:
            assert process.stdout.readline().startswith("Data")
            process.send_signal(signal.SIGSTOP)
            assert main(arguments) == 1 and "another process" in capsys.readouterr().err
            process.send_signal(signal.SIGCONT)
            time.sleep(moments.uniform(0, 0.3))
            os.kill(process.pid, signal.SIGKILL)
    for name in ("broken", "whole"):
        with start(name)[0] as process:
            process.communicate()
        assert process.returncode == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_another_run_is_refused_and_nothing_is_overwritten(command, drawn, tmp_path):
    run, moved = tmp_path / "run", shutil.copytree(drawn, tmp_path / "moved")
    command(*flags(drawn, run, steps=2))
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    assert "finished already" in command(*flags(moved, run, steps=2))
    assert "--steps was 2 and is now 3" in command(*flags(drawn, run, steps=3), fails=True)
    (moved / "train/train-person-8").rename(moved / "train/train-person-9")
    assert "train and is now another set" in command(*flags(moved, run, steps=2), fails=True)
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before
    (run / "checkpoint.pt").unlink()
    assert "but no checkpoint.pt" in command(*flags(drawn, run, steps=2), fails=True)


def test_a_start_that_ran_out_of_memory_can_be_changed(command, drawn, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_step", lambda run, batch: torch.empty(2**46))
        assert "lower --batch-size" in command(*flags(drawn, "run", steps=2), fails=True)
    command(*flags(drawn, "run", "--batch-size", 8, steps=2))
    assert load_checkpoint(tmp_path / "run")["config"]["batch_size"] == 8


def test_a_run_keeps_the_batch_that_was_chosen_for_it(command, drawn, tmp_path, monkeypatch):
    arguments = (
        "train",
        "--data",
        drawn / "train",
        "--backbone",
        "small",
        "--steps",
        1,
        "--out",
        "r",
    )
    command(*arguments)
    monkeypatch.setattr(hardware, "pick_batch_size", lambda *_, **__: 8)  # another card
    assert "finished already" in command(*arguments)


def test_a_run_of_format_1_opens_and_goes_on(command, drawn, tmp_path):
    """It was stopped at step 7. `val.npz` is what the release that wrote it embedded."""
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as archive:
        archive.extractall(run := tmp_path / "run", filter="data")
    stored, state = torch.load(run / "checkpoint.pt", weights_only=True), load_checkpoint(run)
    assert stored["format_version"] == 1 and load_checkpoint(run / "best.pt")["step"] == 4
    torch.testing.assert_close(state["optimizers"][0]["state"], stored["optimizer"]["state"])
    command("embed", run, drawn / "val", "--out", "now.npz")
    now, then = (np.load(path)["embeddings"] for path in ("now.npz", run / "val.npz"))
    np.testing.assert_allclose(now, then, atol=1e-3)

    (tmp_path / "old.json").write_text(json.dumps(stored["config"]))
    sets = "--data", drawn / "train", "--val", drawn / "val", "--out", run
    assert "going on from step 7" in command("train", "--config", "old.json", *sets)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    assert [row["step"] for row in rows] == [1, 4, 8, 10] and rows[2]["loss"] > 0
