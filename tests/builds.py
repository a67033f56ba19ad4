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

ROOT = Path(__file__).parent.parent
CSRC = ROOT / "csrc"
COMPILER = os.environ.get("CXX", "g++")


def build(name, sources, *flags):
    """Compiles and links into build/tests, once for each state of the sources."""
    files = sorted([*CSRC.rglob("*.*"), *(ROOT / "tests" / "native").glob("*.*")])
    state = hashlib.sha256(repr((sources, flags, [f.read_bytes() for f in files])).encode())
    output = ROOT / "build" / "tests" / state.hexdigest()[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [COMPILER, "-std=c++20", "-ffp-contract=fast", "-Wno-psabi", *flags]

        def compile_one(source):
            target = output.parent / f"{source.name}.o"
            subprocess.run([*command, "-c", "-x", "c++", source, "-o", target], check=True)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        subprocess.run([*command, *objects, "-o", output], check=True)
    return output


@functools.cache
def emulated_module():
    """The module with the AVX-512 path's 16-lane code compiled for AVX2."""
    path = build(
        "_native" + sysconfig.get_config_var("EXT_SUFFIX"),
        [CSRC / "module.cpp", *sorted(CSRC.glob("cpu/*.cpp"))],
        *("-O1", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden"),
        '-DANGAUG_WIDE_TARGET="avx2,fma"',
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
    )
    spec = importlib.util.spec_from_file_location("emulated._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
