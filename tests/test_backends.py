"""Every back end against the reference."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import (
    CASES,
    answer,
    assert_close,
    assert_matches_reference,
    at_angle,
    errors,
    losses,
    random_case,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from angaug import Gaussian, Margin, margin_logits, margin_loss
from angaug.ops import philox
from angaug.ops.backend import Batch, Gradients, Upstream
from angaug.ops.selection import choose

both_functions = pytest.mark.parametrize(
    "function", [losses, margin_logits], ids=["loss", "logits"]
)


@both_functions
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(backend, function, name):
    assert_matches_reference(function, CASES[name](), backend)


@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(0, 9), st.integers(2, 300), st.integers(8, 70)),
    share=st.sampled_from([0, 0.3, 1]),
    scale=st.floats(1, 256),
    function=st.sampled_from([losses, margin_logits]),
)
def test_any_shape_matches_reference(backend, sizes, share, scale, function):
    torch.manual_seed(sum(sizes))
    assert_matches_reference(function, random_case(*sizes, share=share, scale=scale), backend)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions(backend, reduction):
    assert_matches_reference(partial(margin_loss, reduction=reduction), random_case(), backend)


def test_each_tiny_loss_is_exact_and_not_only_the_largest(backend):
    case = at_angle(random_case(width=256, spread=0.01), [0.1, 0.3, 0.5, 0.7, 1.5])
    exact = answer(losses, case.to(torch.float64), "reference")
    actual = answer(losses, case, backend.name, backend.device)
    assert exact[0][0] < 1e-12 and exact[0][4] > 10
    for row in range(1, 5):
        assert_close([actual[0][row], actual[1][row]], [exact[0][row], exact[1][row]])
    assert not actual[1][0].any()  # its upstream gradient is 0


@both_functions
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("count", [0, 3])
def test_cosine_of_one(backend, function, sign, count):
    case = random_case(count=count, scale=8)
    case.embeddings = sign * case.weight[case.labels] * torch.tensor([1, 3, 1, 1, 0.7])[:, None]
    if count:
        case.noise[0] = 0
    assert_matches_reference(function, case, backend)


@both_functions
def test_a_draw_that_cancels_its_row_stays_finite(backend, function):
    case = random_case(share=1)
    case.noise[0] = -F.normalize(case.embeddings)[1]
    assert all(t.isfinite().all() for t in answer(function, case, backend.name, backend.device))


@both_functions
@pytest.mark.parametrize("label", [37, -1, 2**40])
def test_a_bad_label(backend, function, label):
    """On a GPU the host must not wait, so the row is NaN and the next call raises."""
    good, case = random_case(), random_case()
    case.labels[3] = label
    if backend.device == "cuda" or backend.name in ("cuda", "triton"):
        output = answer(function, case, backend.name, backend.device)[0].reshape(5, -1)
        assert output[3].isnan().all() and output[[0, 1, 2, 4]].isfinite().all()
        case = good
    with pytest.raises(ValueError, match=f"from 0 to 36.* got {label}"):
        answer(function, case, backend.name, backend.device)
    assert_matches_reference(function, good, backend)


def test_one_class_has_no_loss(backend):
    for each in answer(losses, random_case(classes=1), backend.name, backend.device):
        assert torch.equal(each, torch.zeros_like(each))


def test_empty_batch(backend):
    case = random_case(rows=0)
    loss, d_embeddings, d_weight = answer(margin_loss, case, backend.name, backend.device)
    assert loss == 0 and d_embeddings.shape == (0, 24) and not d_weight.any()
    assert answer(margin_logits, case, backend.name, backend.device)[0].shape == (0, 3, 37)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["embeddings", "weight", "noise"])
def test_a_value_that_is_not_finite_shows_in_loss_and_gradients(backend, where, value):
    """Loss scaling relies on this."""
    case = replace(random_case(), labels=torch.zeros(5, dtype=torch.int64))
    getattr(case, where)[-1, 3] = value
    for each in answer(margin_loss, case, backend.name, backend.device):
        assert not each.isfinite().all()


@pytest.mark.parametrize("margin", [(1, 0.5, 0), (1.35, 0, 0), (0.9, 0.4, 0.15)])
def test_the_labels_logit_falls_all_the_way_to_pi(backend, margin):
    angles = torch.linspace(0, math.pi, 100)
    inputs = torch.stack([angles.cos(), angles.sin()], 1), torch.eye(2), torch.zeros(100).long()
    inputs = [each.to(backend.device) for each in inputs]
    logits = margin_logits(*inputs, margin=Margin(64, *margin), backend=backend.name)
    assert (logits[:, 0, 0].diff() < 0).all()


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_changes_nothing_else(backend, frozen):
    case = random_case().to(backend.device)
    full = answer(margin_loss, case, backend.name, backend.device)
    inputs = [case.embeddings, case.weight]
    inputs[1 - frozen].requires_grad_()
    run = partial(margin_loss, *inputs, case.labels, case.noise, augment=case.augment)
    loss = run(backend=backend.name)
    loss.backward(torch.randn((), generator=torch.Generator().manual_seed(1)).to(loss))
    assert inputs[frozen].grad is None
    assert_close(
        [loss.detach().cpu(), inputs[1 - frozen].grad.cpu()], [full[0], full[2 - frozen]], 1e-6
    )
    with torch.no_grad():
        assert run(backend=backend.name) == loss


@both_functions
def test_backward_twice_gives_the_same_bits_and_inputs_are_untouched(backend, function):
    case = random_case(9, 4, 300, 40, share=1).to(backend.device)
    case.labels[:] = 5
    inputs = [case.embeddings.requires_grad_(), case.weight.requires_grad_()]
    before = [each.detach().clone() for each in (*inputs, case.noise)]
    total = function(*inputs, case.labels, case.noise, backend=backend.name).sum()
    first, second = (torch.autograd.grad(total, inputs, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, [*first, *before], [*second, *inputs, case.noise]))


def _eager(embeddings, weight, labels, noise, *, margin, augment, backend):
    features = F.normalize(F.normalize(embeddings)[:, None] + noise, dim=2)
    cosine = (features @ F.normalize(weight).T).flatten(0, 1).float()
    index = labels.repeat_interleave(len(noise))[:, None]
    target = (cosine.gather(1, index).clamp(-0.9999, 0.9999).acos() + margin.m2).cos() - margin.m3
    logits = margin.scale * cosine.scatter(1, index, target)
    return F.cross_entropy(logits, index[:, 0], reduction="none").view(len(labels), -1).mean(1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("angle", [0.8, 1.6], ids=["well_fitted", "badly_fitted"])
@pytest.mark.parametrize("autocast", [False, True], ids=["inputs", "autocast"])
def test_half_precision_is_about_as_exact_as_eager(backend, dtype, angle, autocast):
    """Both round the same operands, so either may come out a little ahead."""
    case = at_angle(random_case(16, 4, 200, 64, share=1, spread=0.1), angle)
    case = case if autocast else case.to(dtype)
    exact = answer(losses, case.to(torch.float64), "reference")
    with torch.autocast(backend.device, dtype, enabled=autocast):
        fused, eager = (answer(f, case, backend.name, backend.device) for f in (losses, _eager))
    assert fused[0].dtype == torch.float32 and fused[1].dtype == case.embeddings.dtype
    for ours, theirs in zip(errors(fused, exact), errors(eager, exact), strict=True):
        assert ours <= min(1.5 * theirs, 0.1)


@pytest.mark.parametrize("rank", [1, 7, 300])
def test_draws_inside_are_those_of_sample(backend, rank):
    case = random_case(share=1)
    factor = torch.randn(24, rank) / (24 * rank) ** 0.5
    noise = Gaussian(factor.to(backend.device), 5, 0.7, seed=-(2**40) - 3)
    expected = (
        philox.normals(noise.seed.cpu(), 5, rank, torch.float64) @ factor.T.double() * 0.7**0.5
    )
    assert_close([noise.sample().cpu()], [expected], 1e-5)
    exact = answer(margin_logits, replace(case.to(torch.float64), noise=expected), "reference")
    inside = answer(margin_logits, replace(case, noise=noise), backend.name, backend.device)
    assert_close(inside, exact, 1e-5)


def test_ranges_of_classes_join_to_the_whole(backend):
    """The steps serve a shard. The middle one owns no label, and its padding matches none."""
    case = random_case(classes=75)
    case.labels = torch.tensor([0, 39, 45, 74, 50])
    exact = answer(partial(margin_loss, reduction="sum"), case.to(torch.float64), "reference")
    upstream = torch.randn((), generator=torch.Generator().manual_seed(1)).to(backend.device)
    case = case.to(backend.device)
    kernels = choose(backend.name, case.weight.device, torch.float32)

    rest = (case.augment, case.noise, [64.0, 1.0, 0.3, 0.2], torch.float32, False)
    shards = [
        Batch(case.embeddings, case.weight[first:end], case.labels - first, *rest)
        for first, end in [(0, 40), (40, 43), (43, 75)]
    ]
    saved = [kernels.allocate(shard) for shard in shards]
    sums = torch.cat(list(map(kernels.partial_sums, shards, saved)))
    logits = sum(each.targets[..., 2].nan_to_num() for each in saved)
    out = [Gradients(*map(torch.empty_like, shard[:2])) for shard in shards]
    for shard, state, gradients in zip(shards, saved, out, strict=True):
        state.targets[..., 2] = logits
        loss = kernels.finish(shard, state, sums).sum()
        kernels.backward(shard, state, Upstream(upstream), gradients)
    joined = loss, sum(g.embeddings for g in out), torch.cat([g.weight for g in out])
    assert_close([each.cpu() for each in joined], exact, 1e-5)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("sizes", [(40, 8, 300, 200), (301, 8, 40, 200)], ids=["classes", "rows"])
def test_any_number_of_threads(threads, sizes):
    case, before = random_case(*sizes), torch.get_num_threads()
    exact = answer(losses, case.to(torch.float64), "reference")
    torch.set_num_threads(threads)
    try:
        assert_close(answer(losses, case, "cpu"), exact)
    finally:
        torch.set_num_threads(before)


def test_the_kernel_leaves_denormals_switched_on():
    answer(losses, random_case(), "cpu")
    assert (torch.full((1000,), 1e-30) * 1e-10).all()
