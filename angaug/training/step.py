"""One step of training. On one card nothing here makes the host wait for the device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from angaug import distributed
from angaug.data.images import to_input
from angaug.data.loader import Decoded
from angaug.evaluation.embedding import embedded_batches
from angaug.heads.augmented import AugmentedMarginHead
from angaug.heads.base import Rows
from angaug.ops import checks
from angaug.training import metrics
from angaug.training.hardware import DTYPES
from angaug.training.optimizers import step_unless
from angaug.training.run import Run


def train_step(run: Run, batch: Decoded) -> metrics.StepResult | None:
    """`batch` is this rank's share. The result is None if no rank could read an image."""
    head = run.head
    learns = head.begin_step(run.step, run.steps, partial(_survey, run))
    (sizes,) = distributed.numbers([len(batch.indices)], run.device)
    if not any(sizes):
        return None
    if isinstance(head, AugmentedMarginHead):
        head.margin = run.margin()
    labels = torch.from_numpy(run.faces.labels[batch.indices.numpy()])
    checks.label_range(labels, len(run.faces.identities))  # or a GPU's NaN would only be skipped

    statistics = [each for each in run.backbone.buffers() if each.is_floating_point()]
    before, tallies = torch.cat(statistics), []
    pieces = min(run.config.accumulate, max(sizes))
    for piece in range(pieces):
        shares = [distributed.share(size, piece, pieces) for size in sizes]
        own = slice(shares[distributed.rank()].start, shares[distributed.rank()].stop)
        seed = _reseed(run, piece)
        images = _images(run, batch.pixels[own], batch.indices[own])
        last = piece == pieces - 1
        with nullcontext() if last else getattr(run.network, "no_sync", nullcontext)():
            rows, losses = _forward(run, images, labels[own], list(map(len, shares)), seed, learns)
            # Before the update, which moves each centre towards this very batch.
            tallies.append(metrics.tally(run, rows, losses))
            run.scaler.scale(losses.sum() / sum(sizes)).backward()

    result = metrics.step_result(tallies)
    skipped = _update(run, loss=result[0])
    after = distributed.total(torch.cat(statistics)) / distributed.ranks()
    kept = torch.where(skipped | ~after.isfinite().all(), before, after)
    torch._foreach_copy_(statistics, kept.split([len(each) for each in statistics]))
    return result


def _reseed(run: Run, piece: int) -> int:
    """Augmentation and dropout differ between ranks. Returns a seed that is the same on all."""
    sequence = np.random.SeedSequence([run.config.seed, run.step, piece])
    own, shared = sequence.generate_state(distributed.ranks() + 1)[[distributed.rank(), -1]]
    torch.default_generator.manual_seed(int(own))
    if run.device.type != "cpu":
        torch.get_device_module(run.device).manual_seed(int(own))
    return int(shared)


def _images(run: Run, pixels: Tensor, indices: Tensor) -> Tensor:
    plain = to_input(pixels.to(run.device, non_blocking=True))
    images = run.augment(plain, torch.default_generator) if len(plain) else plain
    if run.config.augment_images == "normal":
        rare = torch.from_numpy(run.order.rare[indices.numpy()]).to(run.device, non_blocking=True)
        images = plain.where(rare[:, None, None, None], images)
    return images.contiguous(memory_format=torch.channels_last)


def _forward(
    run: Run, images: Tensor, labels: Tensor, sizes: list[int], seed: int, learns: bool
) -> tuple[Rows, Tensor]:
    def thumbnails(side: int) -> Tensor:
        return distributed.gather(F.adaptive_avg_pool2d(images, side), sizes)

    precision = run.config.precision
    with torch.autocast(run.device.type, DTYPES[precision], enabled=precision != "fp32"):
        # Batch norm needs two images, and with fewer it uses its running statistics.
        with _mode(run, training=learns and len(images) > 1), torch.set_grad_enabled(learns):
            embeddings = (run.network if learns else run.backbone)(images).float()
        rows = Rows(
            distributed.gather(embeddings, sizes),
            distributed.gather(labels.to(run.device, non_blocking=True), sizes),
            run.order.progress(run.step, run.steps),
            seed,
            thumbnails,
        )
        return rows, run.head.losses(rows)


@contextmanager
def _mode(run: Run, training: bool) -> Iterator[None]:
    if not training:
        run.backbone.eval()
    yield
    if not training:
        run.backbone.train()


def _update(run: Run, loss: Tensor) -> Tensor:
    """Returns whether the step was skipped, on which all ranks agree."""
    optimizer, lr = run.optimizer_at(run.step)
    of_backbone, of_head = (
        [each.grad for each in part.parameters() if each.grad is not None]
        for part in (run.backbone, run.head)
    )
    head_norm = get_total_norm([each._values() if each.is_sparse else each for each in of_head])
    spoilt = distributed.total(0 * (loss + head_norm))  # 0 or NaN
    # DDP has made this gradient the same on all ranks, so their loss scales stay the same too.
    (of_backbone or of_head)[-1].add_(spoilt)
    run.scaler.unscale_(optimizer)
    skipped = ~(spoilt + clip_grad_norm_(run.backbone.parameters(), run.config.clip)).isfinite()
    for group in optimizer.param_groups:
        group["lr"] = lr
    step_unless(optimizer, skipped)
    run.scaler.update()
    optimizer.zero_grad()
    run.skips.add(skipped, loss)
    return skipped


def _survey(run: Run) -> Iterator[tuple[Tensor, Tensor]]:
    labels = torch.from_numpy(run.faces.labels)
    for indices, views in embedded_batches(run.backbone, run.loader, np.arange(len(labels))):
        yield views.flatten(0, 1), labels[indices].repeat(len(views)).to(run.device)
