"""The oracle and the draws, against values worked out elsewhere."""

import pytest
import torch
from cases import losses, random_case

from angaug import Gaussian, Margin, margin_logits, margin_loss
from angaug.ops import philox


@pytest.mark.parametrize(
    ("margin", "expected"),
    [
        ((1.35, 0, 0), 9.188296),
        ((1, 0, 0.35), 9.600068),
        ((1, 0.5, 0), 17.689819),
        ((1, 0.3, 0.2), 17.808625),
        ((0.9, 0.4, 0.15), 14.314240),
    ],
)
@pytest.mark.parametrize("name", ["reference", "auto"])
def test_known_losses(margin, expected, name):
    cosines = torch.tensor([0.5, 0.3, -0.1])
    weight = torch.stack([cosines, (1 - cosines**2).sqrt()], 1)
    inputs = torch.tensor([[2.0, 0]]), weight, torch.tensor([0])
    loss = margin_loss(*inputs, margin=Margin(64, *margin), backend=name)
    assert loss.item() == pytest.approx(expected, abs=2e-5)


def test_a_draw_worked_by_hand():
    """(3, 0) is (1, 0) as a unit vector. The draw makes it (1, 1), at 45° to both centres."""
    inputs = torch.tensor([[3.0, 0]] * 2), torch.eye(2), torch.tensor([0, 1]), torch.eye(2)[1:]
    options = {"margin": Margin(10, 1, 0, 0.5), "augment": torch.tensor([True, False])}
    logits = margin_logits(*inputs, **options, backend="reference")
    torch.testing.assert_close(logits[:, 0], torch.tensor([[2.071068, 7.071068], [10, -5]]))


def test_the_loss_is_the_logits_cross_entropy():
    case = random_case().to(torch.float64)
    inputs = case.embeddings, case.weight, case.labels, case.noise
    logits = margin_logits(*inputs, backend="reference").transpose(1, 2)
    labels = case.labels[:, None].expand(-1, 3)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none").mean(1)
    torch.testing.assert_close(losses(*inputs, backend="reference"), expected)


@pytest.mark.parametrize("function", [losses, margin_logits])
@pytest.mark.parametrize("name", ["reference", "auto"])
def test_gradients_are_the_true_ones(function, name):
    case = random_case(3, 2, 4, 5, m1=1.2, scale=8).to(torch.float64)
    options = {"margin": case.margin, "augment": case.augment, "backend": name}
    assert torch.autograd.gradcheck(
        lambda *inputs: function(*inputs, case.labels, case.noise, **options),
        (case.embeddings.requires_grad_(), (100 * case.weight).requires_grad_()),
    )


def test_philox_gives_its_published_test_vector():
    counter = [torch.tensor(word) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    words = philox.philox(counter, torch.tensor(0x299F31D0_A4093822))
    assert list(map(int, words)) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_draws_are_gaussian_with_the_covariance_asked_for():
    factor = torch.randn(5, 3)
    draws = Gaussian(factor, 200_000, strength=2.5, seed=1).sample()
    expected = 2.5 * factor @ factor.T
    assert (draws.T.cov() - expected).norm() < 0.01 * expected.norm()
    standard = (draws / expected.diagonal().sqrt()).double()
    assert standard.mean(0).abs().max() < 0.01
    assert (standard.pow(4).mean(0) - 3).abs().max() < 0.1


def test_a_gaussian_is_a_value():
    factor = torch.eye(6)
    torch.manual_seed(5)
    first, second = Gaussian(factor), Gaussian(factor)
    torch.manual_seed(5)
    assert torch.equal(first.sample(), first.sample())
    assert torch.equal(first.sample(), Gaussian(factor).sample())
    assert not torch.equal(first.sample(), second.sample())
    as_tensors = Gaussian(factor, 60, torch.tensor(0.5), torch.tensor(7))
    assert torch.equal(as_tensors.sample(), Gaussian(factor, 60, 0.5, 7).sample())


def test_draws_are_constants():
    case = random_case()
    factor, strength = torch.eye(24, requires_grad=True), torch.tensor(0.1, requires_grad=True)
    for noise in (Gaussian(factor, 3, strength), case.noise.requires_grad_()):
        for name in ("auto", "reference"):
            loss = margin_loss(case.embeddings, case.weight, case.labels, noise, backend=name)
            assert not loss.requires_grad
