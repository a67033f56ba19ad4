"""`angaug eval` and `--val` from end to end, on miniatures of each benchmark."""

import json

import numpy as np
import pytest
from miniatures import ijb_a, ijb_b, lfw, megaface, own, pack, ytf

import angaug
from angaug.cli import main


def flags(paths, names=("--data", "--pairs")):
    return [each for pair in zip(names, paths, strict=False) for each in pair]


@pytest.mark.parametrize("miniature", [own, lfw, pack, ytf, ijb_a, ijb_b])
def test_every_layout_of_the_same_pairs_gives_the_same_tar(
    command, trained, people, tmp_path, miniature
):
    first, second = (angaug.load(trained)([person[n][1] for person in people]) for n in (0, 1))
    scores = first @ second.T
    expected = (scores.diagonal() > np.sort(scores[~np.eye(20, dtype=bool)])[-4]).mean()
    paths = miniature(tmp_path / "set", people)
    shown = json.loads(command("eval", trained, *flags(paths), "--json", "--plots", "plots"))
    assert expected > 0 and shown["tar@far=0.01"] == pytest.approx(expected)
    assert shown["spread"]["tar@far=0.01"] and "tar@far=0.001" in shown["unresolved"]
    assert len(list(tmp_path.glob("plots/*-roc.png"))) == 1


@pytest.mark.parametrize("miniature", [lfw, megaface, pack, ijb_a])
def test_any_of_them_validates_training(command, drawn, people, tmp_path, miniature):
    paths = miniature(tmp_path / "set", people)
    settings = (
        "--recipe",
        "cpu",
        "--steps",
        2,
        "--out",
        "run",
        *flags(paths, ("--val", "--val-pairs")),
    )
    assert "TAR at FAR 1e-2" in command("train", "--data", drawn / "train", *settings)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    shown = json.loads(command("eval", "run", *flags(paths), "--json"))
    assert summary["tar@far=0.01"] == shown["tar@far=0.01"]


def test_megaface(command, trained, people, tmp_path):
    megaface(tmp_path, people)
    units = angaug.load(trained)([crop for person in people for _, crop in person])
    scores = units[:15] @ units.T
    hits = [
        scores[p, g] >= scores[p, 15:].max()
        for p in range(15)
        for g in range(15)
        if p != g and p // 3 == g // 3
    ]
    shown = command("eval", trained, "--data", tmp_path, "--plots", "plots")
    assert np.mean(hits) > 0 and f"rank-1{np.mean(hits):27.2%}" in shown
    assert "FAR 1e-6           too few pairs" in shown and len(list(tmp_path.glob("plots/*"))) == 2


def test_pairs_with_an_unreadable_image_are_counted_out(command, trained, people, tmp_path):
    paths = lfw(tmp_path / "set", people)
    (tmp_path / "set/P3/P3_0001.jpg").unlink()
    counts = json.loads(command("eval", trained, *flags(paths), "--json", "--plots", "."))["counts"]
    assert counts == {
        "genuine_pairs": 19,
        "impostor_pairs": 361,
        "pairs_left_out": 20,
        "unreadable_images": 1,
    }


def test_shared_identities_are_warned_of(drawn, tmp_path, capsys):
    sets = "--data", str(drawn / "val"), "--val", str(drawn / "val"), "--out", str(tmp_path)
    assert main(["train", *sets, "--recipe", "cpu", "--steps", "1"]) == 0
    assert "6 of --val's 6 identities are in --data too" in capsys.readouterr().err


def test_unaligned_photos_are_refused_everywhere(command, trained, real_faces):
    photos = real_faces / "unaligned"
    for arguments in (
        ["train", "--recipe", "cpu", "--steps", 1, "--data", photos],
        ["eval", trained, "--data", photos, "--plots", "."],
        ["embed", trained, photos, "--out", "x.npz"],
    ):
        assert "`angaug align SRC DST` first, or pass --assume-aligned" in command(
            *arguments, fails=True
        )
        command(*arguments, "--assume-aligned")


def test_a_missing_folder_is_named_as_missing(command, trained, tmp_path):
    (tmp_path / "pairs.txt").write_text("a.jpg b.jpg 1\n")
    said = command("eval", trained, "--data", "lfw", "--pairs", "pairs.txt", fails=True)
    assert "lfw does not exist" in said
