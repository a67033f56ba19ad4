"""Training under torchrun."""

import gc
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from angaug import distributed
from angaug.errors import InputError, TrainingError
from angaug.training import hardware

_PATIENCE = timedelta(minutes=30)  # the others wait while rank 0 scores, or writes a checkpoint


@contextmanager
def joined(device_name: str) -> Iterator[None]:
    """Joins the other ranks, if torchrun started any."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    device = hardware.pick_device(device_name)
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"WORLD_SIZE is set, but the ranks could not meet: {error}") from None
    try:
        yield
        dist.barrier()
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo/" in str(error)):
            raise
        raise TrainingError(
            f"rank {distributed.rank()} stops, as another rank did. Repeat the command to go on "
            "from the last checkpoint"
        ) from None
    # DDP must let go of the group first. If it were the last to, it would wait for gloo's threads
    # while holding the GIL that they need.
    gc.collect()
    dist.destroy_process_group()  # not after an error, when it would wait for the missing rank


def suggest_torchrun(device_name: str, device: torch.device) -> None:
    cards = torch.cuda.device_count() if device.type == "cuda" else 0
    if cards > 1 and distributed.ranks() == 1 and ":" not in device_name:
        script = sys.argv[:1] if sys.argv[0].endswith("train.py") else ["-m", "angaug"]
        line = shlex.join(["torchrun", "--nproc-per-node", str(cards), *script, *sys.argv[1:]])
        print(f"This run uses one of {cards} cards. To use them all:\n  {line}")
