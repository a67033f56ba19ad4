"""Checks each contender's answer, then times them all in turns, so that noise hits them alike."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from bench import measure
from bench.contenders import Contender, build
from bench.inputs import Inputs

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


@dataclass
class Result:
    name: str
    failure: str = ""
    error: float | None = None
    peak_mib: float | None = None
    samples_ms: list[float] = field(default_factory=list)

    def time_ms(self, quantile: float = 0.5) -> float | None:
        return None if self.failure else float(np.quantile(self.samples_ms, quantile))


@contextmanager
def _surviving(result: Result, device: torch.device) -> Iterator[None]:
    """Whatever stops one contender is recorded, and the rest go on."""
    try:
        with measure.memory_limit(device):
            yield
    except Exception as error:
        text = str(error).strip().partition("\n")[0]
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text:
            result.failure = "out of memory"
        else:
            verb = "compile" if result.name.startswith("compiled") else "run"
            result.failure = f"cannot {verb}: {text[:120]}"
    if device.type == "cuda":
        torch.cuda.empty_cache()


def compare(
    names: list[str], inputs: Inputs, *, rounds: int, seconds: float, graph: bool
) -> list[Result]:
    torch.compiler.reset()
    device, results = inputs.device, [Result(name) for name in names]
    contenders: dict[str, Contender] = {}
    for result in results:
        print(f"{inputs.problem}: checking {result.name}", file=sys.stderr)
        with _surviving(result, device):
            contender = contenders[result.name] = build(result.name, inputs)
            result.error = contender.error()
            if result.error is not None and not result.error <= TOLERANCE[inputs.precision]:
                result.failure = "wrong answer"
            contender.step()
            result.peak_mib = measure.peak_mib(contender.step, device)

    for _ in range(rounds):
        for result in (each for each in results if not each.failure):
            with _surviving(result, device):
                step = contenders[result.name].step
                step = measure.graphed(step) if graph else step
                result.samples_ms += measure.times_ms(step, device, seconds)
                del step  # a graph holds its memory
    return results
