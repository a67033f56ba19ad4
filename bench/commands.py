"""Times each command as a user runs it, on folders of drawn faces: `python -m bench.commands`.

A time includes starting Python, and the memory is the process's peak. Needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import torch

from angaug.data.demo import DrawnImages
from angaug.models import BACKBONES
from angaug.training.folder import METRICS
from bench.measure import proc_bytes

_IMPORT = """
import time, torch
start = time.perf_counter()
import angaug
print(f"import angaug, after torch: {time.perf_counter() - start:.2f} s")
"""
_PER_IDENTITY = 10
_DISTINCT = 1000  # images; the rest are links to these


def write_folder(folder: Path, count: int, side: int = 112) -> Path:
    drawn, border = DrawnImages(np.arange(_DISTINCT) // _PER_IDENTITY, 0), (side - 112) // 2

    def path(index: int) -> Path:
        return folder / f"{index // _PER_IDENTITY}/{index}.jpg"

    for index in range(count):
        path(index).parent.mkdir(parents=True, exist_ok=True)
        if index < _DISTINCT:
            pixels = np.pad(drawn.pixels(index)[..., ::-1], [(border,), (border,), (0,)], "edge")
            cv2.imwrite(str(path(index)), pixels)
        else:
            path(index).hardlink_to(path(index % _DISTINCT))
    return folder


def write_resnet50(path: Path) -> Path:
    """Random, but with batch statistics that keep its output finite."""
    backbone = BACKBONES["resnet50"](512, 0.0)
    for module in backbone.modules():
        vars(module)["momentum"] = 1.0
    with torch.no_grad():
        backbone(torch.randn(4, 3, 112, 112))
    torch.save(backbone.state_dict(), path)
    return path


def show(title: str, *arguments: object, images: int = 0, until: Path | None = None) -> None:
    """Runs Python with these arguments, to its end or until it has written to `until`."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    peak, stopped = 0, False
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):  # it has just ended
                peak = proc_bytes(f"{process.pid}/status", "VmHWM")
            time.sleep(0.01)
            if stopped := bool(until and until.exists() and until.stat().st_size):
                process.kill()
    if process.returncode and not stopped:
        raise SystemExit(f"{title} failed")
    seconds = time.perf_counter() - start
    rate = f", {images / seconds:,.0f} images/s" if images else ""
    print(f"{title}: {seconds:.2f} s, {peak / 1e9:.2f} GB{rate}", flush=True)


def time_commands(scratch: Path, sizes: list[int], large: int, detector: Path | None) -> None:
    angaug = "-m", "angaug"
    show("angaug --help", *angaug, "--help")
    subprocess.run([sys.executable, "-c", _IMPORT], check=True)
    for count in (sizes[0], large):
        data = write_folder(scratch / f"train-{count}", count)
        for recipe in ("cpu", "resnet50"):
            run = scratch / f"{recipe}-{count}"
            flags = "--data", data, "--recipe", recipe, "--out", run
            title = f"train --recipe {recipe} on {count:,} images, to the end of its first step"
            show(title, *angaug, "train", *flags, until=run / METRICS)

    runs = {"cpu": scratch / f"cpu-{sizes[0]}", "resnet50": write_resnet50(scratch / "model.pt")}
    for recipe, run in runs.items():
        show(f"export, {recipe}", *angaug, "export", run, "--out", scratch / "model.onnx")
    out = "--out", scratch / "out.npz"
    few = write_folder(scratch / "few", sizes[0] // 5)
    title = f"embed, resnet50, {sizes[0] // 5:,} images"
    show(title, *angaug, "embed", runs["resnet50"], few, *out, images=sizes[0] // 5)

    for count in sizes:
        data = write_folder(scratch / f"faces-{count}", count)
        for name, *rest in (
            ("embed", runs["cpu"], data, *out),
            ("eval", runs["cpu"], "--data", data),
            ("inspect", data, "--out", scratch / "out.png"),
        ):
            show(f"{name}, {count:,} images", *angaug, name, *rest, images=count)
        if detector:
            photos = write_folder(scratch / f"photos-{count}", count // 10, side=250)
            rest = [photos, scratch / f"crops-{count}", "--detector", detector]
            show(f"align, {count // 10:,} photos", *angaug, "align", *rest, images=count // 10)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.commands", description=__doc__)
    add = parser.add_argument
    add("--images", type=int, nargs="+", default=[1000, 10_000, 100_000], metavar="N")
    add("--large", type=int, default=500_000, metavar="N", help="images to start training on")
    add("--detector", type=Path, help="YuNet's file, without which `align` is left out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_commands(Path(scratch), options.images, options.large, options.detector)


if __name__ == "__main__":
    main()
