import gc
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import assert_close

from angaug import AugmentedMarginHead, Gaussian, Margin, margin_loss
from angaug.heads.covariance import factorise

COUNTS = [100, 25, 20, 3, 1]
LABELS = torch.arange(5)


def make(counts=COUNTS, **options):
    return AugmentedMarginHead(8, counts, **options)


def test_it_starts_from_a_random_covariance_of_trace_one():
    head = AugmentedMarginHead(512, COUNTS)
    assert head.covariance.trace() == pytest.approx(1, abs=0.02)
    assert torch.linalg.eigvalsh(head.covariance).min() > 0
    assert head.start_share == 1


def test_rare_rows_get_the_scheduled_draws_and_normal_rows_none():
    head, embeddings = make(strength=2.0, seed=11, count=7), torch.randn(5, 8)
    noise = Gaussian(factorise(head.covariance), 7, 2.0 * 0.25, seed=11)
    drawn = margin_loss(embeddings, head.weight, LABELS, noise, reduction="none")
    plain = margin_loss(embeddings, head.weight, LABELS, reduction="none")
    assert not torch.isclose(drawn, plain).any()
    losses = head(embeddings, LABELS, 0.25, reduction="none")
    torch.testing.assert_close(losses, torch.cat([plain[:2], drawn[2:]]))


def test_the_covariance_is_annealed_towards_the_normal_residuals():
    head, embeddings = make(rate=0.1), torch.randn(5, 8)
    first, second = (F.normalize(embeddings) - F.normalize(head.weight.detach()))[:2]
    estimate = (first.outer(first) / 100 + second.outer(second) / 25) / (1 / 100 + 1 / 25)
    expected = 0.9 * head.covariance + 0.1 * estimate
    with torch.autocast("cpu"):
        head(embeddings, LABELS, 0.5)
    torch.testing.assert_close(head.covariance, expected)
    assert head.start_share == pytest.approx(0.9) and not head.covariance.requires_grad


def test_every_step_has_fresh_draws_and_rare_rows_teach_nothing():
    head, embeddings = make(), torch.randn(3, 8)
    before = head.covariance.clone()
    assert head(embeddings, LABELS[2:], 1.0) != head(embeddings, LABELS[2:], 1.0)
    assert torch.equal(head.covariance, before) and head.start_share == 1


def test_eval_mode_is_the_plain_loss_and_changes_nothing():
    head, embeddings = make().eval(), torch.randn(5, 8)
    before = {name: value.clone() for name, value in head.state_dict().items()}
    assert head(embeddings, LABELS) == margin_loss(embeddings, head.weight, LABELS)
    torch.testing.assert_close(dict(head.state_dict()), before, rtol=0, atol=0)


def test_the_state_dict_is_the_whole_state():
    head, file = make(), io.BytesIO()
    head(torch.randn(5, 8), LABELS, 0.1)
    torch.save(head.state_dict(), file)
    with pytest.warns(UserWarning, match="cannot augment"):
        other = make([1] * 5)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for embeddings in torch.randn(3, 5, 8):
        assert other(embeddings, LABELS, 0.7) == head(embeddings, LABELS, 0.7)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_does_not_poison_the_covariance(value):
    head, twin, embeddings = make(), make(), torch.randn(5, 8)
    twin.load_state_dict(head.state_dict())
    embeddings[0, 2] = value
    head(embeddings, LABELS, 0.5)
    head(torch.full((5, 8), value), LABELS, 0.5)
    twin(embeddings[1:], LABELS[1:], 0.5)
    torch.testing.assert_close(head.covariance, twin.covariance)
    assert head(torch.randn(5, 8), LABELS, 0.5).isfinite()


@pytest.mark.parametrize("rank", [0, 1, 40])
def test_a_singular_covariance_gives_draws_with_that_covariance(rank):
    root = torch.randn(rank, 512) * torch.logspace(-4, 0, 512)
    root[:, 5] = 0
    covariance = root.T @ root
    factor = factorise(covariance)
    assert (factor @ factor.T - covariance).norm() <= 2e-3 * covariance.norm() + 1e-15
    assert Gaussian(factor).sample()[:, 5].abs().max() < 1e-9
    head = AugmentedMarginHead(512, COUNTS, covariance=covariance)
    assert head(torch.randn(5, 512), LABELS, 1).isfinite()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_covariance_stays_float32(dtype):
    head = make()
    before = head.covariance.clone()
    torch.nn.Sequential(head).to(dtype)
    assert head.weight.dtype == dtype and torch.equal(head.covariance, before)
    head(torch.randn(5, 8, dtype=dtype), LABELS, 0.5).backward()
    assert head.covariance.dtype == torch.float32 and head.weight.grad.dtype == dtype


