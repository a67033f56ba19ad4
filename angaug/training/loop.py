"""The training loop."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from angaug.data.images import to_input
from angaug.data.loader import Decoded, shuffled
from angaug.evaluation.embedding import embed
from angaug.models.loading import CHECKPOINT, load_checkpoint
from angaug.training.checkpoint import diverged, resume, save_best, save_checkpoint
from angaug.training.config import Config
from angaug.training.folder import METRICS, SUMMARY, claimed
from angaug.training.hardware import DTYPES
from angaug.training.report import Report
from angaug.training.run import Run, build_run


def train(config: Config) -> None:
    """Fills the run folder, going on from its checkpoint if it has one."""
    run = build_run(config)
    with claimed(config.out, config.recipe) as folder:
        # A start that failed before its first step, say for lack of memory, binds nobody.
        logged = (folder / METRICS).exists() and (folder / METRICS).stat().st_size
        if (folder / CHECKPOINT).exists() and (logged or load_checkpoint(folder).get("step") != 0):
            resume(run, folder)
        else:
            save_checkpoint(run, folder)
        if run.step == run.steps and (folder / SUMMARY).exists():
            print(f"{folder} is finished already.")
            return
        with Report(run, folder) as report, _stop_requests() as stop:
            _take_steps(run, report, stop)
            report.finish()


def _take_steps(run: Run, report: Report, stop: list[int]) -> None:
    """A step is saved before it is recorded, so a run that goes on starts by recording."""
    config = run.config
    order = shuffled(len(run.faces), run.batch_size, config.seed, range(run.step, run.steps))
    _record(run, report)
    for batch in run.loader.batches(order, pin=run.device.type == "cuda"):
        if len(batch.indices) > 1:  # batch norm needs two
            run.unlogged.append(train_step(run, batch))
        run.step += 1
        report.advance(len(batch.indices))
        if stop or run.at_validation or run.step % (config.save_every or run.steps) == 0:
            save_checkpoint(run, report.folder)
            if stop:
                raise KeyboardInterrupt(f"at step {run.step}; --out {report.folder} continues it")
        _record(run, report)


def _record(run: Run, report: Report) -> None:
    if run.at_validation or (
        run.unlogged and (run.step == 1 or run.step % run.config.log_every == 0)
    ):
        metrics, run.unlogged = measure(run, run.unlogged), []
        if not math.isfinite(metrics.get("loss", 0.0)):
            raise diverged(run, report.folder)
        scores = validate(run) if run.at_validation else {}
        if report.is_best(scores):
            save_best(run, report.folder)
        report.log(metrics, scores)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step to end. A second one does not."""
    requests: list[int] = []

    def request(number: int, frame: object) -> None:
        if requests:
            raise KeyboardInterrupt
        requests.append(number)
        os.write(2, b"\nSaving after this step...\n")  # print may be what was interrupted

    before = {each: signal.signal(each, request) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


StepResult = Tensor  # (2 + D,): the loss, the mean cosine to the label's centre, the mean embedding


def train_step(run: Run, batch: Decoded) -> StepResult:
    """Nothing here makes the host wait for the device."""
    config, device = run.config, run.device
    seed = int(np.random.SeedSequence([config.seed, run.step]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    pixels = batch.pixels.to(device, non_blocking=True)
    images = run.augment(to_input(pixels), torch.default_generator)
    labels = torch.from_numpy(run.faces.labels[batch.indices.numpy()]).to(device, non_blocking=True)

    run.head.margin = run.margin()
    with torch.autocast(device.type, DTYPES[config.precision], enabled=config.precision != "fp32"):
        embeddings = run.backbone(images.contiguous(memory_format=torch.channels_last))
        loss = run.head(embeddings, labels, progress=(run.step + 1) / run.steps)
    with torch.no_grad():  # before the update, which moves each centre towards this very batch
        units = F.normalize(embeddings.float())
        cosine = F.cosine_similarity(units, run.head.weight[labels]).mean()
        result = torch.cat([loss[None], cosine[None], units.mean(0)])

    run.scaler.scale(loss).backward()
    run.scaler.unscale_(run.optimizer)
    torch.nn.utils.clip_grad_norm_(run.backbone.parameters(), config.clip)
    for group in run.optimizer.param_groups:
        group["lr"] = run.learning_rate()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()
    return result


@torch.no_grad()
def measure(run: Run, recent: list[StepResult]) -> dict[str, float]:
    """Means over the steps since the last call."""
    if not recent:
        return {}
    mean, head = torch.stack(recent).mean(0), run.head
    centre_cosines = head.weight @ mean[2:] / head.weight.norm(dim=1).clamp(min=1e-12)
    metrics = {
        "loss": mean[0].item(),
        "lr": run.optimizer.param_groups[0]["lr"],
        "label_cosine": mean[1].item(),
        "mean_cosine": centre_cosines.mean().item(),
    }
    if head.count and head.source != "none":
        strength, trace = head.strength * run.step / run.steps, head.covariance.trace().item()
        metrics |= {"strength": strength, "covariance_trace": trace, "spread": strength * trace}
    return metrics


def validate(run: Run) -> dict[str, float | None]:
    if run.benchmark is None or run.val_loader is None:
        return {}
    embedded = embed(run.backbone, run.val_loader, mirror=run.benchmark.mirror)
    return run.benchmark.score(*embedded).values()
