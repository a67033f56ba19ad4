"""Saving a run and going on from it. Files hold only tensors and plain values."""

import copy
from pathlib import Path
from typing import Any

import torch

from angaug.errors import InputError, TrainingError
from angaug.files import replacing
from angaug.models.loading import CHECKPOINT, FORMAT_VERSION, load_checkpoint
from angaug.training.folder import BEST
from angaug.training.run import Run

# These may differ when a run goes on. The sets are compared by their content and not their place,
# and the length of the run in steps.
_FREE = {
    *("data", "image_root", "val", "val_pairs", "detector", "out", "recipe", "epochs"),
    *("device", "backend", "workers", "log_every", "val_every", "val_untrained", "save_every"),
}


def _model(run: Run) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "config": run.config.as_dict(),
        "identities": list(run.faces.identities),
        "step": run.step,
        "backbone": run.backbone.state_dict(),
        "head": run.head.state_dict(),
    }


def _write(state: dict[str, Any], path: Path) -> None:
    try:
        with replacing(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError
        reason: BaseException = error
        while reason.__context__ and not isinstance(reason, OSError):
            reason = reason.__context__
        raise TrainingError(f"{path} could not be replaced: {reason}") from None


def save_best(run: Run, folder: Path) -> None:
    _write(_model(run), folder / BEST)


def save_checkpoint(run: Run, folder: Path) -> None:
    """Data order, augmentation and dropout are functions of the step, so they need no state."""
    state = _model(run)
    tensors = *state["backbone"].values(), *state["head"].values(), *run.unlogged
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise diverged(run, folder)
    state |= {"optimizer": run.optimizer.state_dict(), "scaler": run.scaler.state_dict()}
    _write(state | {"sets": run.fingerprints, "unlogged": run.unlogged}, folder / CHECKPOINT)


def resume(run: Run, folder: Path) -> None:
    state = load_checkpoint(folder)
    if "sets" not in state:
        raise InputError(f"{folder / CHECKPOINT} is a model, not a run; give another --out")
    differences = [
        f"--{name.replace('_', '-')} was {state['config'].get(name)} and is now {value}"
        for name, value in run.config.as_dict().items()
        if name not in _FREE and state["config"].get(name) != value
    ]
    differences += [
        f"--{name} was {state['config'][name]} and is now another set"
        for name, fingerprint in run.fingerprints.items()
        if not _same_set(state["sets"][name], fingerprint)
    ]
    if differences:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(differences)}. Repeat its command to "
            "continue it, or give another --out"
        )
    run.backbone.load_state_dict(state["backbone"])
    run.head.load_state_dict(state["head"])
    # Copied, or the optimiser would keep the file mapped, and its space taken, for the whole run.
    run.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    run.scaler.load_state_dict(state["scaler"])
    run.step = state["step"]
    run.unlogged = [each.to(run.device, copy=True) for each in state["unlogged"]]


def _same_set(old: tuple[str, list[float]], new: tuple[str, list[float]]) -> bool:
    """Brightness may differ a little, so that a newer image decoder does not strand a run."""
    alike = all(abs(a - b) < 0.5 for a, b in zip(old[1], new[1], strict=False))
    return old[0] == new[0] and alike


def diverged(run: Run, folder: Path) -> TrainingError:
    return TrainingError(
        f"training diverged: by step {run.step} the loss or the weights are not finite. Lower "
        f"--lr, or use --precision fp32. {folder / CHECKPOINT} is the last good checkpoint"
    )
