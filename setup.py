"""Builds the native module, with its CUDA kernels if there is a toolkit.

Everything else about the package is in pyproject.toml.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, setup
from setuptools.errors import PlatformError

# Apple's compiler has no OpenMP, so the kernel runs on one thread there.
OPENMP = ["-fopenmp-simd"] if sys.platform == "darwin" else ["-fopenmp"]


class NoCuda(Exception):
    """Why the CUDA kernels are left out."""


def find_nvcc() -> Path:
    """CUDA_HOME's if that is set. Links are resolved, since nvcc finds its parts beside itself."""
    if home := os.environ.get("CUDA_HOME"):
        found = shutil.which("nvcc", path=Path(home, "bin"))
    else:
        found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not found:
        raise NoCuda(f"no nvcc was found {f'in {home}/bin' if home else 'on PATH'}")
    return Path(found).resolve()


def find_runtime(nvcc: Path) -> Path:
    """Asks nvcc where it would link from, since it may be a script that runs the real one."""
    places = re.findall(r'-L"?([^"\s]+)', run(nvcc, "--dryrun", "unused.o"))
    for place in places:
        if (runtime := Path(place, "libcudart_static.a")).exists():
            return runtime
    raise NoCuda(f"libcudart_static.a is not in {' or '.join(dict.fromkeys(places))}")


def architecture_flags(nvcc: Path) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or else every generation from Pascal on that nvcc has."""
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        if not all(re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", each) for each in wanted):
            raise NoCuda(f'TORCH_CUDA_ARCH_LIST must be like "6.1 9.0+PTX", got {" ".join(wanted)}')
        wanted = [each.replace(".", "") for each in wanted]
    else:
        known = map(int, re.findall(r"compute_(\d+)", run(nvcc, "--list-gpu-arch")))
        # A generation's oldest code runs on all of it, and PTX on the generations to come.
        oldest = {each // 10: each for each in sorted(known, reverse=True) if each >= 60}
        wanted = [str(each) for each in sorted(oldest.values())]
        wanted[-1] += "+PTX"
    flags = []
    for number, _, ptx in (each.partition("+") for each in wanted):
        for kind in ("sm", "compute") if ptx else ("sm",):
            flags.append(f"-gencode=arch=compute_{number},code={kind}_{number}")
    return flags


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        errors = re.findall(r".*(?:error|fatal).*", result.stderr)
        raise NoCuda(f"nvcc failed: {errors[0] if errors else result.stderr[-200:]}")
    return result.stdout + result.stderr


def add_cuda(extension: Extension, folder: Path) -> str:
    nvcc, output = find_nvcc(), folder / "cuda.o"
    flags, runtime = architecture_flags(nvcc), find_runtime(nvcc)
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-std=c++17", "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    run(nvcc, *options, *flags, "-c", "csrc/cuda/launch.cu", "-o", output)
    extension.extra_objects += [str(output), str(runtime)]
    extension.libraries += ["dl", "rt", "pthread"]
    # Keeps this runtime's symbols apart from those of torch's.
    extension.extra_link_args += ["-Wl,--exclude-libs,ALL"]
    extension.define_macros.append(("ANGAUG_CUDA", None))
    release = re.findall(r"release ([\d.]+)", run(nvcc, "--version"))[0]
    return f"built by nvcc {release} for {' '.join(flag.rpartition('=')[2] for flag in flags)}"


class Build(build_ext):
    def build_extensions(self) -> None:
        if not shutil.which(compiler := self.compiler.compiler_cxx[0]):
            raise PlatformError(
                f"angaug builds its kernel with a C++17 compiler, and {compiler} was not found. "
                "Install one (apt install g++, dnf install gcc-c++, or xcode-select --install), "
                "or name yours in CC and CXX"
            )
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        try:
            note = add_cuda(extension, Path(self.build_temp))
            print(f"angaug: the CUDA kernels are {note}", file=sys.stderr)
        except NoCuda as reason:
            note = str(reason)
            print(f"angaug: leaving out the CUDA kernels, because {note}", file=sys.stderr)
        extension.define_macros.append(("ANGAUG_CUDA_NOTE", json.dumps(note)))
        self.force = True  # the toolkit may have changed though the sources have not
        super().build_extension(extension)


if __name__ == "__main__":
    ParallelCompile().install()
    native = Pybind11Extension(
        "angaug._native",
        ["csrc/module.cpp", *sorted(map(str, Path("csrc/cpu").glob("*.cpp")))],
        cxx_std=17,
        extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", *OPENMP],
        extra_link_args=[*OPENMP],
    )
    setup(ext_modules=[native], cmdclass={"build_ext": Build})
