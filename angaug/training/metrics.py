"""What a run measures of itself. Every rank takes part, and gets the same figures."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from angaug import distributed
from angaug.evaluation.embedding import embed
from angaug.heads.base import Head, Rows
from angaug.models.filtered import Filtered
from angaug.training.run import Run

# The means of the loss, of the cosine to the label's centre and of the unit embedding. Then, for
# normal and for rare rows: their number, their summed loss, how many were judged, and were right.
StepResult = Tensor  # (2 + D + 8,)
_CLASSES_AT_ONCE = 2**14


def _over_classes(head: Head, tensor: Tensor) -> Tensor:
    return distributed.total(tensor) if head.sharded else tensor


@torch.no_grad()
def tally(run: Run, rows: Rows, losses: Tensor) -> Tensor:
    """As a `StepResult`, with sums for means. Accuracy costs a pass over the classes, so it is
    judged only in a step that is logged."""
    head, labels = run.head, rows.labels
    embeddings = rows.embeddings if head.filter is None else head.filter(rows.embeddings)
    units, held = F.normalize(embeddings), head.holds(labels)
    centres = head.weight[(labels - head.first_class).where(held, 0)]
    cosine = _over_classes(head, (F.cosine_similarity(units, centres) * held).sum())
    ones, judged = torch.ones_like(losses), run.logs(run.step + 1)
    right = _predictions(head, embeddings) == labels if judged else 0 * ones
    rare, counted = run.rare_classes[labels], torch.stack([ones, losses, judged * ones, right])
    kinds = torch.cat([counted.where(kind, 0).sum(1) for kind in (~rare, rare)])
    return torch.cat([losses.sum()[None], cosine[None], units.sum(0), kinds])


def _predictions(head: Head, embeddings: Tensor) -> Tensor:
    firsts = range(0, len(head.weight), _CLASSES_AT_ONCE)
    found = [head.scores(embeddings, slice(at, at + _CLASSES_AT_ONCE)).max(1) for at in firsts]
    best, chunk = torch.stack([each.values for each in found]).max(0)
    within = torch.stack([each.indices for each in found]).gather(0, chunk[None])[0]
    classes = head.first_class + chunk * _CLASSES_AT_ONCE + within
    if head.sharded:
        return distributed.largest(classes.where(best == distributed.largest(best.clone()), -1))
    return classes


def step_result(tallies: list[Tensor]) -> StepResult:
    sums = torch.stack(tallies).sum(0)
    sums[:-8] /= sums[-8] + sums[-4]
    return sums


@torch.no_grad()
def measure(run: Run, recent: list[StepResult]) -> dict[str, float]:
    """Means over the steps since the last call, but for those whose loss was not finite."""
    finite = torch.stack(recent)[:, 0].isfinite().tolist() if recent else []
    results = list(itertools.compress(recent, finite))
    skipped = {"skipped": run.skips.count} if run.skips.count else {}
    if not results:
        return dict(skipped)
    mean, head = torch.stack(results).mean(0), run.head
    cosines = head.weight @ mean[2:-8] / head.weight.norm(dim=1).clamp(min=1e-12)
    metrics = {
        "loss": mean[0].item(),
        "lr": run.optimizer_at(run.step - 1)[1],
        "label_cosine": mean[1].item(),
        "mean_cosine": _over_classes(head, cosines.sum()).item() / len(run.faces.identities),
    }
    for kind, sums in zip(("normal", "rare"), mean[-8:].view(2, 4).tolist(), strict=True):
        rows, loss, judged, right = sums
        metrics |= {f"{kind}_loss": loss / rows} if rows else {}
        metrics |= {f"{kind}_accuracy": right / judged} if judged else {}
    return metrics | head.metrics(run.order.progress(run.step - 1, run.steps)) | skipped


def validate(run: Run) -> dict[str, float | None]:
    """The ranks share the images, and rank 0 scores them."""
    if run.benchmark is None or run.val_loader is None:
        return {}
    model = run.backbone if run.head.filter is None else Filtered(run.backbone, run.head.filter)
    own = distributed.share(len(run.val_loader.images), distributed.rank(), distributed.ranks())
    parts = embed(model, run.val_loader, np.array(own, np.int64), mirror=run.benchmark.mirror)
    vectors, readable = (
        distributed.gather_on_first(torch.from_numpy(each), len(run.val_loader.images), run.device)
        for each in parts
    )
    if vectors is None or readable is None:
        return distributed.from_first({})
    return distributed.from_first(run.benchmark.score(vectors.numpy(), readable.numpy()).values())
