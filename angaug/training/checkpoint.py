"""Saving a run and going on from it. Files hold only tensors and plain values.

A checkpoint does not depend on the number of ranks: rank 0 joins the classes' shards to write it,
and divides them again when it reads. Every rank calls these functions.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from angaug import distributed
from angaug.errors import InputError, TrainingError
from angaug.files import replacing
from angaug.models.loading import CHECKPOINT, load_checkpoint
from angaug.models.migration import FORMAT_VERSION
from angaug.training.config import FREE
from angaug.training.folder import BEST, METRICS
from angaug.training.run import Fingerprint, Run

State = dict[str, Any]


def _model(run: Run) -> State:
    return {
        "format_version": FORMAT_VERSION,
        "config": run.config.as_dict(),
        "identities": list(run.faces.identities),
        "step": run.step,
        "backbone": run.backbone.state_dict(),
        "head": run.head.model_state(),
    }


def _with_class_rows(run: Run, state: State, change: Callable[[Tensor], Tensor | None]) -> State:
    """Changes the tensors that have a row for each class: the weight and its optimisers' state."""
    if not run.head.sharded:
        return state
    state = state | {"head": state["head"] | {"weight": change(state["head"]["weight"])}}
    if "optimizers" in state:
        at = [each is run.head.weight for each in run.optimizers[0].param_groups[0]["params"]]
        state["optimizers"] = [
            each | {"state": dict(each["state"])} for each in state["optimizers"]
        ]
        for of_parameters in (each["state"] for each in state["optimizers"]):
            if own := of_parameters.get(at.index(True)):
                rows = {key: change(own[key]) for key in sorted(own) if own[key].dim() == 2}
                of_parameters[at.index(True)] = own | rows
    return state


def _write(run: Run, state: State, path: Path) -> None:
    join = partial(distributed.gather_on_first, size=len(run.faces.identities), device=run.device)
    state = _with_class_rows(run, state, join)
    if distributed.rank():
        return
    try:
        with replacing(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError
        reason: BaseException = error
        while reason.__context__ and not isinstance(reason, OSError):
            reason = reason.__context__
        raise TrainingError(f"{path} could not be replaced: {reason}") from None


def save_best(run: Run, folder: Path) -> None:
    _write(run, _model(run), folder / BEST)


def save_checkpoint(run: Run, folder: Path) -> None:
    """Data order, augmentation and dropout are functions of the step, so they need no state."""
    state = _model(run)
    tensors = *state["backbone"].values(), *state["head"].values()
    extremes = [torch.stack(each.aminmax()).float() for each in tensors if each.numel()]
    if run.skips.hopeless or not distributed.total(0 * torch.cat(extremes).sum()).isfinite():
        raise diverged(run, folder)
    for loader in run.loaders:
        for theirs in distributed.from_each(loader.unreadable):
            loader.unreadable |= theirs
    state |= {
        "optimizers": [each.state_dict() for each in run.optimizers],
        "scaler": run.scaler.state_dict(),
        "skips": run.skips.state.tolist(),
        "sets": run.fingerprints,
        "unlogged": run.unlogged,
        "unreadable": [each.unreadable for each in run.loaders],
    }
    _write(run, state, folder / CHECKPOINT)


def _stored(folder: Path | None) -> State | None:
    """A start that failed before its first step, say for lack of memory, binds nobody."""
    if folder is None or not (folder / CHECKPOINT).exists():
        return None
    state = load_checkpoint(folder)
    if "sets" not in state:
        raise InputError(f"{folder / CHECKPOINT} is a model, not a run; give another --out")
    logged = (folder / METRICS).exists() and (folder / METRICS).stat().st_size
    return state if logged or state["step"] else None


def stored_batch_size(folder: Path | None) -> int | None:
    state = _stored(folder)
    return int(state["config"]["batch_size"]) if state else None


def resume(run: Run, folder: Path) -> bool:
    """Returns whether there was a run to go on with."""
    stored = None if distributed.rank() else _stored(folder)
    if stored:
        _check_same_run(run, stored, folder)
    if not distributed.from_first(stored is not None):
        return False
    if stored:
        for rank in range(1, distributed.ranks()):
            distributed.send(_part_for(run, stored, rank), rank)
    state = _part_for(run, stored, 0) if stored else distributed.receive(0)

    run.backbone.load_state_dict(state["backbone"])
    run.head.load_state_dict(run.head.state_dict() | state["head"])
    for optimizer, saved in zip(run.optimizers, state["optimizers"], strict=True):
        optimizer.state.clear()
        optimizer.load_state_dict(saved)
        for of_parameter in optimizer.state.values():  # or they would keep the old file's space
            of_parameter |= {key: value.clone() for key, value in of_parameter.items()}
    run.scaler.load_state_dict(state["scaler"])
    run.skips.state.copy_(torch.tensor(state["skips"]))
    run.step = state["step"]
    run.unlogged = [each.to(run.device, copy=True) for each in state["unlogged"]]
    for loader, unreadable in zip(run.loaders, state["unreadable"], strict=False):
        loader.unreadable |= unreadable
    return True


def _part_for(run: Run, state: State, rank: int) -> State:
    own = distributed.share(len(run.faces.identities), rank, distributed.ranks())

    def cut(whole: Tensor) -> Tensor:
        rows = whole[own.start : own.stop]
        return rows.clone() if rank else rows  # a view would be sent with all that it views

    return _with_class_rows(run, state | {"identities": None}, cut)


def _check_same_run(run: Run, state: State, folder: Path) -> None:
    differences = [
        f"--{name.replace('_', '-')} was {state['config'].get(name)} and is now {value}"
        for name, value in run.config.as_dict().items()
        if name not in FREE and state["config"].get(name) != value
    ]
    differences += [
        f"--{name} was {state['config'][name]} and is now another "
        + ("model" if name == "init" else "set")
        for name in other_sets(state["sets"], run)
    ]
    if differences:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(differences)}. Repeat its command to "
            "continue it, or give another --out"
        )


def other_sets(theirs: dict[str, Fingerprint], run: Run) -> list[str]:
    """Brightness may differ a little, so that a newer image decoder does not strand a run."""
    return [
        name
        for name, (text, numbers) in run.fingerprints.items()
        if text != theirs[name][0]
        or any(abs(a - b) >= 0.5 for a, b in zip(numbers, theirs[name][1], strict=False))
    ]


def diverged(run: Run, folder: Path) -> TrainingError:
    return TrainingError(
        f"training diverged: by step {run.step}, {run.skips.count} steps were skipped because the "
        f"loss or its gradient was not finite. Lower --lr, or use --precision fp32. "
        f"{folder / CHECKPOINT} is the last good checkpoint"
    )
