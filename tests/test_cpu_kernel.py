"""What only the CPU kernel has: bfloat16 products, a bounded exponential and recycled memory."""

import os
from dataclasses import replace

import builds
import pytest
import torch
from cases import answer, assert_close, at_angle, errors, losses, random_case

from angaug import Gaussian, Margin, _native, margin_logits, margin_loss
from angaug.ops import philox, recycling, selection
from angaug.ops.cpu import CpuBackend


@pytest.fixture
def narrow(monkeypatch):
    """The installed bfloat16 kernel where this CPU runs it, and else the emulated one."""
    native = _native.bfloat16_kernels and "ANGAUG_TEST_SANITIZER" not in os.environ
    module = _native if native else builds.emulated_module()
    if not module.bfloat16_kernels:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setitem(selection.LOADERS, "cpu", lambda device: CpuBackend(module, "avx512"))
    selection.choose.cache_clear()
    yield
    selection.choose.cache_clear()


@pytest.mark.parametrize("function", [losses, margin_logits], ids=["loss", "logits"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 0, 2, 3), (13, 8, 193, 129), (12, 60, 1025, 64), (25, 3, 70, 513), (201, 4, 33, 16)],
    ids=["tiny", "odd_rows_and_width", "several_tiles", "wide", "slices"],
)
def test_bfloat16_products(narrow, function, sizes):
    case = random_case(*sizes, scale=8)
    exact = answer(function, case.to(torch.float64), "reference")
    with torch.autocast("cpu", torch.bfloat16):
        found = errors(answer(function, case, "cpu"), exact)
    assert 1e-4 < max(found) < 0.02
    with torch.autocast("cpu", torch.float16):
        assert_close(answer(function, case, "cpu"), exact)


@pytest.mark.parametrize("scale", [64, 128], ids=["bounded", "shifted"])
def test_each_exponential_is_within_bfloat16_rounding(narrow, scale):
    """Each row is on an axis, and its label and one rival are all that count."""
    rivals = torch.linspace(0.5, 0.9, 100)
    weight = torch.cat([torch.diag(rivals), torch.diag((1 - rivals**2).sqrt())], 1)
    weight = torch.cat([weight, torch.eye(100, 200)]).bfloat16().float()  # no product is rounded
    batch = torch.eye(100, 200), weight, torch.arange(100, 200)
    margin = Margin(scale=scale, m2=0.0, m3=0.0)
    exact = margin_loss(*batch, margin=margin, reduction="none", backend="reference")
    with torch.autocast("cpu", torch.bfloat16):
        found = margin_loss(*batch, margin=margin, reduction="none", backend="cpu")
    assert (found / exact - 1).abs().max() < 2e-3


def test_every_number_of_classes_in_the_last_panel_in_bfloat16(narrow):
    for classes in range(2, 70):
        case = random_case(classes=classes, scale=4)
        exact = answer(losses, case.to(torch.float64), "reference")
        with torch.autocast("cpu", torch.bfloat16):
            found = answer(losses, case, "cpu")
        assert worst_row(found[1][1:], exact[1][1:]) < 0.01
        assert worst_row(found[2], exact[2]) < 0.05


def test_a_draw_that_nearly_cancels_its_row_stays_finite_in_bfloat16(narrow):
    case = random_case(classes=200, share=1)
    case.noise[:] = -torch.nn.functional.normalize(case.embeddings)[:3]
    case.noise *= torch.tensor([0.8, 0.99, 0.998])[:, None]
    with torch.autocast("cpu", torch.bfloat16):
        assert all(each.isfinite().all() for each in answer(losses, case, "cpu"))


@pytest.mark.parametrize("factor", [1e-20, -1e20])
def test_an_upstream_gradient_of_any_size(factor):
    case = at_angle(random_case(classes=300, spread=0.01), 0.1)
    case.weight[100:105] = case.embeddings + 0.3 * torch.randn(5, 24)  # a rival for each row

    def scaled(*arguments, **options):
        return factor * losses(*arguments, **options)

    assert_close(answer(scaled, case, "cpu"), answer(scaled, case.to(torch.float64), "reference"))


