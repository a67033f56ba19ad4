import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

import builds
import cv2
import pytest
import torch
from hypothesis import HealthCheck, settings

from angaug import _native
from angaug.cli import main
from angaug.data.demo import demo_sets
from angaug.ops import selection
from angaug.ops.cpu import CpuBackend
from angaug.ops.cuda import CudaBackend

SHARED = Path(__file__).parent.parent.parent / "shared"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # OpenMP's threads spin, so more of them than cores is many times slower.
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    os.environ["OMP_WAIT_POLICY"] = "passive"
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@dataclass
class Under:
    """A back end under test: the name to ask for, and where its tensors go."""

    name: str
    device: str = "cpu"


def _stand_in(kind):
    """The kernels that the test build has in place of the installed ones."""
    if kind == "shim":
        return "cuda", CudaBackend(builds.emulated_module())
    native = kind in _native.cpu_kernels and "ANGAUG_TEST_SANITIZER" not in os.environ
    module = _native if native else builds.emulated_module()
    if kind not in module.cpu_kernels:
        pytest.skip(f"this CPU has no {kind}")
    return "cpu", CpuBackend(module, kind)


GPU_KINDS = ["gpu_cuda", "gpu_triton", "gpu_torch"] if HAS_GPU else ["shim", "interpreter"]


@pytest.fixture(params=["avx512", "avx2", "portable", "torch", *GPU_KINDS])
def backend(request, monkeypatch):
    kind = request.param
    selection.choose.cache_clear()
    if kind.startswith("gpu_"):
        under = Under(kind.removeprefix("gpu_"), "cuda")
    elif kind in ("torch", "interpreter"):
        under = Under("torch" if kind == "torch" else "triton")
    else:
        name, kernels = _stand_in(kind)
        monkeypatch.setitem(selection.LOADERS, name, lambda device: kernels)
        under = Under(name)
    try:
        selection.choose(under.name, torch.ones(1, device=under.device).device, torch.float32)
    except selection.BackendUnavailable as reason:
        pytest.skip(str(reason))
    # New arrays then start as NaN, so reading one that was never written shows.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield under
    torch._C._set_deterministic_algorithms(False)
    selection.choose.cache_clear()


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Commands run on the CPU unless a test says otherwise, since a GPU's TF32 moves scores."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)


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


@pytest.fixture(scope="session")
def trained(drawn, tmp_path_factory):
    """A short run of the small network on `drawn`."""
    out = tmp_path_factory.mktemp("runs") / "run"
    flags = ["--data", drawn / "train", "--val", drawn / "val", "--out", out, "--device", "cpu"]
    flags += ["--recipe", "cpu", "--batch-size", 16, "--steps", 12]
    assert main(["train", *map(str, flags)]) == 0
    return out


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `angaug`, in a scratch folder. Returns what it printed: to stderr, if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        capsys.readouterr()
        status, shown = main(list(map(str, arguments))), capsys.readouterr()
        assert status == fails, shown.err
        return shown.err if fails else shown.out

    return run


@pytest.fixture(scope="session")
def detector(shared):
    return shared / "samples/face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="session")
def people(real_faces):
    """Twenty people's photos, three each: (the 250×250 photo, its aligned crop)."""
    return [
        [
            (photo, real_faces / "val" / folder.name / photo.name)
            for photo in sorted(folder.iterdir())
        ]
        for folder in sorted((real_faces / "unaligned").iterdir())
    ]
