"""Memory, and indices past 2^31."""

import pytest
import torch
from cases import answer, assert_close, random_case

from angaug import margin_logits, margin_loss
from bench.measure import peak_mib


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_the_loss_does_not_store_the_logits(name):
    case = random_case(64, 60, 20_000, 16, share=1)  # 293 MiB of logits
    answer(margin_loss, random_case(), name)
    peak = peak_mib(lambda: answer(margin_loss, case, name), torch.device("cpu"))
    if peak is None:
        pytest.skip("needs Linux")
    assert 1 < peak < 90


@pytest.mark.slow
def test_more_than_2_to_the_31_logits():
    case = random_case(600, 60, 60_000, 8, share=1)
    logits = margin_logits(case.embeddings, case.weight, case.labels, case.noise)
    last = case.embeddings[-2:], case.weight, case.labels[-2:], case.noise
    assert logits.numel() > 2**31
    assert_close([logits[-2:]], [margin_logits(*last, backend="reference")])


@pytest.mark.slow
def test_more_than_2_to_the_31_weights():
    """Needs 18 GB. The classes before the last 50 are all one, far from every embedding."""
    case = random_case(2, 2, 51, 1024, share=1, spread=0.01)
    case.embeddings += 5
    case.weight[0], case.labels = -1, torch.tensor([50, 7])
    exact = answer(margin_loss, case.to(torch.float64), "reference")
    classes = 2**21 + 100
    weight = torch.full((classes, 1024), -1.0)
    weight[-51:] = case.weight
    case.weight, case.labels = weight, case.labels + classes - 51
    loss, d_embeddings, d_weight = answer(margin_loss, case, "cpu")
    assert_close([loss, d_embeddings, d_weight[-50:]], [*exact[:2], exact[2][1:]])
