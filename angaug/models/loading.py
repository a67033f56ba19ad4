"""Opens a model: an angaug run, an arcface_torch checkpoint or an ONNX file. None is executed."""

import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from angaug.errors import InputError
from angaug.models import BACKBONES
from angaug.models.backbone import Backbone
from angaug.models.iresnet import IResNet
from angaug.models.mobilefacenet import MobileFaceNet
from angaug.models.onnx import OnnxBackbone

CHECKPOINT = "checkpoint.pt"
FORMAT_VERSION = 1


def _locate(run: Path) -> Path:
    path = run / CHECKPOINT if run.is_dir() else run
    if not path.is_file():
        raise InputError(f"{path} does not exist; give a run folder, a checkpoint or an ONNX file")
    return path


def load_checkpoint(run: Path) -> dict[str, Any]:
    """`run` is a run folder or a file."""
    path = _locate(run)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle can raise nearly anything
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values")
    if state.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {state['format_version']}, and this angaug reads "
            f"{FORMAT_VERSION}; upgrade angaug"
        )
    return state


def load_backbone(run: Path) -> Backbone:
    path = _locate(run)
    if path.suffix.lower() == ".onnx":
        return OnnxBackbone(path.read_bytes(), path)
    state = load_checkpoint(path)
    try:
        with torch.device("meta"):  # no time goes into random weights, nor memory into a wrong size
            if "format_version" in state:
                config, weights = state["config"], state["backbone"]
                backbone = BACKBONES[config["backbone"]](config["dim"], config["dropout"])
            else:
                weights = state.get("state_dict_backbone", state)
                weights = {re.sub(r"^(module|_orig_mod)\.", "", k): v for k, v in weights.items()}
                backbone = _arcface_torch(weights)
        backbone.load_state_dict({k: v.clone() for k, v in weights.items()}, assign=True)
    except (KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise InputError(
            f"{path} is neither an angaug checkpoint nor arcface_torch's ResNet or MobileFaceNet "
            f"({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        ) from None
    return backbone.float().eval()


def _arcface_torch(weights: dict[str, Any]) -> Backbone:
    if "conv_sep.layers.0.weight" in weights:
        return MobileFaceNet(len(weights["features.layers.2.weight"]), 0.0)
    blocks = Counter(
        key[:6] for key in weights if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", key)
    )
    first, second, third, fourth = (blocks[f"layer{stage}"] for stage in "1234")
    return IResNet((first, second, third, fourth), len(weights["fc.weight"]), 0.0)
