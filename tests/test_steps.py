"""One step of training: precision, skipping, accumulation, compilation and the data's order."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from cases import assert_close
from torch._dynamo.testing import CompileCounterWithBackend

from angaug.models.loading import load_checkpoint
from angaug.training import loop
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.step import train_step

MIXED = [0, 30, 48, 53, 1, 31, 56, 60]  # images of normal and of rare identities


@pytest.fixture
def new_run(drawn):
    def build(**flags):
        fixed = {"data": drawn / "train", "recipe": "cpu", "batch_size": 8, "steps": 40}
        return build_run(make_config(fixed | flags))

    return build


def step(run, indices=MIXED):
    return train_step(run, next(run.loader.batches([np.array(indices, np.int64)])))


def state(run):
    optimizer = run.optimizers[0].state_dict()["state"]
    tensors = [*run.backbone.state_dict().values(), run.head.weight]
    tensors += [value for own in optimizer.values() for value in own.values()]
    return [each.detach().clone() for each in tensors if each.is_floating_point()]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_as_float32_does(new_run, precision):
    losses = {}
    for name in ("fp32", precision):
        run = new_run(precision=name, rotation=0, crop=0, strength=0)
        run.scaler = torch.GradScaler("cpu", 256.0, enabled=name == "fp16")
        losses[name] = [step(run, MIXED[:4])[0].item() for run.step in range(6)]
    assert losses["fp32"][-1] < 0.25 * losses["fp32"][0]
    assert losses[precision] == pytest.approx(losses["fp32"], rel=0.1, abs=0.2)


def test_momentum_is_sound_after_a_skipped_first_step(new_run):
    run = new_run(optimizer="sgd", precision="fp16")
    run.scaler = torch.GradScaler(run.device.type, init_scale=2.0**60)
    before = run.head.weight.detach().clone()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # new arrays start as NaN
    try:
        step(run, MIXED[:2])
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert torch.equal(run.head.weight, before) and run.scaler.get_scale() == 2.0**59
    assert not run.optimizers[0].state[run.head.weight]["momentum_buffer"].any()


@pytest.mark.parametrize(
    "flags",
    [
        {"optimizer": "sgd"},
        {"optimizer": "ranger"},
        {"sample_rate": 0.5},
        {"method": "center"},
        {"method": "adaface"},
    ],
    ids=str,
)
@pytest.mark.parametrize("where", ["image", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(new_run, flags, where):
    run = new_run(**flags)
    step(run)
    before = state(run)
    if where == "image":
        hook = run.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0] / 0)
    else:
        hook = run.head.weight.register_hook(lambda gradient: gradient * torch.inf)
    step(run)
    torch.testing.assert_close(state(run), before, rtol=0, atol=0)
    hook.remove()
    assert step(run).isfinite().all() and run.skips.count == 1
    assert not torch.equal(state(run)[0], before[0])


def test_a_bad_label_is_an_error_and_not_a_skip(new_run):
    run = new_run()
    run.faces.labels[0] = 9
    with pytest.raises(ValueError, match=r"from 0 to 8.*got 9"):
        step(run)


@pytest.mark.parametrize(("spoilt", "steps"), [({5}, 12), (range(5, 99), 12), (range(5, 99), 60)])
def test_skips_are_counted_and_many_stop_the_run(
    command, drawn, tmp_path, monkeypatch, spoilt, steps
):
    def sometimes(run, batch):
        factor = torch.nan if run.step in spoilt else 1.0
        with run.backbone.register_forward_hook(lambda *hooked: hooked[2] * factor):
            return train_step(run, batch)

    monkeypatch.setattr(loop, "train_step", sometimes)
    flags = f"--recipe cpu --batch-size 16 --steps {steps} --val-every 1 --out run".split()
    shown = command("train", "--data", drawn / "train", *flags, fails=len(spoilt) > 1)
    if len(spoilt) == 1:
        assert "not finite: 1" in shown
        assert json.loads((tmp_path / "run/summary.json").read_text())["skipped_steps"] == 1
    else:
        assert f"diverged: by step {min(steps, 28)}," in shown
        assert load_checkpoint(tmp_path / "run")["step"] == 4


def test_accumulation_gives_the_whole_batch_its_gradient(new_run):
    results = []
    for pieces in (1, 3):
        run = new_run(accumulate=pieces, optimizer="sgd", method="combined")
        run.backbone.eval()  # batch norm and augmentation would differ between pieces
        run.augment, before = lambda images, generator: images, state(run)
        results.append([step(run)[0], *(a - b for a, b in zip(state(run), before, strict=True))])
    moved = [at for at, each in enumerate(results[0]) if each.any()]
    assert_close(*([each[at] for at in moved] for each in results), 1e-3)


def test_a_batch_with_one_readable_image_trains_and_with_none_does_not(new_run):
    run = new_run(accumulate=2)
    before = run.head.weight.detach().clone()
    assert step(run, []) is None and torch.equal(run.head.weight, before)
    assert step(run, [50]).isfinite().all() and not torch.equal(run.head.weight, before)
    assert run.backbone.training


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_the_backbone_compiles_once(new_run, monkeypatch, compiler):
    counter = CompileCounterWithBackend(compiler)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    runs = [new_run(compile=each, optimizer="sgd") for each in (True, False)]
    losses = [[step(run)[0] for run.step in range(3)] for run in runs]
    assert_close(*losses, 1e-3)
    assert counter.frame_count == 1 and runs[0].backbone.state_dict().keys() >= {"fc.weight"}


def test_passes_alternate_and_each_is_whole(new_run):
    run = new_run(recipe="paper", backbone="small", batch_size=2, steps=64)
    batches = list(run.order.batches(range(64)))
    rare = [run.order.rare[batch].mean() for batch in batches]
    assert rare == 2 * ([0] * 23 + [1] * 9)
    assert sorted(np.concatenate(batches[:32])) == list(range(64))
    assert not np.array_equal(batches[:32], batches[32:])
    for first in (10, 23, 27, 32, 60):
        np.testing.assert_equal(list(run.order.batches(range(first, 64))), batches[first:])
    assert [run.order.progress(step, 64) for step in (0, 31, 32)] == [0.5, 0.5, 1]
    kinds = [type(run.optimizer_at(step)[0]).__name__ for step in (22, 23, 32)]
    assert kinds == ["SGD", "Adam", "SGD"]


def test_the_papers_schedule_and_augmentation(new_run):
    run = new_run(recipe="paper", backbone="small", steps=30_000, passes="mixed")
    rates = [run.optimizer_at(step)[1] for step in (9_999, 10_000, 20_000, 28_000)]
    assert rates == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    seen = []
    run.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for run.step in (0, 1):
        step(run)
    assert (seen[0] == seen[1]).flatten(1).all(1).tolist() == run.order.rare[MIXED].tolist()


def test_rare_identities_can_be_dropped_or_oversampled(new_run):
    dropped, whole = new_run(drop_rare=True, rare_threshold=4).faces, new_run().faces
    assert dropped.counts.tolist() == [24, 22, 6] and len(dropped.identities) == 3
    assert dropped.images.name(51) == whole.images.name(51)
    order = new_run(oversample=4, batch_size=2).order
    drawn = np.concatenate(list(order.batches(range(order.lengths[0]))))
    assert np.bincount(whole.labels[drawn]).tolist() == [24, 22, 6, 4, 6, 4, 4, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_the_demo_as_float32_does(command, tmp_path, precision):
    results = []
    for name in ("fp32", precision):
        flags = f"--steps 200 --batch-size 16 --no-val-untrained --log-every 50 --precision {name}"
        command("train", *flags.split(), "--out", name)
        results.append(json.loads((tmp_path / name / "summary.json").read_text()))
    print([(each["loss"], each["tar@far=0.01"], each["skipped_steps"]) for each in results])
    assert results[1]["loss"] == pytest.approx(results[0]["loss"], rel=0.05)
    assert results[1]["tar@far=0.01"] > results[0]["tar@far=0.01"] - 0.1
