"""The training loop."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from angaug.data.images import to_input
from angaug.data.loader import Decoded, shuffled
from angaug.evaluation.embedding import embed
from angaug.training.checkpoint import diverged, save_checkpoint
from angaug.training.config import Config
from angaug.training.hardware import DTYPES
from angaug.training.report import Report
from angaug.training.run import Run, build_run


def train(config: Config) -> dict[str, Any]:
    """Trains, fills the run folder and returns what summary.json holds."""
    run = build_run(config)
    order = shuffled(len(run.faces), run.batch_size, config.seed, range(run.steps))
    val_every = math.ceil(config.val_every * run.steps_per_epoch)
    recent: list[StepResult] = []
    with Report(run) as report:
        if config.val_untrained:
            report.log({}, validate(run))
        for batch in run.loader.batches(order, pin=run.device.type == "cuda"):
            if len(batch.indices) > 1:  # batch norm needs two
                recent.append(train_step(run, batch))
            run.step += 1
            report.advance(len(batch.indices))

            milestone = run.step % val_every == 0 or run.step == run.steps
            if milestone or run.step == 1 or run.step % config.log_every == 0:
                metrics, recent = measure(run, recent), []
                if not math.isfinite(metrics.get("loss", 0.0)):
                    raise diverged(run, report.folder)
                if milestone:
                    save_checkpoint(run, report.folder)
                report.log(metrics, validate(run) if milestone else {})
        return report.finish()


StepResult = Tensor  # (2 + D,): the loss, the mean cosine to the label's centre, the mean embedding


def train_step(run: Run, batch: Decoded) -> StepResult:
    """Nothing here makes the host wait for the device."""
    config, device = run.config, run.device
    seed = int(np.random.SeedSequence([config.seed, run.step]).generate_state(1)[0])
    pixels = batch.pixels.to(device, non_blocking=True)
    images = run.augment(to_input(pixels), torch.Generator().manual_seed(seed))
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
