"""The settings that depend on the machine: device, precision, batch size and workers."""

import ctypes
import os
import platform
import re
from pathlib import Path

import cv2
import torch

from angaug.data.parallel import cores
from angaug.errors import InputError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def pick_device(name: str) -> torch.device:
    if name == "auto":
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        name = found.type if found else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.ones(1, device=name).add_(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        if "no kernel image" in reason:
            reason += ". This build of torch does not support the card: see docs/gpus.md"
        raise InputError(f"--device {name} cannot be used: {reason}") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return (
        str(names[0]) if names and device.type == "cpu" else f"{platform.machine()} {device.type}"
    )


def pick_precision(device: torch.device) -> str:
    """Half precision where the card has tensor cores for it."""
    if device.type != "cuda":
        return "fp32"
    major = torch.cuda.get_device_capability(device)[0]
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def pick_batch_size(device: torch.device, image_mib: float, fixed_mib: float) -> int:
    """The largest power of two up to 512 that leaves a quarter of the card's memory free."""
    if device.type != "cuda":
        return 32
    room = 0.75 * torch.cuda.get_device_properties(device).total_memory / 2**20 - fixed_mib
    return next((size for size in (512, 256, 128, 64, 32, 16) if size * image_mib <= room), 8)


def pick_workers(device: torch.device, asked: int | None, own_cores: int | None = None) -> int:
    """On a CPU, workers would only take cores from the network."""
    if asked is not None:
        return asked
    own_cores = own_cores or cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(8, max(0, own_cores - 1))


def prepare_process() -> None:
    cv2.utils.logging.setLogLevel(
        cv2.utils.logging.LOG_LEVEL_SILENT
    )  # we name bad images ourselves
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's activations to the system, only to fault them in again
    at the next step. That is a sixth of the `cpu` recipe's time. It affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
