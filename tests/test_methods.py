"""The rival methods, each against a value that was worked out apart from its code."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import assert_close

import angaug
from angaug.heads import ftl
from angaug.heads.base import Rows
from angaug.models.loading import load_checkpoint
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.recipes import METHODS
from angaug.training.step import train_step

COSINES = [0.5, 0.3, -0.1]


@pytest.fixture
def head_of(drawn):
    def build(method, dim=4, **flags):
        fixed = {"data": drawn / "train", "backbone": "small", "dim": dim, "method": method}
        return build_run(make_config(fixed | flags)).head

    return build


def rows(embeddings, labels, pixel=0.0):
    embeddings = torch.as_tensor(embeddings, dtype=torch.float32)
    images = lambda side: torch.full((len(labels), 3, side, side), pixel)  # noqa: E731
    return Rows(embeddings, torch.as_tensor(labels), 1.0, 0, images)


def aim(head):
    """The first axis has `COSINES` to three centres, and is opposite to the other six."""
    cosines = torch.tensor([*COSINES, *[-1] * 6])
    head.weight.data = F.pad(torch.stack([cosines, (1 - cosines**2).sqrt()], dim=1), (0, 2))
    return head


def cross_entropy(logits, label=0):
    return math.log(sum(map(math.exp, logits))) - logits[label]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("sphereface", 9.188296),
        ("cosface", 9.600068),
        ("arcface", 17.689819),
        ("combined", 17.808625),
    ],
)
def test_the_published_margins(head_of, method, expected):
    head = aim(head_of(method))
    assert isinstance(head, angaug.AugmentedMarginHead)
    assert head.losses(rows([[3, 0, 0, 0]], [0])).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["arcface", "cosface"])
def test_against_pytorch_metric_learning(head_of, method):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    theirs = {
        "arcface": losses.ArcFaceLoss(9, 64, margin=0.5, scale=64),
        "cosface": losses.CosFaceLoss(9, 64, margin=0.35, scale=64),
    }[method]
    ours, labels = head_of(method, dim=64), torch.arange(18) // 2
    ours.weight.data = theirs.weight.data.clone()
    embeddings = torch.randn(18, 64, requires_grad=True)
    found, wanted = ours(embeddings, labels, 1.0), theirs(embeddings, labels)
    gradients = torch.autograd.grad(wanted, [embeddings, theirs.weight])
    found = [found.detach(), *torch.autograd.grad(found, [embeddings, ours.weight])]
    assert_close(found, [wanted.detach(), *gradients], 1e-4)


def test_softmax_has_a_bias_and_no_normalisation(head_of):
    head = aim(head_of("softmax"))
    head.bias.data[1] = 2
    expected = cross_entropy([1.5, 2.9, -0.3, *[-3] * 6])
    assert head.losses(rows([[3, 0, 0, 0]], [0])).item() == pytest.approx(expected)


def test_center_loss_and_its_rule_for_the_centres(head_of):
    head = head_of("center")
    head.weight.data.zero_()
    head.centres[:2, 0] = torch.tensor([1.0, 5.0])
    batch = rows([[3, 0, 0, 0], [1, 4, 0, 0], [0, 0, 0, 2]], [0, 0, 2])
    expected = [math.log(9) + 0.0015 * squares for squares in (4, 16, 4)]
    assert head.losses(batch).tolist() == pytest.approx(expected)
    moved = [[1 + 0.5 * 2 / 3, 0.5 * 4 / 3, 0, 0], [5, 0, 0, 0], [0, 0, 0, 0.5]]
    torch.testing.assert_close(head.centres[:3], torch.tensor(moved))


def test_adaface_moves_from_an_angular_margin_to_a_cosine_one(head_of):
    head, norms = aim(head_of("adaface")), [1.0, 20.0, 23.0, 36.0]
    head.norm_moments.copy_(torch.tensor([20.0, 3.0]))
    found = head.losses(rows([[norm, 0, 0, 0] for norm in norms], [0] * 4))
    deviation = 0.99 * 3 + 0.01 * np.std(norms, ddof=1)
    z = 0.333 * 3 / (deviation + 0.001)
    angle = math.pi / 3
    targets = [
        math.cos(angle + 0.4),  # ArcFace
        0.5 - 0.4,  # CosFace
        math.cos(angle - 0.4 * z) - 0.4 * z - 0.4,
        math.cos(angle - 0.4) - 0.8,
    ]
    expected = [cross_entropy([64 * each for each in (t, 0.3, -0.1)]) for t in targets]
    assert found.tolist() == pytest.approx(expected, rel=1e-5)


def test_ftl_loss_centres_directions_and_transfer(head_of):
    head = aim(head_of("ftl", rare_threshold=1))
    for parameter in head.decoder.parameters():
        parameter.data.zero_()

    def classified(x, y, label):
        logits = [x * c + y * math.sqrt(1 - c * c) for c in (*COSINES, *[-1] * 6)]
        return cross_entropy(logits, label) + 0.25 * np.mean(np.square(logits))

    found = head.losses(rows([[2, 0, 0, 0]], [0], pixel=0.5))
    assert found.item() == pytest.approx(classified(2, 0, 0) + 0.25)

    # Class 0 varies most along the first two axes. Class 6, which is rare, varies along the last.
    offsets = torch.cat([torch.eye(4), -torch.eye(4)]) * torch.tensor([4, 2, 1, 1])
    survey = [(offsets + 1, torch.full((8,), 0)), (9 * offsets[3::4] + 2, torch.full((2,), 6))]
    assert not head.begin_step(60, 100, lambda: iter(survey))
    torch.testing.assert_close(head.centres[[0, 6]], torch.tensor([[1.0] * 4, [2.0] * 4]))
    torch.testing.assert_close(head.basis @ head.basis.T, torch.tensor([1.0, 1, 0, 0]).diag())

    head.recipients = torch.tensor([6])
    far, near, rare = [4, 1, 3, 1], [1.5, 1, 1, 1], [2, 3, 0, 0]
    found = head.losses(rows([far, near, rare], [0, 0, 6]))
    expected = [classified(4, 1, 0) + classified(5, 2, 6), 0, classified(2, 3, 6)]
    assert found.tolist() == pytest.approx(expected, rel=1e-5)


def test_ftl_freezes_the_encoder_and_then_the_classifier(drawn):
    flags = {"recipe": "cpu", "method": "ftl", "steps": 10, "batch_size": 32}
    run, moved = build_run(make_config({"data": drawn / "train"} | flags)), []
    watched = run.backbone.fc.weight, run.backbone.features.running_mean, run.head.weight
    for batch in run.batches():
        before = [each.detach().clone() for each in watched]
        train_step(run, batch)
        run.step += 1
        moved.append((run.head.stage, *map(bool, map(torch.any, map(torch.ne, watched, before)))))
    stages = [(ftl.TRANSFER, False, False, True), (ftl.ENCODE, True, True, False)]
    assert moved == [(ftl.PRETRAIN, True, True, True)] * 6 + stages * 2


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_its_stored_model_scores_as_it_did(command, drawn, method):
    flags = f"--recipe cpu --batch-size 16 --steps 24 --method {method} --out run --log-every 4"
    command("train", "--data", drawn / "train", "--val", drawn / "val", *flags.split())
    first, *_, last = map(json.loads, Path("run/metrics.jsonl").read_bytes().splitlines())
    assert last["loss"] < 0.8 * first["loss"] and last["mean_cosine"] > -0.3
    scores = json.loads(command("eval", "run", "--data", drawn / "val", "--json"))
    assert (scores["rank1"], scores["tar@far=0.01"]) == (last["rank1"], last["tar@far=0.01"])
    if method == "ftl":  # the one whose model is more than its backbone
        command("export", "run", "--out", "ftl.onnx")
        image = next((drawn / "val").glob("*/*.png"))
        model, exported = angaug.load("run"), angaug.load("ftl.onnx")
        np.testing.assert_allclose(model(image), exported(image), atol=1e-4)
        model.backbone = model.backbone.encoder
        assert np.abs(model(image) - exported(image)).max() > 1e-2


def test_the_controls_keep_the_trace_and_lose_the_directions():
    covariance, labels = torch.tensor([3.0, 0, 0, 0]).diag(), torch.tensor([0])
    options = {"count": 20_000, "covariance": covariance, "margin": angaug.Margin(8, 1, 0, 0.2)}
    heads = {
        kind: aim(angaug.AugmentedMarginHead(4, [1] * 9, covariance_of=kind, **options))
        for kind in ("shrink", "isotropic")
    }
    expected = cross_entropy([8 * (0.25 - 0.2), 8 * 0.15, 8 * -0.05, *[-4] * 6])  # r = 1/2
    assert heads["shrink"](torch.eye(4)[:1], labels, 1.0).item() == pytest.approx(expected)
    draws = heads["isotropic"]._noise(torch.tensor(1.0)).sample()
    torch.testing.assert_close(draws.T.cov(), torch.eye(4) * 0.75, atol=0.03, rtol=0)

    head = aim(angaug.AugmentedMarginHead(4, [30] * 9, covariance_of="centres", rate=1))
    head(torch.randn(1, 4), labels, 1.0)
    torch.testing.assert_close(head.covariance, head.weight[0].outer(head.weight[0]))


def test_fine_tuning_starts_from_the_model_and_its_mean_embeddings(command, drawn, tmp_path):
    flags = "--recipe cpu --batch-size 16 --steps 8 --rate 0.5 --dim 32 --out start"
    command("train", "--data", drawn / "train", *flags.split())
    tuning = "train", "--data", drawn / "val", "--steps", 1, "--lr", 1e-9, "--out", "tuned"
    shown = command(*tuning, "--init", "start")
    start, tuned = load_checkpoint(tmp_path / "start"), load_checkpoint(tmp_path / "tuned")
    assert "Σ is the starting run's" in shown and tuned["config"]["recipe"] == "cpu"
    assert torch.equal(tuned["head"]["covariance"], start["head"]["covariance"])
    torch.testing.assert_close(tuned["backbone"]["fc.weight"], start["backbone"]["fc.weight"])
    model = angaug.load(tmp_path / "start")
    means = [model(list(each.iterdir())).mean(0) for each in sorted((drawn / "val").iterdir())]
    assert F.cosine_similarity(tuned["head"]["weight"], torch.tensor(np.array(means))).min() > 0.999

    wider = command(*tuning, "--init", "start", "--dim", 64, fails=True)
    assert "--dim is 64, but --init start has 32" in wider
    command("train", "--data", drawn / "train", *flags.split()[:-1], "other", "--seed", 1)
    assert "is now another model" in command(*tuning, "--init", "other", fails=True)


def test_fine_tuning_an_arcface_torch_checkpoint(command, drawn, tmp_path):
    weights = angaug.models.BACKBONES["mobilefacenet"](16, 0.0).state_dict()
    torch.save(weights, tmp_path / "model.pt")
    flags = "--init", "model.pt", "--steps", 1, "--batch-size", 2, "--out", "run"
    shown = command("train", "--data", drawn / "val", *flags)
    assert "mobilefacenet, 16 wide" in shown and "learnt from those with the most images" in shown
