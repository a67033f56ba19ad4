"""The `angaug` command."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import torch

from angaug import commands
from angaug.data.align_folder import align_folder
from angaug.errors import InputError, TrainingError
from angaug.ops.selection import BackendUnavailable
from angaug.training import hardware
from angaug.training.config import RECIPES, Config, kind_of

_RUNNING = ["device", "workers", "assume_aligned"]


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    hardware.keep_freed_memory()
    cv2.utils.logging.setLogLevel(
        cv2.utils.logging.LOG_LEVEL_SILENT
    )  # we name bad images ourselves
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
    except KeyboardInterrupt as interruption:
        print("stopped", *interruption.args, file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="angaug", description="Face recognition on long-tailed data."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str,
        action: Callable[..., None],
        about: str,
        settings: Sequence[str] = (),
        **paths: str,
    ) -> Callable[..., object]:
        """`paths` are its positional arguments. Returns the way to add more."""
        subparser = subparsers.add_parser(name, help=about, description=about)
        subparser.set_defaults(command=action)
        for key, help in paths.items():
            subparser.add_argument(key, type=Path, metavar=key.upper(), help=help)
        _add_settings(subparser, settings)
        return subparser.add_argument

    run = "a run folder, an angaug or arcface_torch checkpoint, or an ONNX file"
    everything = [field.name for field in dataclasses.fields(Config)]
    add = command("train", commands.train, "train a model; with no --data, the demo", everything)
    add("--config", type=Path, metavar="FILE", help="settings, as TOML or JSON")

    about = "score a model on a benchmark or on your own faces"
    add = command("eval", commands.evaluate, about, [*_RUNNING, "detector"], run=run)
    add("--data", type=Path, required=True, help="identity folders, a .bin, a list, or a benchmark")
    add("--pairs", type=Path, metavar="FILE", help="a list of pairs among the images in --data")
    add("--json", dest="as_json", action="store_true", help="print JSON in place of the table")
    add("--plots", type=Path, metavar="FOLDER", help="for the ROC and CMC (default: RUN/eval)")

    about = "write the embedding of every image under a folder"
    add = command("embed", commands.embed, about, _RUNNING, run=run, folder="aligned face crops")
    add("--out", type=Path, required=True, metavar="X.npz", help="where to write")
    add("--no-mirror", dest="mirror", action="store_false", help="do not add the mirror image's")

    add = command("export", commands.export, "write the model as ONNX", run="a run or a checkpoint")
    add("--out", type=Path, required=True, metavar="X.onnx", help="where to write")

    about = "crop the face in each photo to ArcFace's 112x112"
    add = command(
        "align", align_folder, about, ["detector"], source="photos", target="for the crops"
    )
    add("--landmarks", type=Path, metavar="FILE", help="five points a photo, in place of detecting")
    add("--keep-faceless", action="store_true", help="crop the middle of a photo with no face")

    about, settings = "show a set's long tail and its problems", ["rare_threshold", "image_root"]
    add = command("inspect", commands.inspect, about, settings, data="as for train --data")
    add("--out", type=Path, metavar="X.png", help="the plot (default: under runs/)")
    add("--sample", type=int, metavar="N", help="read only about this many images")

    about = "show the device and the back ends, and check each against the reference"
    command("info", commands.info, about, ["device"])
    return parser


def _add_settings(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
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
