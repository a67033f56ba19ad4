"""A run that is stopped, in any way, goes on to the result of one that was not."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from angaug.cli import main
from angaug.models.loading import load_checkpoint
from angaug.training import loop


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
            [each["backbone"], each["head"], each.get("optimizer", {}).get("state", {})]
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


@pytest.mark.parametrize("settings", ["--optimizer adamw", "--optimizer sgd --precision fp16"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"])
def test_stopped_in_the_middle_of_an_epoch(command, drawn, tmp_path, monkeypatch, settings, number):
    whole, broken, step = tmp_path / "whole", tmp_path / "broken", loop.train_step
    command(*flags(drawn, whole, *settings.split()))

    def signalled(run, batch):
        if run.step == 6:
            signal.raise_signal(number)
        return step(run, batch)

    monkeypatch.setattr(loop, "train_step", signalled)
    assert main(flags(drawn, broken, *settings.split())) == 130
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert "going on from step 7" in command(
        *flags(drawn, broken, *settings.split(), "--workers", 1)
    )
    assert_same_run(broken, whole)
    rows = map(json.loads, (whole / "metrics.jsonl").read_bytes().splitlines())
    best = max((row for row in rows if "rank1" in row), key=lambda row: row["tar@far=0.01"])
    assert load_checkpoint(whole / "best.pt")["step"] == best["step"]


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
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert "finished already" in command(*flags(moved, run, steps=2))
    assert "--steps was 2 and is now 3" in command(*flags(drawn, run, steps=3), fails=True)
    (moved / "train/train-person-8").rename(moved / "train/train-person-9")
    assert "train and is now another set" in command(*flags(moved, run, steps=2), fails=True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    (run / "checkpoint.pt").unlink()
    assert "but no checkpoint.pt" in command(*flags(drawn, run, steps=2), fails=True)


def test_a_start_that_ran_out_of_memory_can_be_changed(command, drawn, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_step", lambda run, batch: torch.empty(2**46))
        assert "lower --batch-size" in command(*flags(drawn, "run", steps=2), fails=True)
    command(*flags(drawn, "run", "--batch-size", 8, steps=2))
    assert load_checkpoint(tmp_path / "run")["config"]["batch_size"] == 8
