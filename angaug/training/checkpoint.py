"""checkpoint.pt: tensors and plain values only, so that loading it runs no code."""

from pathlib import Path

import torch

from angaug.errors import TrainingError
from angaug.files import replacing
from angaug.models.loading import CHECKPOINT, FORMAT_VERSION
from angaug.training.run import Run


def save_checkpoint(run: Run, folder: Path) -> None:
    backbone, head = run.backbone.state_dict(), run.head.state_dict()
    if not all(tensor.isfinite().all() for tensor in (*backbone.values(), *head.values())):
        raise diverged(run, folder)
    state = {
        "format_version": FORMAT_VERSION,
        "config": run.config.as_dict(),
        "identities": list(run.faces.identities),
        "step": run.step,
        "backbone": backbone,
        "head": head,
        "optimizer": run.optimizer.state_dict(),
        "scaler": run.scaler.state_dict(),
    }
    try:
        with replacing(folder / CHECKPOINT) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError
        reason: BaseException = error
        while reason.__context__ and not isinstance(reason, OSError):
            reason = reason.__context__
        raise TrainingError(f"{folder / CHECKPOINT} could not be replaced: {reason}") from None


def diverged(run: Run, folder: Path) -> TrainingError:
    kept = (
        f"{folder / CHECKPOINT} is the last good checkpoint"
        if (folder / CHECKPOINT).exists()
        else ""
    )
    return TrainingError(
        f"training diverged: by step {run.step} the loss or the weights are not finite. "
        f"Lower --lr, or use --precision fp32. {kept}".strip()
    )
