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
from angaug.models.filtered import Filter, Filtered
from angaug.models.iresnet import IResNet
from angaug.models.migration import FORMAT_VERSION, migrated
from angaug.models.mobilefacenet import MobileFaceNet
from angaug.models.onnx import OnnxBackbone

CHECKPOINT = "checkpoint.pt"


def locate(run: Path) -> Path:
    path = run / CHECKPOINT if run.is_dir() else run
    if not path.is_file():
        raise InputError(f"{path} does not exist; give a run folder, a checkpoint or an ONNX file")
    return path


def load_checkpoint(run: Path) -> dict[str, Any]:
    """`run` is a run folder or a file."""
    path = locate(run)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle can raise nearly anything
        state = None
    if not isinstance(state, dict):
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values")
    if "format_version" not in state:
        return state
    if state["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {state['format_version']}, and this angaug reads up to "
            f"{FORMAT_VERSION}; upgrade angaug"
        )
    try:
        return migrated(state)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a whole angaug checkpoint ({error!r})") from None


def load_backbone(run: Path) -> Backbone:
    path = locate(run)
    if path.suffix.lower() == ".onnx":
        return OnnxBackbone(path.read_bytes(), path)
    state = load_checkpoint(path)
    try:
        with torch.device("meta"):  # no time goes into random weights, nor memory into a wrong size
            if "format_version" in state:
                config, weights = state["config"], state["backbone"]
                backbone = BACKBONES[config["backbone"]](config["dim"], config["dropout"])
                if own := {k: v for k, v in state["head"].items() if k.startswith("filter.")}:
                    backbone = Filtered(backbone, Filter(backbone.dim))
                    weights = own | {f"encoder.{k}": v for k, v in weights.items()}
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
