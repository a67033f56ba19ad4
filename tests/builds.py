"""Other builds of the native sources, for code that this machine cannot run as it ships."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from filelock import FileLock

ROOT = Path(__file__).parent.parent
CSRC = ROOT / "csrc"
SHIM = ROOT / "tests" / "native"
COMPILER = os.environ.get("CXX", "g++")


def build(name, sources, *flags):
    """Compiles and links into build/tests, once for each state of the sources."""
    files = sorted([*CSRC.rglob("*.*"), *SHIM.glob("*.*")])
    state = hashlib.sha256(repr((sources, flags, [f.read_bytes() for f in files])).encode())
    output = ROOT / "build" / "tests" / state.hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if output.exists():
            return output
        command = [
            COMPILER,
            "-std=c++17",
            "-ffp-contract=fast",
            "-fno-strict-aliasing",
            "-Wno-psabi",
            *flags,
        ]
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        run = functools.partial(subprocess.run, check=True, env=plain)

        def compile_one(source):
            target = output.parent / f"{source.name}.o"
            run([*command, "-c", "-x", "c++", source, "-o", target])
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        run([*command, *objects, "-o", output])
    return output


def sanitizer_flags(sanitizer):
    return ["-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []


@functools.cache
def emulated_module():
    """The module with the CUDA source behind the shim, and the AVX-512 path built for AVX2."""
    path = build(
        "_native" + sysconfig.get_config_var("EXT_SUFFIX"),
        [CSRC / "module.cpp", CSRC / "cuda" / "launch.cu", *sorted(CSRC.glob("cpu/*.cpp"))],
        *("-O1", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-DANGAUG_CUDA"),
        *sanitizer_flags(os.environ.get("ANGAUG_TEST_SANITIZER")),
        '-DANGAUG_WIDE_TARGET="avx2,fma"',
        *(f"-I{each}" for each in (SHIM, pybind11.get_include(), sysconfig.get_path("include"))),
    )
    spec = importlib.util.spec_from_file_location("emulated._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
