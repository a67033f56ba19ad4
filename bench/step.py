"""Times a whole training step with and without draws: `python -m bench.step`."""

import argparse
import statistics
from typing import Any

import numpy as np
import torch

from angaug.data.demo import DrawnImages
from angaug.data.faces import Faces
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.step import train_step
from bench.measure import Step, times_ms

IDENTITIES = 10_575  # CASIA-WebFace's


def _step(method: str, flags: dict[str, Any]) -> tuple[Step, torch.device]:
    """Half of the batch is rare, which is more than in CASIA-WebFace. No image is read."""
    labels = np.repeat(np.arange(IDENTITIES), np.resize([21, 20], IDENTITIES))
    faces = Faces(DrawnImages(labels, 0), labels, list(map(str, range(IDENTITIES))))
    config = make_config({"method": method, "workers": 0, "steps": 10**6} | flags)
    run = build_run(config, (faces, None))
    indices = np.random.default_rng(0).choice(len(faces), run.batch_size)
    batch = next(run.loader.batches([indices], pin=run.device.type == "cuda"))
    return lambda: train_step(run, batch), run.device


def step_times_ms(flags: dict[str, Any], rounds: int, seconds: float) -> dict[str, float]:
    steps = {method: _step(method, flags) for method in ("angaug", "combined")}
    samples: dict[str, list[float]] = {method: [] for method in steps}
    for _ in range(rounds):
        for method, (step, device) in steps.items():
            samples[method] += times_ms(step, device, seconds)
    return {method: statistics.median(times) for method, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("--recipe", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="auto")
    times = step_times_ms(vars(parser.parse_args()), rounds=5, seconds=1.0)
    ours, control = times["angaug"], times["combined"]
    print(f"with draws {ours:.1f} ms, without {control:.1f} ms: {ours / control - 1:+.1%}")


if __name__ == "__main__":
    main()
