"""Brings a checkpoint of an earlier format up to the current one, in memory."""

from typing import Any

import torch.nn.functional as F

FORMAT_VERSION = 2

# The settings that format 1 lacks, at the values that its runs had in effect.
_ADDED_IN_2: dict[str, Any] = {
    "sample_rate": 1.0,
    "center_weight": 0.003,
    "ftl_penalty": 0.25,
    "ftl_pretrain": 0.6,
    "covariance_of": "residuals",
    "drop_rare": False,
    "oversample": 1,
    "passes": "mixed",
    "rare_optimizer": None,
    "rare_lr": None,
    "augment_images": "all",
    "init": None,
}


def _from_1(state: dict[str, Any]) -> dict[str, Any]:
    state = state | {"format_version": 2, "config": _ADDED_IN_2 | state["config"]}
    if "optimizer" in state:  # which best.pt does not have
        state["optimizers"] = [state.pop("optimizer")]
        state["sets"] = state["sets"] | {"init": ("none", [])}
        state["unlogged"] = [F.pad(result, (0, 8)) for result in state["unlogged"]]
        state |= {"skips": [0.0, 0.0, 0.0], "unreadable": [{}, {}]}
    return state


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    return _from_1(state) if state["format_version"] == 1 else state
