"""checkpoint.pt: tensors and plain values only, so that loading it runs no code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from angaug.errors import InputError, TrainingError
from angaug.files import replacing
from angaug.models import BACKBONES
from angaug.models.backbone import Backbone
from angaug.training.run import Run

NAME = "checkpoint.pt"
FORMAT_VERSION = 1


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
    with replacing(folder / NAME) as file:
        torch.save(state, file)


def diverged(run: Run, folder: Path) -> TrainingError:
    kept = f"{folder / NAME} is the last good checkpoint" if (folder / NAME).exists() else ""
    return TrainingError(
        f"training diverged: by step {run.step} the loss or the weights are not finite. "
        f"Lower --lr, or use --precision fp32. {kept}".strip()
    )


def locate(run: Path) -> Path:
    """`run` is a run folder or a checkpoint file."""
    return run / NAME if run.is_dir() else run


def load_checkpoint(run: Path) -> dict[str, Any]:
    path = locate(run)
    if not path.is_file():
        raise InputError(f"{path} does not exist; give a run folder, or its {NAME}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        state = None
    if not isinstance(state, dict) or "format_version" not in state:
        raise InputError(f"{path} is damaged, or is not an angaug checkpoint")
    if state["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {state['format_version']}, and this angaug reads "
            f"{FORMAT_VERSION}; upgrade angaug"
        )
    return state


def load_backbone(run: Path, device: torch.device) -> Backbone:
    state = load_checkpoint(run)
    try:
        config = state["config"]
        backbone = BACKBONES[config["backbone"]](config["dim"], config["dropout"])
        backbone.load_state_dict(state["backbone"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{locate(run)} does not hold a whole backbone: {error}") from None
    return backbone.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
