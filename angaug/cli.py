"""The `angaug` command. Nothing imports torch until the arguments are understood."""

import argparse
import dataclasses
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path

from angaug.errors import exit_status
from angaug.training.config import Config, kind_of
from angaug.training.recipes import METHODS, RECIPES

_RUNNING = ["device", "workers", "assume_aligned"]


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))

    def run() -> None:
        pkgutil.resolve_name("angaug.training.hardware:prepare_process")()
        pkgutil.resolve_name(f"angaug.{options.pop('command')}")(**options)

    return exit_status(run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="angaug", description="Face recognition on long-tailed data."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str,
        action: str,
        about: str,
        settings: Sequence[str] = (),
        **paths: str,
    ) -> Callable[..., object]:
        """`action` is module:function, `paths` the positional arguments. Returns add_argument."""
        subparser = subparsers.add_parser(name, help=about, description=about)
        subparser.set_defaults(command=action)
        for key, help in paths.items():
            subparser.add_argument(key, type=Path, metavar=key.upper(), help=help)
        _add_settings(subparser, settings)
        return subparser.add_argument

    run = "a run folder, an angaug or arcface_torch checkpoint, or an ONNX file"
    everything = [field.name for field in dataclasses.fields(Config)]
    add = command(
        "train", "training.loop:command", "train a model; with no --data, the demo", everything
    )
    add("--config", type=Path, metavar="FILE", help="settings, as TOML or JSON")

    about = "train methods x seeds x swept settings, and tabulate their scores"
    shared = [name for name in everything if name not in ("method", "seed", "out", "device")]
    _add_comparison(command("compare", "comparison.command:compare", about, shared))

    about = "score a model on a benchmark or on your own faces"
    add = command("eval", "commands:evaluate", about, [*_RUNNING, "detector"], run=run)
    add("--data", type=Path, required=True, help="identity folders, a .bin, a list, or a benchmark")
    add("--pairs", type=Path, metavar="FILE", help="a list of pairs among the images in --data")
    add("--json", dest="as_json", action="store_true", help="print JSON in place of the table")
    add("--plots", type=Path, metavar="FOLDER", help="for the ROC and CMC (default: RUN/eval)")

    about = "write the embedding of every image under a folder"
    add = command("embed", "commands:embed", about, _RUNNING, run=run, folder="aligned face crops")
    add("--out", type=Path, required=True, metavar="X.npz", help="where to write")
    add("--no-mirror", dest="mirror", action="store_false", help="do not add the mirror image's")

    add = command(
        "export", "commands:export", "write the model as ONNX", run="a run or a checkpoint"
    )
    add("--out", type=Path, required=True, metavar="X.onnx", help="where to write")

    about = "crop the face in each photo to ArcFace's 112x112"
    add = command(
        "align",
        "data.align_folder:align_folder",
        about,
        ["detector"],
        source="photos",
        target="for the crops",
    )
    add("--landmarks", type=Path, metavar="FILE", help="five points a photo, in place of detecting")
    add("--keep-faceless", action="store_true", help="crop the middle of a photo with no face")

    about, settings = "show a set's long tail and its problems", ["rare_threshold", "image_root"]
    add = command("inspect", "commands:inspect", about, settings, data="as for train --data")
    add("--out", type=Path, metavar="X.png", help="the plot (default: under runs/)")
    add("--sample", type=int, metavar="N", help="read only about this many images")

    about = "show the device and the back ends, and check each against the reference"
    command("info", "commands:info", about, ["device"])
    return parser


def _add_comparison(add: Callable[..., object]) -> None:
    add("--config", type=Path, metavar="FILE", help="settings, as TOML or JSON")
    add("--out", type=Path, required=True, help="for the runs, their scores and the tables")
    help = "a name, and what `eval` takes as --data and --pairs; may be repeated"
    shape = ("NAME DATA", "PAIRS")
    add("--benchmark", action="append", nargs="+", required=True, metavar=shape, help=help)
    help = "each may have settings of its own, as in arcface:scale=32,m2=0.4 (default: all)"
    add("--methods", nargs="+", default=list(METHODS), metavar="METHOD", help=help)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="(default: 0 1 2)")
    help = "as in count=1,10,60; several give every combination"
    add("--sweep", action="extend", nargs="+", default=[], metavar="SETTING=VALUES", help=help)
    add("--name", default="comparison", help="of the tables, so that several can share --out")
    add("--devices", nargs="+", metavar="DEVICE", help="(default: every card, or else the CPU)")
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="runs at a time (default: one a card, up to 4 on a CPU)",
    )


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
