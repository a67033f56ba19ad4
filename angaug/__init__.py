"""Implicit feature augmentation under an angular margin, for long-tailed face recognition."""

from angaug.heads.augmented import AugmentedMarginHead
from angaug.ops.functional import margin_logits, margin_loss
from angaug.ops.selection import BackendUnavailable
from angaug.ops.values import Gaussian, Margin

__all__ = [
    "AugmentedMarginHead",
    "BackendUnavailable",
    "Gaussian",
    "Margin",
    "margin_logits",
    "margin_loss",
]
