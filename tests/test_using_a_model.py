"""`angaug.load`, `angaug export`, and other people's models."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import angaug
from angaug.data.images import decode, to_input
from angaug.errors import InputError
from angaug.models import BACKBONES


def test_the_embedder(command, trained, drawn):
    paths, embedder = sorted((drawn / "val").rglob("*.png")), angaug.load(trained)
    units, arrays = embedder(paths), np.stack([decode(path.read_bytes()) for path in paths])
    command("embed", trained, drawn / "val", "--out", "x.npz")
    stored = dict(zip(*np.load("x.npz").values(), strict=True))
    for same in (
        embedder(arrays),
        embedder(map(Image.open, paths)),
        [stored[str(p.relative_to(drawn / "val"))] for p in paths],
    ):
        np.testing.assert_allclose(same, units, atol=1e-5)
    np.testing.assert_allclose(embedder(str(paths[2])), units[2], atol=1e-5)
    with pytest.raises(InputError, match=r"image 0 must be .* uint8 RGB"):
        embedder(arrays / 255)


@pytest.fixture
def arcface_torch_file(tmp_path, request):
    backbone = BACKBONES[request.param](64, 0)
    with torch.no_grad():
        for _ in range(20):  # so that the batch norms' statistics fit
            backbone(torch.rand(2, 3, 112, 112) * 2 - 1)
    torch.save({"state_dict_backbone": backbone.state_dict()}, tmp_path / "model.pt")
    return tmp_path / "model.pt", backbone.eval()


@pytest.mark.parametrize("arcface_torch_file", ["resnet18", "mobilefacenet"], indirect=True)
def test_an_arcface_torch_checkpoint_loads_and_exports(command, drawn, arcface_torch_file):
    path, backbone = arcface_torch_file
    pixels = np.stack([decode(each.read_bytes()) for each in sorted(drawn.rglob("*.png"))[:5]])
    images = to_input(torch.from_numpy(pixels)).contiguous()
    with torch.no_grad():
        expected = backbone(images)
    command("export", path, "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, 112, 112],
        ["batch", 64],
    ]
    for size in (1, 5):
        (output,) = session.run(None, {"data": images[:size].numpy()})
        assert np.linalg.norm(output - expected[:size].numpy()) < 1e-4 * expected[:size].norm()
    for model in (path, "model.onnx"):
        units = angaug.load(model)(pixels, mirror=False)
        np.testing.assert_allclose(units, torch.nn.functional.normalize(expected), atol=1e-4)


def test_an_exported_run_scores_as_the_run_does(command, trained, drawn, tmp_path):
    command("export", trained, "--out", "model.onnx")
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert len(onnx.load("model.onnx").graph.node) >= 8  # InsightFace refuses fewer
    ours, theirs = (
        command("eval", each, "--data", drawn / "val", "--json", "--plots", ".")
        for each in (trained, "model.onnx")
    )
    assert json.loads(ours) == json.loads(theirs)
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:999])
    assert "cut.onnx is not an ONNX model" in command(
        "eval", "cut.onnx", "--data", drawn / "val", fails=True
    )


def test_a_model_that_scales_its_own_pixels_and_takes_one_image(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        g (float[1, 3, 112, 112] x) => (float[1, 3] y) <float a = {127.5}, float b = {0.0078125}> {
            c = Sub(x, a)  d = Mul(c, b)  y = ReduceMean<axes = [2, 3], keepdims = 0>(d)
        }""")
    model.graph.node[0].name, model.graph.node[1].name = "_minusscalar0", "_mulscalar0"
    onnx.save(model, tmp_path / "m.onnx")
    red = np.full((2, 112, 112, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(
        angaug.load(tmp_path / "m.onnx")(red), np.array([[1, -1, -1]] * 2) / 3**0.5, rtol=1e-4
    )


def test_a_model_whose_output_overflows_is_not_exported(command, tmp_path):
    weights = BACKBONES["resnet18"](64, 0.0).state_dict()
    weights["fc.weight"].fill_(1e38)
    torch.save(weights, "model.pt")
    assert "not finite" in command("export", "model.pt", "--out", "model.onnx", fails=True)
    assert not (tmp_path / "model.onnx").exists()
