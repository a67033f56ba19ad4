"""What each subcommand does, once its arguments are parsed."""

import json
import sys
from pathlib import Path

import numpy as np

from angaug.data import inspection
from angaug.data.folder import ImageFiles, find_images
from angaug.data.readers import read_faces
from angaug.errors import BackendUnavailable, InputError
from angaug.evaluation import embedding, report
from angaug.evaluation.benchmarks import read_benchmark
from angaug.files import replacing
from angaug.info import print_info
from angaug.models import onnx
from angaug.models.loading import load_backbone
from angaug.training import hardware
from angaug.training.config import make_config
from angaug.training.inference import model_and_loader, score


def _check_suffix(out: Path, suffix: str) -> None:
    if out.suffix.lower() != suffix:
        raise InputError(f"--out must end in {suffix}, got {out}")


def embed(run: Path, folder: Path, out: Path, mirror: bool, **flags: object) -> None:
    config, images = make_config(flags), ImageFiles(folder, find_images(folder))
    _check_suffix(out, ".npz")
    backbone, loader = model_and_loader(run, images, config)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:  # opened first, so that a place that cannot be written fails early
        vectors, readable = embedding.embed(backbone, loader, mirror=mirror)
        paths = np.array([images.path(index) for index in np.flatnonzero(readable).tolist()])
        np.savez(file, paths=paths, embeddings=embedding.normalise(vectors[readable]))
    left_out = f"; left out {len(loader.unreadable)} unreadable" if loader.unreadable else ""
    print(f"Wrote {len(paths):,} embeddings to {out}{left_out}")


def evaluate(
    run: Path, data: Path, pairs: Path | None, as_json: bool, plots: Path | None, **flags: object
) -> None:
    config = make_config(flags)
    benchmark = read_benchmark(data, pairs, config.detector)
    result = score(run, benchmark, config)
    shown = report.as_json(benchmark.name, result)
    print(json.dumps(shown, indent=2) if as_json else report.table(shown, result), flush=True)

    folder = plots or (run if run.is_dir() else Path("runs") / run.stem) / "eval"
    stem = folder / (pairs or data).resolve().stem
    if written := report.plot(benchmark.name, result, stem):
        print("Plots:", *written, file=sys.stderr if as_json else sys.stdout)


def export(run: Path, out: Path) -> None:
    _check_suffix(out, ".onnx")
    backbone = load_backbone(run)
    if isinstance(backbone, onnx.OnnxBackbone):
        raise InputError(f"{run} is an ONNX model already")
    error = onnx.export(backbone, out)
    print(f"Wrote {out}. In onnxruntime it differs from PyTorch by {error:.0e}.")


def inspect(data: Path, out: Path | None, sample: int | None, **flags: object) -> None:
    config, out = make_config(flags), out or Path("runs") / f"{data.resolve().stem}-long-tail.png"
    _check_suffix(out, ".png")
    if sample is not None and sample < 1:
        raise InputError(f"--sample must be at least 1, got {sample}")
    faces = read_faces(data, config.image_root)
    print(data, *inspection.describe_long_tail(faces, config.rare_threshold), sep="\n")
    inspection.plot_long_tail(faces, config.rare_threshold, out)
    print(f"Plot: {out}", flush=True)

    problems = inspection.find_problems(faces, sample)
    if unused := inspection.unused_entries(data, faces):
        problems["not an identity, and ignored"] = unused
    for kind, entries in problems.items():
        print(f"\n{len(entries):,} {kind}:", *entries[:20], sep="\n  ")
        if entries[20:]:
            print(f"  and {len(entries) - 20:,} more")
    if not problems:
        print(f"No problems{' in the sample' if sample else ''}.")


def info(device: str = "auto") -> None:
    if wrong := print_info(hardware.pick_device(device)):
        raise BackendUnavailable(f"do not use {' or '.join(wrong)} on this machine")
