"""Which back end runs. One asked for by name runs or says why not; only "auto" picks another."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from angaug.ops.backend import Backend
from angaug.ops.chunked import TorchBackend
from angaug.ops.cpu import CpuBackend


class BackendUnavailable(RuntimeError):
    """A back end cannot run here. The message says why, and what would mend it."""


def _native_module() -> ModuleType:
    try:
        return importlib.import_module("angaug._native")
    except ImportError as error:
        raise BackendUnavailable(
            f"the native module did not load ({error}); build it with `pip install -e .`"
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


LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": _cpu,
    "torch": lambda device: TorchBackend(),
}
NAMES = ("auto", "cpu", "torch", "reference")
_NATIVE = {"cpu": ("cpu",)}  # for each kind of device, fastest first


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