def test_with_no_normal_identity_it_keeps_a_given_covariance():
    head = make([5, 4, 3, 2, 1], covariance=torch.eye(8) / 8)
    embeddings = torch.randn(5, 8)
    assert head(embeddings, LABELS, 1) != margin_loss(embeddings, head.weight, LABELS)
    assert head.source == "given" and torch.equal(head.covariance, torch.eye(8) / 8)


def test_failing_that_it_learns_from_the_best_photographed():
    head = make([9, 9, 3, 2, 1])
    head(torch.randn(5, 8), LABELS, 1)
    assert head.source == "largest" and head.donor.tolist() == [True, True, False, False, False]
    assert head.start_share == pytest.approx(0.95)


def test_failing_that_it_says_so_and_does_not_draw_from_its_random_start():
    with pytest.warns(UserWarning, match="cannot augment"):
        head = make([1] * 5)
    embeddings = torch.randn(5, 8)
    assert head(embeddings, LABELS, 1) == margin_loss(embeddings, head.weight, LABELS)


def test_its_statistics_grow_with_classes_plus_width_squared():
    head = AugmentedMarginHead(64, [30] * 100_000)
    assert sum(buffer.numel() for buffer in head.buffers()) < 4 * 100_000 + 64 * 64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make()(torch.randn(5, 8), LABELS), "progress is needed"),
        (lambda: make()(torch.randn(5, 8), LABELS, 120), "progress must be from 0 to 1, got 120"),
        (lambda: make()(torch.randn(5, 8), LABELS + 1, 0.5), "labels must be from 0 to 4.* got 5"),
        (lambda: make()(torch.randn(5, 9), LABELS, 0.5), r"embeddings must be \(B, 8\)"),
        (lambda: make(5), "class_counts must be a sequence"),
        (lambda: make({"a": 1}), "class_counts must be a sequence.* got dict"),
        (lambda: make([3, -1]), "class_counts .* got -1"),
        (lambda: make([3, 0.5]), "class_counts .* got 0.5"),
        (lambda: make(covariance=-torch.eye(8)), "covariance must be .* positive semi-definite"),
        (lambda: make(covariance=torch.eye(7)), r"covariance must be \(8, 8\), got \(7, 7\)"),
    ],
)
def test_wrong_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_training_follows_the_reference():
    weights = []
    for backend in ("auto", "reference"):
        torch.manual_seed(1)
        net, head = torch.nn.Linear(6, 8), make(margin=Margin(16), backend=backend)
        optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.01)
        torch.nn.init.normal_(head.weight)
        inputs, history = torch.randn(5, 6), []
        for step in range(30):
            history.append(head(net(inputs), LABELS, progress=step / 300))
            optimizer.zero_grad()
            history[-1].backward()
            optimizer.step()
        assert history[-1] < history[0] / 2
        weights.append([net.weight.detach(), head.weight.detach(), head.covariance])
    assert_close(*weights)


def _rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    head = make()
    model = torch.nn.parallel.DistributedDataParallel(head)
    start, embeddings = {k: v.clone() for k, v in head.state_dict().items()}, torch.randn(2, 8)
    model(embeddings, LABELS[:2] if rank else LABELS[3:], 0.5).backward()
    torch.save((start, embeddings, head.state_dict(), head.weight.grad), f"{folder}/{rank}.pt")
    dist.barrier()
    del model  # as the trainer does: DDP must not be the last to hold the group
    gc.collect()
    dist.destroy_process_group()


def test_ranks_agree_though_one_has_no_normal_row(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
    (start, first, state, grad), (_, second, other, _) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    torch.testing.assert_close(state, other, rtol=0, atol=0)
    single = make()
    single.load_state_dict(start)
    single(torch.cat([first, second]), torch.tensor([3, 4, 0, 1]), 0.5).backward()
    assert_close([state["covariance"], grad], [single.covariance, single.weight.grad], 1e-5)
