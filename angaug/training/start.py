"""`--init`: starting from a trained model, with new identities."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from angaug.data.loader import Loader
from angaug.errors import InputError
from angaug.evaluation.embedding import embedded_batches
from angaug.heads.base import Head
from angaug.models import RESNETS
from angaug.models.backbone import Backbone
from angaug.models.filtered import Filtered
from angaug.models.iresnet import IResNet
from angaug.models.loading import load_backbone, load_checkpoint
from angaug.models.mobilefacenet import MobileFaceNet


class Start(NamedTuple):
    name: str  # of the backbone
    backbone: Backbone
    covariance: Tensor | None  # if the model's run had learnt one


def read_start(path: Path) -> Start:
    if path.suffix.lower() == ".onnx":
        raise InputError(f"--init {path}: an ONNX model cannot be trained; give its checkpoint")
    backbone, head = load_backbone(path), load_checkpoint(path).get("head", {})
    if isinstance(backbone, Filtered):
        backbone = backbone.encoder
    name = "mobilefacenet" if isinstance(backbone, MobileFaceNet) else "small"
    if isinstance(backbone, IResNet):
        name = {blocks: name for name, blocks in RESNETS.items()}.get(backbone.blocks, "")
        if not name:
            raise InputError(f"--init {path}: no --backbone has stages of {backbone.blocks} blocks")
    learnt = "covariance" in head and head["start_share"] < 0.05
    return Start(name, backbone, head["covariance"] if learnt else None)


@torch.no_grad()
def start_centres(head: Head, backbone: Backbone, loader: Loader, labels: Tensor) -> None:
    """Turns each centre to its identity's mean embedding. Its length, which sets how fast it
    learns, stays. A rank reads only the images of its own classes."""
    sums, own = torch.zeros_like(head.weight), head.holds(labels).nonzero()[:, 0]
    for indices, views in embedded_batches(backbone, loader, own.numpy()):
        classes = (labels[indices] - head.first_class).to(sums.device)
        sums.index_add_(0, classes, F.normalize(views.sum(0)))
    lengths = sums.norm(dim=1, keepdim=True)  # 0 if every image is unreadable
    sums *= head.weight.norm(dim=1, keepdim=True) / lengths.clamp(min=1e-12)
    head.weight.mul_(lengths == 0).add_(sums)
