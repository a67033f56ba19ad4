"""Implicit feature augmentation under an angular margin, for long-tailed face recognition."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from angaug.evaluation.embedding import Embedder

# The command line's help must not wait for torch, so without it these load on first use.
if TYPE_CHECKING or "torch" in sys.modules:
    from angaug.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "AugmentedMarginHead",
    "BackendUnavailable",
    "Gaussian",
    "Margin",
    "ShardedMarginHead",
    "load",
    "margin_logits",
    "margin_loss",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'angaug' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("angaug.api"), name))


def load(run: str | os.PathLike[str], device: "str | torch.device" = "cpu") -> "Embedder":
    """An embedder from a run folder, an angaug or arcface_torch checkpoint, or an ONNX file."""
    from angaug.evaluation.embedding import Embedder  # with OpenCV, which the ops do not need

    return Embedder(run, device)
