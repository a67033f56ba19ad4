"""Which back end runs. One asked for by name runs or says why not; only "auto" picks another."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from angaug.errors import BackendUnavailable
from angaug.ops.backend import Backend
from angaug.ops.chunked import TorchBackend
from angaug.ops.cpu import CpuBackend
from angaug.ops.cuda import CudaBackend

# Without --no-cache-dir, pip would install the wheel that it built before.
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <angaug's folder, sdist or URL>"


def _native_module() -> ModuleType:
    try:
        return importlib.import_module("angaug._native")
    except ImportError as error:
        raise BackendUnavailable(
            f"the native module did not load ({error}); build it with `pip install -e .` in a "
            f"checkout, or `{_REBUILD}`"
        ) from error


def _cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise BackendUnavailable(f"it needs CPU tensors, and these are on {device}")
    module = _native_module()
    instructions = os.environ.get("ANGAUG_SIMD") or next(iter(module.cpu_kernels))
    if instructions not in module.cpu_kernels:
        usable = ", ".join(module.cpu_kernels)
        raise BackendUnavailable(f"ANGAUG_SIMD is {instructions!r}, and this CPU runs {usable}")
    return CpuBackend(module, instructions)


def _cuda(device: torch.device) -> Backend:
    module = _native_module()
    if not hasattr(module, "cuda"):
        raise BackendUnavailable(
            f"the CUDA kernels were not built, because {module.cuda_note}. Install a CUDA toolkit "
            f"and run `CUDA_HOME=<its folder> {_REBUILD}`"
        )
    _require_cuda(device)
    major, minor = torch.cuda.get_device_capability(device)
    if obstacle := module.cuda.obstacle(device.index):
        raise BackendUnavailable(
            f"{obstacle} (the kernels were {module.cuda_note}). Run `CUDA_HOME=<a toolkit that "
            f"supports this card and driver> TORCH_CUDA_ARCH_LIST={major}.{minor} {_REBUILD}`"
        )
    return CudaBackend(module, has_bfloat16=major >= 8)


def _triton(device: torch.device) -> Backend:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted:
        _require_cuda(device, " (or set TRITON_INTERPRET=1)")
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise BackendUnavailable(
                f'it needs sm_80 or newer, and this card is sm_{major}{minor}; use backend="cuda"'
            )
    try:
        from angaug.ops.triton.backend import TritonBackend
    except ImportError as error:
        raise BackendUnavailable(f"Triton did not load ({error}); `pip install triton`") from error
    if obstacle := TritonBackend.obstacle(device):
        raise BackendUnavailable(obstacle)
    return TritonBackend(has_bfloat16=not interpreted)  # the interpreter truncates to bfloat16


def _require_cuda(device: torch.device, other_way: str = "") -> None:
    if device.type != "cuda" or torch.version.hip:
        if torch.version.hip:
            reason = 'this torch is for AMD cards, which backend="torch" serves'
        elif torch.version.cuda is None:
            reason = "this build of torch has no CUDA; `pip install --force-reinstall torch`"
        elif not torch.cuda.is_available():
            reason = "torch finds no NVIDIA card; `nvidia-smi` shows whether the driver does"
        else:
            reason = f"these are on {device}; move them with `.cuda()`"
        raise BackendUnavailable(f"it needs CUDA tensors{other_way}, and {reason}")


LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": _cpu,
    "cuda": _cuda,
    "triton": _triton,
    "torch": lambda device: TorchBackend(),
}
_NATIVE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}  # for each kind of device, in order


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if name == "auto":
        return _fastest(device, dtype)
    try:
        backend = LOADERS[name](device)
        if name != "torch" and dtype != torch.float32:
            raise BackendUnavailable(f'it computes in float32, not {dtype}; use backend="torch"')
    except BackendUnavailable as error:
        raise BackendUnavailable(f'backend="{name}" cannot run: {error}') from None
    return backend


def _fastest(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype == torch.float32 and device.type != "meta":
        reasons = []
        for name in _NATIVE.get(device.type, ()):
            try:
                return choose(name, device, dtype)
            except BackendUnavailable as error:
                reasons.append(str(error))
        why = "; ".join(reasons) or f"there is no native kernel for {device.type} devices"
        warnings.warn(f'angaug is using its slower "torch" back end: {why}', stacklevel=2)
    return choose("torch", device, dtype)
