"""ONNX models under InsightFace's conventions: writing ours, and running anyone's.

The input is (batch, 3, 112, 112) RGB in [-1, 1], and the one output is the raw embedding.
"""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor

from angaug.data.images import SIDE
from angaug.errors import InputError, require
from angaug.files import replacing
from angaug.models.backbone import Backbone

TOLERANCE = 1e-4


class OnnxBackbone(Backbone):
    def __init__(self, content: bytes, name: Path) -> None:
        onnx, runtime = (require(each, "onnx", "An ONNX model") for each in ("onnx", "onnxruntime"))
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        providers = runtime.get_available_providers()
        providers = [f"{kind}ExecutionProvider" for kind in ("CUDA", "CPU")
                     if f"{kind}ExecutionProvider" in providers]  # fmt: skip
        try:
            nodes = [node.name for node in onnx.load_from_string(content).graph.node[:8]]
            session = runtime.InferenceSession(content, options, providers)
            (entry,) = session.get_inputs()
            (probe,) = session.run(None, {entry.name: torch.zeros(1, 3, SIDE, SIDE).numpy()})
            _, dim = probe.shape
        except Exception as error:  # onnxruntime's errors share no other base
            raise InputError(
                f"{name} is not an ONNX model from (batch, 3, {SIDE}, {SIDE}) images to "
                f"embeddings: {' '.join(str(error).split())[:200]}"
            ) from None
        super().__init__(dim)
        self.session, self.input_name, self.one_at_a_time = session, entry.name, entry.shape[0] == 1
        # Models converted from MXNet scale the pixels themselves. InsightFace tells by these names.
        self.takes_bytes = all(
            any(node.startswith(starts) for node in nodes)
            for starts in (("Sub", "_minus"), ("Mul", "_mul", "Div"))
        )

    def forward(self, images: Tensor) -> Tensor:
        images = (images * 127.5 + 127.5 if self.takes_bytes else images).cpu().contiguous()
        parts = images.split(1) if self.one_at_a_time else [images]
        outputs = [self.session.run(None, {self.input_name: part.numpy()})[0] for part in parts]
        return torch.cat(list(map(torch.from_numpy, outputs)))


def export(backbone: Backbone, path: Path) -> float:
    """Writes the model only if onnxruntime agrees with PyTorch. Returns their relative distance."""
    require("onnxscript", "onnx", "Exporting")
    images = torch.rand(5, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        exact = backbone.eval()(images).double()
    if not exact.isfinite().all():
        raise InputError(f"{path} was not written: the model gives embeddings that are not finite")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            backbone,
            (images,),
            input_names=["data"],
            output_names=["embedding"],
            dynamic_shapes=({0: "batch"},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    content = model.SerializeToString()

    exported = OnnxBackbone(content, path)
    errors = [(exported(images[:n]) - exact[:n]).norm() / exact[:n].norm() for n in (1, 5)]
    error = float(torch.stack(errors).max())
    if not error <= TOLERANCE:
        raise InputError(f"{path} was not written: it differs from the model by {error:.1e}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    return error
