"""Everything that needs a GPU, in one go: `python -m bench.gpu_check`.

Builds, tests, runs compute-sanitizer, the bench and a short ResNet50 training, and writes
report.md. Each stage is a process of its own with a time limit, so a hang or a crash costs only
that stage. Without a GPU it runs the same stages on the CPU at small sizes, and says so.
"""

import argparse
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
_COMPILED = ("compiled", "compiled-factorised")
# B and C, the rivals, and how many times faster than the best of them the fused loss should be.
TARGETS = [
    ((64, 10_575), ("eager",), 10),
    ((64, 10_575), _COMPILED, 2),
    ((512, 93_431), _COMPILED, 3),
]


@dataclass
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    outcome: str = "not run"
    output: str = ""
    seconds: float = 0.0

    def run(self, limit: float) -> None:
        if not shutil.which(self.command[0]):
            self.outcome = f"not run: {self.command[0]} is not installed"
            return
        start = time.monotonic()
        with subprocess.Popen(
            self.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                self.output = process.communicate(timeout=limit)[0]
                self.outcome = "FAILED" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                self.outcome = "FAILED: out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    self.output = process.communicate()[0]
        self.seconds = time.monotonic() - start
        print(f"{self.name}: {self.outcome} ({self.seconds:.0f} s)", flush=True)


def _python(line: str) -> list[str]:
    return [sys.executable, "-m", *shlex.split(line)]


def plan(gpu: bool, out: Path, scratch: Path) -> list[tuple[float, list[Stage]]]:
    """Groups of stages that run at once, with their seconds. Timed stages run alone."""
    build = Stage("build", _python("pip install --no-deps --no-build-isolation --no-index -v -e ."))
    if gpu:
        build.environment["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(
            *torch.cuda.get_device_capability()
        )
    workers = "-n auto --maxprocesses 8" if importlib.util.find_spec("xdist") else ""
    tests = _python(f"pytest -q {workers} -m 'not slow and not stands_in_for_a_gpu'")
    some = "gpu_cuda and (mixed_rows or past_the_blocks or many_rows or more_draws or inside)"
    sanitizers = [
        Stage(
            f"compute-sanitizer {tool}",
            [
                *("compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"),
                "--kernel-name=kns=angaug",
                *_python(f"pytest -q tests/test_backends.py -k '{some}'"),
            ],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun would land in torch's pool
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    small = "--batch-size 4 --steps 3" if not gpu else "--batch-size 128 --steps 150"
    run = shlex.quote(str(scratch / "run"))
    train = Stage(
        "ResNet50 training",
        _python(f"angaug train --recipe resnet50 {small} --val-every 99 --out {run}"),
    )
    if not gpu:
        train.command += ["--backbone", "small"]  # validating ResNet50 takes a CPU minutes

    def bench(name: str, flags: str) -> Stage:
        stem = shlex.quote(str(out / name))
        return Stage(
            f"bench, {name}", _python(f"bench --rounds 3 --seconds 0.1 --out {stem} {flags}")
        )

    triton = "fused-triton" if gpu else ""
    sizes = "--size 64,60,10575,512 512,60,93431,512 --precision fp32 bf16 --graph" if gpu else ""
    rivals = f"{sizes} --rivals {triton} eager compiled compiled-factorised plain products"
    million = "--size 512,60,1000000,512 --precision fp32 bf16" if gpu else "--size 8,60,99999,64"
    step = _python("bench.step" if gpu else "bench.step --recipe cpu")
    checks = [Stage("angaug info", _python("angaug info")), Stage("tests", tests), train]
    # Run once beside the tests with its times thrown away, the bench fills torch.compile's cache.
    warm = bench("compile only", rivals)
    warm.command += ["--rounds", "1", "--seconds", "0", "--out", str(scratch / "warm")]
    return [
        (50, [build]),
        (200, [*checks, *sanitizers, warm]) if gpu else (900, checks),
        (135, [bench("rivals", rivals)]),
        (45, [bench("million", f"{million} --rivals {triton}")]),
        (40, [Stage("training step", step)]),
    ]


def verdicts(cases: list[dict[str, Any]]) -> list[str]:
    lines = []
    for case in cases:
        rows, size = {row["name"]: row for row in case["results"]}, (case["rows"], case["classes"])
        for rivals, wanted in ((r, w) for at, r, w in TARGETS if at == size):
            ratio = min((rows[name]["ratio"] for name in rivals if rows[name]["ratio"]), default=0)
            found = (
                f"{ratio:.1f}×: {'met' if ratio >= wanted else 'MISSED'}" if ratio else "no time"
            )
            lines.append(f"| {case['title']} | {wanted}× {' and '.join(rivals)} | {found} |")
        if size == (512, 1_000_000) and (peak := rows["fused"]["peak_mib"]):
            total = peak / 1024 + 4 * case["classes"] * case["width"] / 2**30
            found = f"{total:.1f} GiB with the weight: {'met' if total < 14 else 'MISSED'}"
            lines.append(f"| {case['title']} | fits a 16 GB card | {found} |")
    return lines


def write_report(out: Path, gpu: bool, stages: list[Stage]) -> None:
    device = torch.cuda.get_device_name() if gpu else "no GPU: a rehearsal on the CPU"
    lines = [f"# angaug on {device}", "", "| Stage | Outcome | Seconds |", "|---|---|--:|"]
    lines += [f"| {stage.name} | {stage.outcome} | {stage.seconds:.0f} |" for stage in stages]
    files = [out / f"{name}.json" for name in ("rivals", "million")]
    cases = [case for f in files if f.exists() for case in json.loads(f.read_bytes())["cases"]]
    lines += ["", "| Size | Target | Measured |", "|---|---|---|", *verdicts(cases)]
    if stages[-1].outcome == "passed":
        lines.append(f"| a training step | within 3% | {stages[-1].output.splitlines()[-1]} |")
    for stage in stages:
        tail = stage.output.strip().splitlines()[-150:]
        lines += ["", f"## {stage.name}", "", *(f"    {line}" for line in tail)]
    (out / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="a folder")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    out, gpu = options.out.resolve(), torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    for stale in ("rivals.json", "million.json"):
        (out / stale).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(8) as pool:
        groups = plan(gpu, out, Path(scratch))
        stages, spare = [stage for _, group in groups for stage in group], 0.0
        for seconds, group in groups:
            limit = seconds * options.patience + spare
            list(pool.map(Stage.run, group, [limit] * len(group)))
            spare = limit - max(stage.seconds for stage in group)
            write_report(out, gpu, stages)
    print(f"Wrote {out / 'report.md'}")
    return int(any(stage.outcome != "passed" for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
