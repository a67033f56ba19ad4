import re
import sys
from types import SimpleNamespace

import pytest
import torch

import angaug
from angaug.cli import main
from angaug.ops import selection
from angaug.ops.cpu import CpuBackend
from angaug.training import hardware


@pytest.fixture(autouse=True)
def _fresh_choices(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    selection.choose.cache_clear()
    yield
    selection.choose.cache_clear()


def test_each_back_end_is_checked_or_explained(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"cpu +ok: \de-0[67] in fp32", shown) and "torch   ok" in shown
    assert re.search(r"cuda +unavailable: .*`.+`", shown)


def test_a_wrong_back_end_is_caught(capsys, monkeypatch):
    loss = CpuBackend.loss
    monkeypatch.setattr(CpuBackend, "loss", lambda *arguments: loss(*arguments) * 1.001)
    assert main(["info", "--device", "cpu"]) == 1
    assert "cpu     WRONG: 1e-03" in capsys.readouterr().out


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "angaug.ops.triton.backend", raising=False)
    with pytest.raises(angaug.BackendUnavailable, match="pip install triton"):
        angaug.margin_loss(torch.eye(2), torch.eye(2), torch.arange(2), backend="triton")


@pytest.mark.parametrize(
    ("capability", "obstacle", "picked", "precision"),
    [
        ((6, 1), "", "cuda", "fp32"),
        ((7, 0), "no kernel image", "torch", "fp16"),
        ((7, 5), "", "cuda", "fp16"),
        ((9, 0), "", "cuda", "bf16"),
    ],
)
def test_what_each_card_gets(monkeypatch, recwarn, capability, obstacle, picked, precision):
    kernels = SimpleNamespace(
        obstacle=lambda index: obstacle, Precision=SimpleNamespace(__members__={})
    )
    module = SimpleNamespace(cuda=kernels, cuda_note="built for sm_75")
    monkeypatch.setattr(selection, "_native_module", lambda: module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    card = torch.device("cuda", 0)
    assert selection.choose("auto", card, torch.float32).description.startswith(picked)
    assert hardware.pick_precision(card) == precision
    assert any("TORCH_CUDA_ARCH_LIST=7.0" in str(each.message) for each in recwarn) == bool(
        obstacle
    )
