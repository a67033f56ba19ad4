"""The optimisers, and their learning rates."""

import math
from typing import cast

import torch
from torch.optim import Optimizer

from angaug.errors import require
from angaug.training.config import Config

_DROPS = {"drops": (5 / 8, 7 / 8), "paper": (10 / 30, 20 / 30, 28 / 30)}


def default_lr(name: str, batch_size: int, config: Config) -> float:
    """Linear scaling suits SGD, and the square root AdamW. The others have their own default."""
    ratio = batch_size / 512
    lr = {"sgd": 0.1 * ratio, "adamw": 0.02 * ratio**0.5}.get(name, 1e-3)
    if config.recipe == "paper" and name in ("sgd", "ranger"):
        lr = 0.1
    return lr / 10 if config.init else lr


def lr_factor(config: Config, step: int, steps: int) -> float:
    progress, rise = step / steps, min(1.0, (step + 1) / max(1.0, config.warmup * steps))
    if config.schedule == "cosine":
        return rise * (1 + math.cos(math.pi * progress)) / 2
    return rise * 0.1 ** sum(progress >= drop for drop in _DROPS[config.schedule])


def build_optimizer(name: str, parameters: list[torch.nn.Parameter], decay: float) -> Optimizer:
    if name == "ranger":
        library = require("pytorch_optimizer", "ranger", "Ranger")
        # Plain RAdam and Lookahead. By the library's default, the first five steps go uphill.
        options = {"degenerated_to_sgd": True, "use_gc": False}
        return cast(Optimizer, library.Ranger(parameters, weight_decay=decay, **options))
    if name != "sgd":
        kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
        return kind(parameters, weight_decay=decay, fused=True)
    sgd = torch.optim.SGD(parameters, momentum=0.9, weight_decay=decay, fused=True)
    # Fused SGD leaves its momentum uninitialised if the first step is skipped, as is usual in fp16.
    for parameter in parameters:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def step_unless(optimizer: Optimizer, skip: torch.Tensor) -> None:
    """A fused optimiser reads the flag on the device, as it does for `GradScaler`."""
    if optimizer.defaults.get("fused"):
        vars(optimizer)["found_inf"] = skip.float()
        optimizer.step()
    elif not skip:
        optimizer.step()
