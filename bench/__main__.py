"""Times the fused loss beside its rivals, forward plus backward, with every row augmented."""

import argparse
from pathlib import Path

from angaug.errors import InputError
from angaug.ops.selection import LOADERS
from angaug.training.hardware import DTYPES, pick_device
from bench import report
from bench.compare import compare
from bench.contenders import RIVALS, Inputs, Size

PAPER = Size(64, 60, 10_575, 512)


def _size(text: str) -> Size:
    parts = text.split(",")
    if len(parts) != 4 or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected four positive integers B,M,C,D, got {text!r}")
    return Size(*map(int, parts))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--size", type=_size, nargs="+", default=[PAPER], metavar="B,M,C,D", help="the paper's")
    add("--rivals", nargs="*", default=RIVALS, choices=[*RIVALS, *(f"fused-{k}" for k in LOADERS)])
    add("--precision", nargs="+", default=["fp32"], choices=DTYPES, help="half uses autocast")
    add("--device", default="auto", help="a GPU if there is one")
    add("--graph", action="store_true", help="also time each contender in a CUDA graph")
    add("--rounds", type=int, default=5, help="turns that each contender gets (5)")
    add("--seconds", type=float, default=0.5, help="length of a turn (0.5)")
    add("--out", type=Path, default=Path("runs/bench"), help="writes OUT.json and OUT.png")
    options = parser.parse_args(argv)
    try:
        device = pick_device(options.device)
    except InputError as error:
        parser.error(str(error))
    if options.graph and device.type != "cuda":
        parser.error(f"--graph needs a CUDA device, not {device}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")

    machine, cases = report.describe_machine(device), []
    print("{device}, {threads} threads, torch {torch}; back end: {backend}".format(**machine))
    names, turns = (
        ["fused", *options.rivals],
        {"rounds": options.rounds, "seconds": options.seconds},
    )
    for size in options.size:
        for precision in options.precision:
            inputs = Inputs(size, device, DTYPES[precision])
            for graph in (False, True) if options.graph else (False,):
                results = compare(names, inputs, graph=graph, **turns)
                cases.append(report.make_case(size, precision, graph, results))
                print(f"\n{report.table(cases[-1])}\n", flush=True)
                report.write(options.out, machine, cases)
    print(f"Wrote {options.out}.json and {options.out}.png")


if __name__ == "__main__":
    main()
