"""The GPU kernels without a GPU: their launches, and the CUDA source under sanitizers."""

import ctypes
import os
import subprocess
import sys

import builds
import pytest
import torch
from cases import answer, assert_matches_reference, losses, random_case
from torch.utils._python_dispatch import TorchDispatchMode

from angaug import AugmentedMarginHead, Gaussian, margin_logits, margin_loss
from angaug.ops import custom_op
from angaug.ops.labels import LabelWatch

pytestmark = pytest.mark.stands_in_for_a_gpu
on_shim = pytest.mark.parametrize("backend", ["shim"], indirect=True)


@pytest.fixture
def shim():
    library = ctypes.CDLL(builds.emulated_module().__file__)
    yield library
    library.shim_reverse(0)
    library.shim_only_count(0)


class Calls(TorchDispatchMode):
    """The torch operations that would launch a kernel or wait for one."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name in ("zeros", "promote_types")):
            self.names.append(name)
        return function(*arguments, **options or {})


@on_shim
@pytest.mark.parametrize("rows", [1, 64])
def test_launches_at_the_papers_size(backend, shim, monkeypatch, rows):
    monkeypatch.setattr(custom_op, "_is_eager", lambda *tensors: True)  # to see inside the op
    shim.shim_only_count(1)
    case, upstream = random_case(rows, 60, 10_575, 512, share=1), torch.ones(())
    inputs = case.embeddings.requires_grad_(), case.weight.requires_grad_()
    noise, first = Gaussian(torch.eye(512)), shim.shim_launches()
    with Calls() as calls:
        loss = margin_loss(*inputs, case.labels, noise, backend="cuda")
        torch.autograd.grad(loss, inputs, upstream)
    blocks = list(map(shim.shim_blocks, range(first, shim.shim_launches())))
    assert calls.names == ["mm", "mean", "mm", "mm"] and len(blocks) == 7
    _, _, pair_sums, _, pair_backward, _, _ = blocks
    assert min(pair_sums, pair_backward) >= 132


@on_shim
def test_few_classes_still_fill_the_card(backend, shim):
    first = shim.shim_launches()
    assert_matches_reference(losses, random_case(128, 2, 600, 8), backend)
    assert shim.shim_blocks(first + 3) >= 132  # the backward pair pass


@on_shim
@pytest.mark.parametrize("function", [losses, margin_logits])
def test_the_order_of_blocks_and_threads_changes_no_bit(backend, shim, function):
    """So no block reads what another writes, and every run on a card gives the same bits."""
    case = random_case(35, 3, 140, 40)
    case.labels %= 4
    forwards = answer(function, case, "cuda")
    shim.shim_reverse(1)
    backwards = answer(function, case, "cuda")
    assert all(map(torch.equal, forwards, backwards))


@pytest.mark.parametrize("backend", ["shim", "interpreter"], indirect=True)
def test_a_range_of_several_tiles(backend, monkeypatch):
    monkeypatch.setattr("angaug.ops.gpu.multiprocessors", lambda device: 1)
    for scale in (64, 256):
        assert_matches_reference(losses, random_case(9, 33, 1100, 8, scale=scale), backend)


def test_the_head_never_reads_a_value_back():
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises."""
    head = AugmentedMarginHead(8, [30, 2, 1]).to("meta")
    embeddings = torch.empty(4, 8, device="meta", requires_grad=True)
    head(embeddings, torch.empty(4, dtype=torch.int64, device="meta"), progress=0.5).backward()
    assert embeddings.grad.shape == (4, 8)


def test_the_torch_back_ends_watch_remembers_a_bad_label_past_good_ones():
    watch = LabelWatch(torch.device("cpu"))
    watch.record(torch.tensor([0, 9]), 5)
    watch.record(torch.tensor([0, 4]), 5)
    with pytest.raises(ValueError, match="got 9"):
        watch.raise_pending()
    watch.record(torch.tensor([0, 4]), 5)
    watch.raise_pending()


SANITIZERS = {
    "address": ("libasan.so", "overflow", "heap-buffer-overflow"),
    "thread": ("libtsan.so", "race", "data race"),
}
# gcc 12's ThreadSanitizer cannot start under the address randomisation of newer kernels.
FIXED_ADDRESSES = ["setarch", "-R"]


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_sanitizer_finds_a_planted_fault(sanitizer):
    _, fault, report = SANITIZERS[sanitizer]
    flags = "-O1", f"-I{builds.SHIM}", *builds.sanitizer_flags(sanitizer)
    program = builds.build("planted", [builds.SHIM / "planted.cpp"], *flags)
    sound, faulty = (
        subprocess.run([*FIXED_ADDRESSES, program, kind], capture_output=True, text=True)
        for kind in ("none", fault)
    )
    assert sound.returncode == 0, sound.stderr
    assert faulty.returncode != 0 and report in faulty.stderr


QUICK = "mixed_rows or no_noise or past_the_blocks or more_draws or inside or frozen or ranges"


@pytest.mark.parametrize("which", ["quick", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_kernels_are_clean_under(sanitizer, which):
    """AddressSanitizer covers the CPU kernels too. OpenMP would confuse ThreadSanitizer."""
    library = subprocess.check_output(
        [builds.COMPILER, f"-print-file-name={SANITIZERS[sanitizer][0]}"], text=True
    )
    kinds = "shim" if sanitizer == "thread" else "shim or avx or portable"
    cases = f"({QUICK} or bad_label or (half and autocast))" if which == "quick" else "test"
    environment = os.environ | {
        "ANGAUG_TEST_SANITIZER": sanitizer,
        "LD_PRELOAD": f"{library.strip()} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1" if sanitizer == "thread" else "2",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "-qs", "tests/test_backends.py"]
    wanted = f"(({kinds}) and {cases})"
    if sanitizer != "thread":
        command.append("tests/test_cpu_kernel.py")
        wanted += " or bfloat16_products or (avx and only_the_last)"
    result = subprocess.run(
        [*FIXED_ADDRESSES, *command, "-k", wanted],
        cwd=builds.ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
