"""`--tuned`: settings that speed PyTorch up on a CPU, and that a process needs from its start."""

import argparse
import os
import subprocess
import sys

from bench.library import compiled

# Freed arrays keep their pages, which are huge.
ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8000000000",
}
# MKL, which makes torch's float32 products, otherwise keeps its best kernels for Intel's CPUs.
_ANY_VENDOR = 'extern "C" int mkl_serv_intel_cpu_true() { return 1; }'
_STARTED = "ANGAUG_BENCH_TUNED"


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Adds the flag. With it, the command runs in a new process, and this one exits."""
    parser.add_argument("--tuned", action="store_true", help="tune malloc and MKL for the rivals")
    options = parser.parse_args(argv)
    if options.tuned and _STARTED not in os.environ:
        module = parser.prog.split()[-1]
        command = [sys.executable, "-m", module, *(sys.argv[1:] if argv is None else argv)]
        with compiled(_ANY_VENDOR) as library:
            preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
            settings = {**os.environ, **ALLOCATOR, "LD_PRELOAD": preload, _STARTED: "1"}
            sys.exit(subprocess.run(command, env=settings, check=False).returncode)
    return options
