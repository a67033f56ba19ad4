"""A wrong argument gets an error that names it and its value."""

import math
import subprocess
import sys

import pytest
import torch

import angaug
from angaug import BackendUnavailable, Gaussian, Margin
from angaug.ops import selection


def good():
    return {"embeddings": torch.randn(3, 4), "weight": torch.randn(5, 4), "labels": torch.arange(3)}


@pytest.mark.parametrize("function", [angaug.margin_loss, angaug.margin_logits])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"embeddings": torch.ones(4)}, r"embeddings must be \(B, D\), got \(4,\)"),
        ({"embeddings": [[1.0]]}, "embeddings must be a tensor, got list"),
        ({"embeddings": torch.ones(3, 4).long()}, "embeddings must be .* got torch.int64"),
        ({"weight": torch.ones(4, 5)}, r"weight \(4, 5\) and embeddings \(3, 4\)"),
        ({"weight": torch.ones(0, 4)}, r"weight must have from 1 to .* classes, got \(0, 4\)"),
        ({"weight": torch.ones(5, 4, device="meta")}, "weight must be on cpu.* is on meta"),
        ({"labels": torch.arange(2)}, r"labels must be \(3,\).* got \(2,\)"),
        ({"labels": torch.zeros(3)}, "labels must be integers, got torch.float32"),
        ({"labels": torch.tensor([0, 5, 1])}, "labels must be from 0 to 4.* got 5"),
        ({"labels": torch.tensor([0, -1, 1])}, "labels must be from 0 to 4.* got -1"),
        ({"labels": torch.tensor([0, 2**40, 1]), "backend": "torch"}, "labels .* 1099511627776"),
        ({"labels": torch.tensor([0, 5, 1]), "backend": "reference"}, "labels .* got 5"),
        ({"noise": torch.ones(2, 3)}, r"noise must be \(M, 4\).* got \(2, 3\)"),
        ({"noise": torch.ones(0, 4)}, r"noise must be \(M, 4\).* got \(0, 4\)"),
        ({"noise": Gaussian(torch.eye(3))}, r"noise.factor must be \(4, K\).* got \(3, 3\)"),
        ({"noise": 0.5}, "noise must be a Gaussian, a tensor or None, got float"),
        ({"augment": torch.ones(3)}, "augment must be a bool tensor, got torch.float32"),
        ({"augment": torch.ones(5).bool()}, r"augment must be \(3,\).* got \(5,\)"),
        ({"margin": 0.5}, "margin must be an angaug.Margin, got 0.5"),
        ({"backend": "gpu"}, "backend must be one of .* got 'gpu'"),
    ],
)
def test_wrong_argument(function, wrong, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**good() | wrong)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Margin(scale=0), "scale .* got 0"),
        (lambda: Margin(scale=math.nan), "scale .* got nan"),
        (lambda: Margin(m1=0), "m1 .* got 0"),
        (lambda: Margin(m2=28.6), "m2 must be in radians.* got 28.6"),
        (lambda: Margin(m3=-0.1), "m3 .* got -0.1"),
        (lambda: Margin(m3="0.2"), "m3 must be a number, got '0.2'"),
        (lambda: Gaussian(torch.ones(4)), r"factor must be \(D, K\), got \(4,\)"),
        (lambda: Gaussian(torch.eye(4), count=0), "count must be at least 1, got 0"),
        (lambda: Gaussian(torch.eye(4), strength=-1), "strength .* got -1"),
        (lambda: Gaussian(torch.eye(4), strength=torch.tensor(math.inf)), "strength .* got inf"),
        (lambda: Gaussian(torch.eye(4), strength=torch.ones(2)), r"strength .* got \(2,\)"),
        (lambda: Gaussian(torch.eye(4), seed=1.5), "seed .* got 1.5"),
        (lambda: Gaussian(torch.eye(4), seed=2**64), "seed must fit 64 bits"),
        (lambda: angaug.margin_loss(**good(), reduction="logits"), "reduction .* got 'logits'"),
    ],
)
def test_wrong_value(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_direct_call_of_the_op_cannot_read_out_of_bounds():
    inputs = good() | {"weight": torch.randn(5, 2)}
    with pytest.raises(ValueError, match=r"shape \(5, 4\).* shape \(5, 2\)"):
        torch.ops.angaug.margin(
            *inputs.values(), *[None] * 4, 0, [64.0, 1, 0, 0], torch.float32, "mean", "cpu"
        )


def test_a_back_end_asked_for_by_name_says_why_it_cannot_run():
    inputs = good() | {"embeddings": torch.randn(3, 4).double()}
    with pytest.raises(BackendUnavailable, match=r'backend="cpu" cannot run: .*float64'):
        angaug.margin_loss(**inputs, backend="cpu")


def test_auto_says_so_when_it_falls_back(monkeypatch):
    inputs = good()
    expected = angaug.margin_loss(**inputs)
    monkeypatch.setitem(sys.modules, "angaug._native", None)
    selection.choose.cache_clear()
    with pytest.warns(UserWarning, match='"torch" back end.*pip install'):
        torch.testing.assert_close(angaug.margin_loss(**inputs), expected)
    selection.choose.cache_clear()


def test_a_second_derivative_is_refused_and_not_wrong():
    inputs = good()
    embeddings = inputs["embeddings"].requires_grad_()
    (gradient,) = torch.autograd.grad(angaug.margin_loss(**inputs), embeddings, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        gradient.square().sum().backward()


def test_the_head_loads_nothing_of_the_trainer():
    code = (
        "import sys, torch, angaug;"
        "angaug.AugmentedMarginHead(4, [30, 1])(torch.randn(2, 4), torch.arange(2), 1).backward();"
        "print(*{'cv2', 'matplotlib', 'triton', 'angaug.training'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
