"""Implicit feature augmentation under an angular margin, for long-tailed face recognition."""

import os
from typing import TYPE_CHECKING

import torch

from angaug.heads.augmented import AugmentedMarginHead
from angaug.ops.functional import margin_logits, margin_loss
from angaug.ops.selection import BackendUnavailable
from angaug.ops.values import Gaussian, Margin

if TYPE_CHECKING:
    from angaug.evaluation.embedding import Embedder

__all__ = [
    "AugmentedMarginHead",
    "BackendUnavailable",
    "Gaussian",
    "Margin",
    "load",
    "margin_logits",
    "margin_loss",
]


def load(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Embedder":
    """An embedder from a run folder, an angaug or arcface_torch checkpoint, or an ONNX file."""
    from angaug.evaluation.embedding import Embedder  # with OpenCV, which the ops do not need

    return Embedder(run, device)
