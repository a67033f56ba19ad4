"""The `angaug` command."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from angaug.data.folder import ImageFiles, find_images
from angaug.data.loader import Loader
from angaug.errors import InputError, TrainingError
from angaug.evaluation.embedding import embed
from angaug.files import replacing
from angaug.info import print_info
from angaug.ops.selection import BackendUnavailable
from angaug.training import hardware
from angaug.training.checkpoint import load_backbone
from angaug.training.config import RECIPES, Config, kind_of, make_config
from angaug.training.loop import train


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    hardware.keep_freed_memory()
    try:
        options.pop("command")(**options)
    except (InputError, TrainingError, BackendUnavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (full or "can't allocate memory" in str(error)):
            raise
        print("error: out of memory; lower --batch-size", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="angaug", description="Face recognition on long-tailed data."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "train a model; with no --data, on drawn faces"
    command = commands.add_parser("train", help=about, description=about)
    command.set_defaults(command=_train)
    command.add_argument("--config", type=Path, metavar="FILE", help="settings, as TOML or JSON")
    _add_settings(command, [field.name for field in dataclasses.fields(Config)])

    about = "write the embedding of every image under a folder"
    command = commands.add_parser("embed", help=about, description=about)
    command.set_defaults(command=_embed)
    command.add_argument("run", type=Path, metavar="RUN", help="a run folder or its checkpoint")
    command.add_argument("folder", type=Path, metavar="FOLDER", help="aligned face crops")
    command.add_argument("--out", type=Path, required=True, metavar="X.npz", help="where to write")
    command.add_argument("--batch-size", type=int, default=64, metavar="N", help="default: 64")
    _add_settings(command, ["device", "workers", "assume_aligned"])

    about = "show the device and the back ends, and check each against the reference"
    command = commands.add_parser("info", help=about, description=about)
    command.set_defaults(command=_info)
    _add_settings(command, ["device"])
    return parser


def _add_settings(parser: argparse.ArgumentParser, names: list[str]) -> None:
    for field in dataclasses.fields(Config):
        if field.name not in names:
            continue
        defaults = [] if field.default is None else [f"default: {field.default}"]
        defaults += [f"{k}: {v[field.name]}" for k, v in RECIPES.items() if field.name in v]
        help = field.metadata["help"] + (f" ({'; '.join(defaults)})" if defaults else "")
        flag, kind = f"--{field.name.replace('_', '-')}", kind_of(field)
        if kind is bool:
            action = argparse.BooleanOptionalAction
            parser.add_argument(flag, action=action, default=argparse.SUPPRESS, help=help)
        else:
            parser.add_argument(
                flag,
                type=kind,
                choices=field.metadata.get("choices"),
                metavar={int: "N", float: "X", Path: "PATH"}.get(kind),
                default=argparse.SUPPRESS,
                help=help,
            )


def _train(config: Path | None, **flags: object) -> None:
    train(make_config(flags, config))


def _embed(run: Path, folder: Path, out: Path, batch_size: int, **flags: object) -> None:
    config = make_config(flags)
    if out.suffix.lower() != ".npz":
        raise InputError(f"--out must end in .npz, got {out}")
    if batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, got {batch_size}")
    device = hardware.pick_device(config.device)
    backbone, images = load_backbone(run, device), ImageFiles(folder, find_images(folder))
    workers = hardware.pick_workers(device) if config.workers is None else config.workers
    loader = Loader(images, backbone.side, workers=workers, assume_aligned=config.assume_aligned)
    loader.check()
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        embeddings, indices = embed(backbone, loader, batch_size)
        np.savez(file, paths=np.array([images.path(i) for i in indices]), embeddings=embeddings)
    left_out = f"; left out {len(loader.unreadable)} unreadable" if loader.unreadable else ""
    print(f"Wrote {len(indices):,} embeddings to {out}{left_out}")


def _info(device: str = "auto") -> None:
    if wrong := print_info(hardware.pick_device(device)):
        raise BackendUnavailable(f"do not use {' or '.join(wrong)} on this machine")
