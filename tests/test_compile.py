import subprocess
import sys

import pytest
import torch
from cases import assert_close, random_case
from torch._dynamo.testing import CompileCounterWithBackend

from angaug import AugmentedMarginHead, Gaussian, margin_logits, margin_loss


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def with_gradients(function, embeddings, *rest):
    output = function(embeddings.requires_grad_(), *rest)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), embeddings)]


@pytest.mark.parametrize("output", ["mean", "none", "logits"])
def test_opcheck(output):
    case = random_case(share=1)
    inputs = case.embeddings.requires_grad_(), case.weight.requires_grad_(), case.labels, None
    noise = torch.eye(24), torch.tensor(0.01), torch.tensor(3), 4
    settings = [8.0, 1.0, 0.3, 0.2], torch.float32, output, "auto"
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    results = torch.library.opcheck(
        torch.ops.angaug.margin.default, (*inputs, *noise, *settings), test_utils=checks
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("function", [margin_loss, margin_logits])
def test_inductor_compiles_once_for_any_strength_and_seed(function):
    torch.compiler.reset()
    case, counter = random_case(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for step in range(1, 4):
        noise = Gaussian(torch.eye(24), 3, 0.01 * step, seed=step)
        inputs = case.embeddings.T.contiguous().T, case.weight, case.labels, noise
        assert_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs), 1e-6)
    assert counter.frame_count == 1


@pytest.mark.parametrize(("wrap", "compilations"), [(torch.tensor, 1), (lambda x: x, 2)])
def test_a_gaussian_made_inside(counter, wrap, compilations):
    """torch takes a Python number for a constant until it has seen it change once."""
    case = random_case()

    def step(embeddings, strength, seed):
        noise = Gaussian(torch.eye(24), 3, strength, seed)
        return margin_loss(embeddings, case.weight, case.labels, noise)

    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for number in range(2, 8):
        inputs = case.embeddings, wrap(0.01 * number), wrap(number)
        assert_close(with_gradients(compiled, *inputs), with_gradients(step, *inputs), 1e-6)
    assert counter.frame_count == compilations


def test_any_batch_size(counter):
    compiled = torch.compile(margin_loss, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for rows in (4, 6, 9):
        case = random_case(rows)
        inputs = case.embeddings, case.weight, case.labels, case.noise
        assert_close(with_gradients(compiled, *inputs), with_gradients(margin_loss, *inputs), 1e-6)
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_bad_label_raises_in_compiled_code(counter):
    case = random_case()
    with pytest.raises(ValueError, match="got 37"):
        torch.compile(margin_loss, fullgraph=True, backend=counter)(
            case.embeddings, case.weight, torch.full((5,), 37)
        )


@pytest.mark.parametrize(("wrap", "compilations"), [(torch.tensor, 1), (float, 2)])
def test_the_head(counter, wrap, compilations):
    eager, head = (AugmentedMarginHead(8, [30, 40, 2, 1]) for _ in range(2))
    head.load_state_dict(eager.state_dict())
    compiled = torch.compile(head, fullgraph=True, backend=counter)
    for step in range(1, 7):
        inputs = torch.randn(4, 8), torch.arange(4), wrap(step / 7)
        assert_close(with_gradients(compiled, *inputs), with_gradients(eager, *inputs), 1e-5)
    assert_close([head.covariance], [eager.covariance], 1e-6)
    assert counter.frame_count == compilations


def test_names_that_load_on_first_use_can_be_compiled():
    script = """
import angaug, torch
loss = torch.compile(lambda *inputs: angaug.margin_loss(*inputs), fullgraph=True, backend="eager")
assert loss(torch.eye(2), torch.eye(2), torch.tensor([1, 0])) > 64
"""
    subprocess.run([sys.executable, "-c", script], check=True)
