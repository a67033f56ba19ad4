import cv2
import pytest
import torch

from angaug.data.images import resize, to_input
from angaug.models import BACKBONES


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnet100", "mobilefacenet"])
def test_the_state_dict_is_arcface_torchs(shared, name):
    file = shared / f"samples/models/{name.replace('resnet', 'iresnet')}_state_dict.tsv"
    lines = file.read_text().splitlines()
    ours = [
        f"{key}\t{','.join(map(str, value.shape))}\t{str(value.dtype).removeprefix('torch.')}"
        for key, value in BACKBONES[name](512, 0).state_dict().items()
    ]
    assert ours == lines


def test_resnet50_has_arcfaces_size():
    assert sum(p.numel() for p in BACKBONES["resnet50"](512, 0).parameters()) == 43_590_848


@pytest.mark.parametrize("name", BACKBONES)
def test_the_stated_memory_is_what_backward_keeps(name):
    backbone, kept = BACKBONES[name](128, 0), {}

    def keep(tensor):
        if tensor.dim() == 4 and len(tensor) == 2:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone(torch.randn(2, 3, backbone.side, backbone.side))
    assert backbone.image_mib == pytest.approx(sum(kept.values()) / 2 / 2**20, rel=0.1)


def test_the_small_network_sees_the_same_at_either_size(drawn):
    backbone = BACKBONES["small"](16, 0).eval()
    pixels = cv2.imread(str(next(drawn.rglob("*.png"))))
    full, half = (
        backbone(to_input(torch.from_numpy(resize(pixels, side))[None])) for side in (112, 56)
    )
    assert (full - half).norm() < 0.02 * full.norm()
