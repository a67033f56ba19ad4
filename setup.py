"""Builds the native module. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# Apple's compiler has no OpenMP, so the kernel runs on one thread there.
OPENMP = ["-fopenmp-simd"] if sys.platform == "darwin" else ["-fopenmp"]

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "angaug._native",
            ["csrc/module.cpp", *sorted(map(str, Path("csrc/cpu").glob("*.cpp")))],
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            cxx_std=17,
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", *OPENMP],
            extra_link_args=OPENMP,
        )
    ]
)
