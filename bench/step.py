"""Times a training step, its parts, and the step with no draws: `python -m bench.step`."""

import argparse
import itertools
import statistics
from typing import Any

import cv2
import numpy as np
import torch

from angaug.data.demo import DrawnImages
from angaug.data.faces import Faces
from angaug.data.images import Pixels, decode, to_input
from angaug.data.loader import Decoded, Loader
from angaug.training import hardware
from angaug.training.build import build_run
from angaug.training.config import make_config
from angaug.training.run import Run
from angaug.training.step import train_step
from bench.measure import Step, times_ms


class _OneJpeg(DrawnImages):
    def __init__(self, labels: np.ndarray) -> None:
        super().__init__(labels, 0)
        self.file = cv2.imencode(".jpg", super().pixels(0))[1].tobytes()

    def pixels(self, index: int) -> Pixels:
        return np.roll(decode(self.file), index, axis=1)


def _run(method: str, identities: int, flags: dict[str, Any]) -> Run:
    """Half of the batch is rare, which is more than in CASIA-WebFace."""
    labels = np.repeat(np.arange(identities), np.resize([21, 20], identities))
    faces = Faces(_OneJpeg(labels), labels, list(map(str, range(identities))))
    config = make_config({"method": method, "workers": 0, "steps": 10**6} | flags)
    run = build_run(config, (faces, None))
    run.step = 1  # the first step is logged, which costs a pass over the classes
    return run


def _parts(run: Run) -> dict[str, Step]:
    indices = np.random.default_rng(0).choice(len(run.faces), run.batch_size)
    loader = Loader(run.faces.images, run.backbone.side)
    labels = torch.from_numpy(run.faces.labels[indices]).to(run.device)
    precision, optimizer = run.config.precision, run.optimizers[0]
    autocast = torch.autocast(run.device.type, hardware.DTYPES[precision], precision != "fp32")
    learnt = [p for p in run.backbone.parameters() if p.requires_grad]
    gradients = {p: torch.zeros_like(p) for p in (*learnt, run.head.weight)}
    embeddings = torch.randn(len(labels), run.backbone.dim, device=run.device, requires_grad=True)

    def decoding() -> Decoded:
        return loader[indices]

    batch = decoding()

    def augmenting() -> torch.Tensor:
        return run.augment(to_input(batch.pixels.to(run.device)), torch.default_generator)

    images = augmenting().contiguous(memory_format=torch.channels_last)

    def backbone() -> object:
        with autocast:
            return torch.autograd.grad(run.network(images).float(), learnt, embeddings)

    def head() -> object:
        with autocast:
            loss = run.head(embeddings, labels, progress=0.5)
        return torch.autograd.grad(loss, (embeddings, run.head.weight))

    def optimiser() -> None:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    def step() -> object:
        """All but the decoding, which workers do beside a GPU."""
        return train_step(run, batch)

    return {each.__name__: each for each in (decoding, augmenting, backbone, head, optimiser, step)}


def step_times_ms(identities: int, flags: dict[str, Any], rounds: int) -> dict[str, float]:
    run, control = (_run(method, identities, flags) for method in ("angaug", "combined"))
    steps = _parts(run) | {"step with no draws": _parts(control)["step"]}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(rounds), steps):
        samples[name] += times_ms(steps[name], run.device, 0.4)
    return {name: statistics.median(times) for name, times in samples.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("--recipe", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--identities", type=int, default=10_575, help="CASIA-WebFace's")
    parser.add_argument("--rounds", type=int, default=5)
    flags = vars(parser.parse_args(argv))
    identities, rounds = flags.pop("identities"), flags.pop("rounds")
    hardware.prepare_process()
    times = step_times_ms(identities, flags, rounds)
    print(", ".join(f"{name} {time:,.1f} ms" for name, time in times.items()))
    print(f"The draws add {times['step'] / times['step with no draws'] - 1:+.1%}")


if __name__ == "__main__":
    main()