def worst_row(actual, exact):
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1)).max())


@pytest.mark.parametrize("count", [0, 3])
def test_each_row_is_right_at_every_angle(count):
    case = replace(random_case(300, count, 300, 64, spread=1e-8, scale=4), labels=torch.arange(300))
    near = torch.logspace(-3, 0.2, 150)
    case = at_angle(case, torch.cat([near, torch.pi - near]))
    found, exact = answer(losses, case, "cpu"), answer(losses, case.to(torch.float64), "reference")
    assert worst_row(found[1][1:], exact[1][1:]) < 1e-5


def test_each_exponential_is_right_at_every_cosine():
    case = replace(random_case(1, 0, 4000, 8), labels=torch.tensor([0]))
    # The centres are placed around the embedding, as far as their gradients stay normal floats.
    around = replace(case, embeddings=case.weight, weight=case.embeddings, labels=[0] * 4000)
    case.weight = at_angle(around, torch.linspace(0.8, 2.0, 4000)).embeddings
    found, exact = answer(losses, case, "cpu"), answer(losses, case.to(torch.float64), "reference")
    assert worst_row(found[2], exact[2]) < 4e-5


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7FC00080, 0x7F800001])
def test_any_nan_in_another_class_reaches_the_loss(request, bits, half):
    if half:
        request.getfixturevalue("narrow")
    case = random_case(classes=300)
    case.labels[:] = 0
    case.weight.view(torch.int32)[100, 3] = bits
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        assert answer(losses, case, "cpu")[0].isnan().all()


@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
@pytest.mark.parametrize("count", [1, 3, 29])
def test_draws_from_a_factor_in_any_layout(layout, count):
    factor = torch.randn(70, 37)
    given = {
        "rows": factor,
        "columns": factor.T.contiguous().T,
        "strided": factor.repeat_interleave(2, 1)[:, ::2],
    }[layout]
    noise = Gaussian(given, count, 4.0, seed=3)
    exact = 2 * philox.normals(noise.seed, count, 37, torch.float64) @ factor.T.double()
    assert_close([noise.sample()], [exact], 1e-6)


def test_each_normal_is_right_and_not_only_most():
    noise = Gaussian(torch.eye(256), 2000, seed=11)
    exact = philox.normals(noise.seed, 2000, 256, torch.float64)
    assert exact.abs().max() > 4.5 and (noise.sample() - exact).abs().max() < 3e-6


@pytest.mark.parametrize("width", [528, 520], ids=["whole_lines", "unaligned"])
@pytest.mark.parametrize("backend", ["avx512", "avx2"], indirect=True)
def test_a_gradient_too_large_for_the_cache(backend, width):
    case = random_case(3, 2, 16_501, width, scale=4)
    exact = answer(losses, case.to(torch.float64), "torch")
    assert worst_row(answer(losses, case, backend.name)[2], exact[2]) < 1e-4
    with torch.autocast("cpu", torch.bfloat16):
        assert worst_row(answer(losses, case, backend.name)[2], exact[2]) < 0.01


def test_a_gradient_is_recycled_only_when_nothing_holds_it():
    case = random_case(classes=20_000)

    def gradient(labels):
        weight = case.weight.requires_grad_()
        return torch.autograd.grad(margin_loss(case.embeddings, weight, labels), weight)[0]

    recycling.release()
    first = gradient(case.labels)
    place, held, copy = first.data_ptr(), first[case.labels[0]].numpy(), first.clone()
    del first
    other = gradient(case.labels.flip(0))
    assert other.data_ptr() != place and (held == copy[case.labels[0]].numpy()).all()
    del held
    again = gradient(case.labels)
    assert again.data_ptr() == place and torch.equal(again, copy)


def test_spare_memory_of_another_size_is_given_back():
    for millions in range(1, 5):
        recycling.empty(torch.ones(1), (millions * 10**6,))
        assert sum(map(len, recycling._spare.values())) == 1
