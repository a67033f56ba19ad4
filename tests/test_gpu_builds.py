"""Both GPU back ends compile for each card, with no spilled register and no atomic."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from builds import CSRC, ROOT

import setup

pytestmark = pytest.mark.stands_in_for_a_gpu
ATOMIC = re.compile(r"\s(atom|red)\.")


def assert_no_spills(report):
    spills = re.findall(r"(\d+) bytes spill", report)
    assert spills and set(spills) == {"0"}, report


def toolkit_for(architecture):
    """nvcc 13 has no Pascal or Volta. NVCC12 names an nvcc that does."""
    for nvcc in filter(None, [shutil.which("nvcc"), os.environ.get("NVCC12")]):
        if f"compute_{architecture}\n" in setup.run(nvcc, "--list-gpu-arch"):
            return nvcc
    pytest.skip(f"needs an nvcc for sm_{architecture}, on PATH or in NVCC12")


@pytest.mark.parametrize("architecture", [61, 70, 75, 80, 86, 89, 90])
def test_cuda_compiles(architecture, tmp_path):
    flags = "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-Xptxas=-v", "-cubin", "--keep"
    places = f"--keep-dir={tmp_path}", "-o", tmp_path / "kernels.cubin", CSRC / "cuda" / "launch.cu"
    report = setup.run(toolkit_for(architecture), *flags, *places)
    assert report.count("Compiling entry function") == 16
    assert_no_spills(report)
    ptx = (tmp_path / "launch.ptx").read_text()
    assert "ex2.approx.ftz" in ptx and not ATOMIC.search(ptx)


def test_triton_compiles_for_sm_80_and_sm_90():
    pytest.importorskip("triton")

    def compile_for(architecture):
        command = [sys.executable, ROOT / "tests" / "triton_cubins.py", architecture]
        return subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})

    with ThreadPoolExecutor(2) as pool:
        for kernels in map(json.loads, pool.map(compile_for, ["80", "90"])):
            assert len({kernel["name"] for kernel in kernels}) == 9
            for kernel in kernels:
                assert_no_spills(kernel["ptxas"])
                assert not ATOMIC.search(kernel["ptx"])


def test_the_architectures_that_are_built(monkeypatch):
    def built(known):
        monkeypatch.setattr(setup, "run", lambda *command: "".join(f"compute_{n}\n" for n in known))
        return [flag.rpartition("=")[2] for flag in setup.architecture_flags("nvcc")]

    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert built([50, 60, 61, 70, 75, 121, 120]) == ["sm_60", "sm_70", "sm_120", "compute_120"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1;8.6+PTX 9.0a")
    assert built([]) == ["sm_61", "sm_86", "compute_86", "sm_90a"]


def test_without_a_toolkit_the_build_succeeds_and_says_what_it_left_out(tmp_path):
    places = ["--build-lib", tmp_path, "--build-temp", tmp_path / "temp"]
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext", *places],
        cwd=ROOT,
        env=os.environ | {"CUDA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "leaving out the CUDA kernels" in result.stderr
    code = "import _native; print(hasattr(_native, 'cuda'), _native.cuda_note)"
    shown = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path / "angaug", text=True
    )
    assert shown.startswith("False no nvcc was found")
