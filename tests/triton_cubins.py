"""Compiles, for cards that are not here, each Triton kernel as the back end really launches it.

A script, because Triton chooses between compiling and interpreting when it is imported.
Prints ptxas's report on each as JSON.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from cases import answer, losses, random_case
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from angaug import Gaussian, margin_logits
from angaug.ops import selection
from angaug.ops.triton.backend import TritonBackend, options


class Card:
    """As much of a driver as compiling needs."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiler(TritonBackend):
    def __init__(self):
        super().__init__()
        self.kernels = {}

    def launch(self, kernel, programs, call, warps=4, **more):
        arguments = [(call | more)[name] for name in kernel.arg_names]
        compiled = kernel.warmup(*arguments, grid=(programs,), **options(warps))
        self.kernels[compiled.hash] = compiled


def main(architecture):
    triton.runtime.driver.set_active(Card(architecture))
    compiler = Compiler()
    selection.LOADERS["triton"] = lambda device: compiler
    for dtype, width, share in [
        (torch.float32, 32, 0.5),
        (torch.bfloat16, 32, 1),
        (torch.float16, 1, 0.5),
    ]:
        case = random_case(width=width, share=share).to(dtype)
        case.noise = Gaussian(torch.eye(width))
        for function in (losses, margin_logits):
            answer(function, case, "triton")

    reports = []
    for kernel in compiler.kernels.values():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
            name = f"--gpu-name=sm_{architecture}{'a' if architecture >= 90 else ''}"
            command = [get_ptxas(architecture).path, "-v", name, "kernel.ptx"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        reports.append({"name": kernel.name, "ptxas": result.stderr, "ptx": kernel.asm["ptx"]})
    json.dump(reports, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
