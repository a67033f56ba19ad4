import tarfile
from dataclasses import dataclass
from pathlib import Path

import builds
import cv2
import pytest
import torch
from hypothesis import HealthCheck, settings

from angaug import _native
from angaug.data.demo import demo_sets
from angaug.ops import selection
from angaug.ops.cpu import CpuBackend

SHARED = Path(__file__).parent.parent.parent / "shared"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass
class Under:
    """A back end under test: the name to ask for, and where its tensors go."""

    name: str
    device: str = "cpu"


def _simd(instructions):
    if instructions in _native.cpu_kernels:
        return CpuBackend(_native, instructions)
    if instructions == "avx512" and "avx2" in _native.cpu_kernels:
        return CpuBackend(builds.emulated_module(), instructions)
    pytest.skip(f"this CPU has no {instructions}")


@pytest.fixture(params=["avx512", "avx2", "portable", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        yield Under("torch")
        return
    kernels = _simd(request.param)
    monkeypatch.setitem(selection.LOADERS, "cpu", lambda device: kernels)
    selection.choose.cache_clear()
    yield Under("cpu")
    selection.choose.cache_clear()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real faces and sample files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def real_faces(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with tarfile.open(shared / "data" / "lfw-longtail.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "lfw-longtail"


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """Small train/ and val/ folders of the demo's faces. Two identities of train/ are normal."""
    root = tmp_path_factory.mktemp("drawn")
    wanted = {"train": [24, 22, 6, 4, 3, 2, 1, 1, 1], "val": [4] * 6}
    for (name, counts), faces in zip(wanted.items(), demo_sets(), strict=True):
        for label, count in enumerate(counts):
            folder = root / name / f"{name}-person-{label}"
            folder.mkdir(parents=True)
            for index in (faces.labels == label).nonzero()[0][:count]:
                path = folder / f"{index}.{'png' if index % 2 else 'jpg'}"
                cv2.imwrite(str(path), faces.images.pixels(index)[..., ::-1])
    return root
