"""The commands, as a user calls them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from builds import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from angaug import margin_logits
from angaug.cli import main
from angaug.evaluation.all_pairs import all_pairs
from angaug.heads.base import Rows
from angaug.models.loading import load_checkpoint
from angaug.training import loop
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.metrics import measure, step_result, tally


def train(drawn, out, *flags):
    fixed = ["--data", drawn / "train", "--out", out, "--recipe", "cpu", "--batch-size", 16]
    return main(["train", "--device", "cpu", *map(str, [*fixed, *flags])])


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_the_demo_learns(tmp_path):
    command = [sys.executable, ROOT / "train.py", "--epochs", "3"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    run = tmp_path / "runs" / "demo-1"
    scores = [row["tar@far=0.01"] for row in metrics(run) if "rank1" in row]
    assert scores[0] < 0.25 and scores[-1] > 0.6 and not summary(run)["collapsed"]
    assert "774 identities" in shown.stdout and "images/s" in shown.stderr


def test_what_a_run_leaves(trained):
    names = {"checkpoint.pt", "metrics.jsonl", "summary.json", "curves.png", "best.pt", ".lock"}
    assert {path.name for path in trained.iterdir() if path.is_file()} == names
    result, last = summary(trained), metrics(trained)[-1]
    assert result["data"]["normal"] == {"identities": 2, "images": 46}
    assert result["data"]["rare"] == {"identities": 7, "images": 18}
    assert "native kernel" in result["backend"]
    assert result["tar@far=0.01"] == last["tar@far=0.01"] and result["tar@far=0.001"] is None
    assert last["step"] == 12 and last["spread"] == last["strength"] * last["covariance_trace"]
    state = torch.load(trained / "checkpoint.pt", weights_only=True)
    assert state["identities"][3] == "train-person-3" and state["format_version"] == 2


def test_the_seed_alone_decides_the_weights(drawn, trained, tmp_path):
    def weight(name, *flags):
        assert train(drawn, tmp_path / name, "--steps", 12, *flags) == 0
        return load_checkpoint(tmp_path / name)["head"]["weight"]

    expected = load_checkpoint(trained)["head"]["weight"]
    assert torch.equal(weight("same", "--workers", 1, "--log-every", 1), expected)
    assert not torch.allclose(weight("other", "--seed", 1), expected)
    control = weight("control", "--method", "combined")
    assert not torch.allclose(control, expected)
    assert (weight("no-strength", "--strength", 0) - control).norm() < 0.01 * control.norm()


def test_resnet50_loss_falls_on_a_few_batches(drawn):
    run = build_run(
        make_config({"data": drawn / "train", "batch_size": 4, "steps": 1000, "workers": 0})
    )
    batches = list(run.loader.batches([np.array([0, 30, 48, 53]), np.array([1, 31, 56, 60])]))
    losses = [loop.train_step(run, batches[step % 2])[0].item() for step in range(8)]
    assert sum(losses[-2:]) < 0.8 * sum(losses[:2])


def test_the_published_schedule(drawn):
    flags = {"data": drawn / "train", "backbone": "small", "batch_size": 64, "steps": 32_000}
    run = build_run(make_config(flags))
    for step, expected in [(0, 0.1), (19_999, 0.1), (20_000, 0.01), (28_000, 0.001)]:
        assert run.optimizer_at(step)[1] == pytest.approx(expected * 64 / 512)


def test_a_full_disk_gets_a_message(command, drawn, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.checkpoint.pt.partial").symlink_to("/dev/full")
    flags = "--data", drawn / "train", "--recipe", "cpu", "--steps", 1, "--out", "run"
    assert "No space left on device" in command("train", *flags, fails=True)


def test_a_set_smaller_than_the_batch_with_no_normal_identity(drawn, tmp_path, capsys):
    assert train(drawn, tmp_path, "--steps", 3, "--batch-size", 500, "--rare-threshold", 99) == 0
    assert "Σ is learnt from those with the most images" in capsys.readouterr().out
    assert summary(tmp_path)["config"]["batch_size"] == 64


@pytest.mark.parametrize(("warmup", "collapses"), [("0", True), ("0.3", False)])
def test_a_collapse_is_reported_and_its_remedy_works(tmp_path, capsys, warmup, collapses):
    flags = "--method combined --scale 32 --m2 0.9 --m3 0 --lr 0.01 --steps 300 --batch-size 32"
    flags += f" --no-val-untrained --val-every 9 --device cpu --margin-warmup {warmup}"
    assert main(["train", "--out", str(tmp_path), *flags.split()]) == 0
    assert summary(tmp_path)["collapsed"] == collapses
    assert ("raise --margin-warmup" in capsys.readouterr().err) == collapses
    assert abs(metrics(tmp_path)[0]["label_cosine"]) < 0.05  # an untrained model's


def test_the_margins_warm_up_keeps_its_cost_at_a_right_angle(drawn):
    run = build_run(
        make_config({"data": drawn / "train", "recipe": "cpu", "steps": 100, "m1": 1.2})
    )
    margins = [run.margin() for run.step in (0, 5, 10)]
    assert [(each.m1, each.m2) for each in margins] == [(1, 0), (1.1, 0.15), (1.2, 0.3)]
    inputs = torch.eye(2)[:1], torch.eye(2), torch.tensor([1])
    first, *rest = (margin_logits(*inputs, margin=each) for each in margins)
    torch.testing.assert_close(rest, [first, first])


def test_tensorboard_has_the_metrics(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    series = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    last = metrics(trained)[-1]
    for tag, key in {
        "loss/normal": "normal_loss",
        "loss/rare": "rare_loss",
        "accuracy/normal": "normal_accuracy",
        "accuracy/rare": "rare_accuracy",
        "draws/strength": "strength",
        "draws/covariance_trace": "covariance_trace",
    }.items():
        assert (series[tag][-1].step, series[tag][-1].value) == (12, pytest.approx(last[key]))
    assert last["normal_loss"] < last["loss"] < last["rare_loss"]
    assert [0 < each.value < 1 for each in series["run/data_wait_share"]] == [True, True]


def test_accuracy_is_of_the_nearest_centre(drawn, monkeypatch):
    monkeypatch.setattr("angaug.training.metrics._CLASSES_AT_ONCE", 4)
    run = build_run(make_config({"data": drawn / "train", "recipe": "cpu"}))
    labels, nearest = torch.tensor([0, 1, 1, 1, 8, 5]), [0, 1, 1, 7, 8, 4]
    rows = Rows(run.head.weight[nearest], labels, 0.0, 0, None)
    found = measure(run, [step_result([tally(run, rows, torch.arange(6.0))])])
    expected = {"normal_accuracy": 0.75, "rare_accuracy": 0.5, "normal_loss": 1.5, "rare_loss": 4.5}
    assert {key: found[key] for key in expected} == expected


def test_help_does_not_import_torch():
    script = "import angaug.cli, sys; angaug.cli._parser(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--val", "nowhere"], "nowhere does not exist"),
        (["--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (["--device", "gpu"], "--device gpu cannot be used"),
        (["--steps", "0"], "--steps must be at least 1, got 0"),
        (["--steps", "1", "--epochs", "1"], "not both"),
        (["--accumulate", "9"], "a batch of 16 images cannot be split in 9"),
        (["--drop-rare", "--rare-threshold", "23"], "fewer than two normal identities"),
        (["--method", "softmax", "--sample-rate", "0.1"], "needs the fused op"),
        (["--rare-lr", "0.1"], "need --passes alternate"),
        (["--init", "nowhere"], "nowhere does not exist"),
        (["--config", "missing.toml"], "missing.toml"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(drawn, tmp_path, capsys, flags, message):
    assert train(drawn, tmp_path / "run", *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_embed_gives_what_validation_scored(drawn, trained, tmp_path):
    folder, out = shutil.copytree(drawn / "val", tmp_path / "faces"), tmp_path / "new" / "x.npz"
    (folder / "broken.jpg").write_bytes(b"")
    assert main(["embed", str(trained), str(folder), "--out", str(out)]) == 0
    paths, embeddings = np.load(out)["paths"], np.load(out)["embeddings"]
    assert len(paths) == 24 and all((drawn / "val" / path).is_file() for path in paths)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, rtol=1e-5)
    scores = all_pairs(embeddings, np.arange(24) // 4).values()
    assert scores == {key: summary(trained)[key] for key in scores}


class _Payload:
    def __reduce__(self):
        return print, ("executed",)


@pytest.mark.parametrize("kind", ["code", "cut", "empty", "future", "hollow"])
def test_a_bad_checkpoint_is_named_and_never_run(drawn, trained, tmp_path, capsys, kind):
    path, whole = tmp_path / "checkpoint.pt", (trained / "checkpoint.pt").read_bytes()
    if kind in ("cut", "empty"):
        path.write_bytes(whole[: len(whole) // 2 if kind == "cut" else 0])
    else:
        torch.save({"format_version": {"code": _Payload(), "future": 99, "hollow": 1}[kind]}, path)
    assert main(["embed", str(tmp_path), str(drawn), "--out", str(tmp_path / "x.npz")]) == 1
    shown = capsys.readouterr()
    assert str(path) in shown.err and "executed" not in shown.out


@pytest.mark.slow
def test_the_cpu_recipe_on_real_faces(real_faces, tmp_path):
    flags = ["--data", real_faces / "train", "--val", real_faces / "val", "--out", tmp_path]
    assert main(["train", "--recipe", "cpu", *map(str, flags)]) == 0
    assert summary(tmp_path)["tar@far=0.01"] >= 0.6
