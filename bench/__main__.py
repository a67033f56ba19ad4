"""Times the fused loss beside its rivals, forward plus backward, with every row augmented."""

import argparse
import itertools
from pathlib import Path

from angaug.errors import InputError
from angaug.ops.selection import LOADERS
from angaug.training.hardware import DTYPES, pick_device
from bench import report, tuning
from bench.compare import compare
from bench.contenders import RIVALS, rivals_of
from bench.inputs import PAPER, Inputs, Problem, Size
from bench.peak import peak_gflops


def _size(text: str) -> Size:
    parts = text.split(",")
    if len(parts) == 4 and all(part.strip().isdecimal() for part in parts):
        size = Size(*map(int, parts))
        if min(size.rows, size.classes, size.width) > 0:
            return size
    raise argparse.ArgumentTypeError(f"expected B,M,C,D, of which only M may be 0, got {text!r}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--size", type=_size, nargs="+", default=[PAPER], metavar="B,M,C,D", help="the paper's")
    add("--rivals", nargs="*", choices=[*RIVALS, *(f"fused-{k}" for k in LOADERS)])
    add("--logits", action="store_true", help="time margin_logits, not the loss")
    add("--precision", nargs="+", default=["fp32"], choices=DTYPES, help="half uses autocast")
    add("--device", default="auto", help="a GPU if there is one")
    add("--graph", action="store_true", help="also time each contender in a CUDA graph")
    add("--rounds", type=int, default=5, help="turns that each contender gets (5)")
    add("--seconds", type=float, default=0.5, help="length of a turn (0.5)")
    add("--out", type=Path, default=Path("runs/bench"), help="writes OUT.json and OUT.png")
    options = tuning.parse(parser, argv)
    try:
        device = pick_device(options.device)
    except InputError as error:
        parser.error(str(error))
    if options.graph and device.type != "cuda":
        parser.error(f"--graph needs a CUDA device, not {device}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")

    machine, cases = report.describe_machine(device, parser.prog), []
    print("{device}, {threads} threads, torch {torch}; back end: {backend}".format(**machine))
    if device.type == "cpu":
        machine["peak_gflops"] = round(peak_gflops(machine["threads"]), 1)
    for size, precision in itertools.product(options.size, options.precision):
        problem = Problem(size, logits=options.logits)
        inputs = Inputs(problem, device, DTYPES[precision])
        usual = rivals_of(problem, half=precision != "fp32")
        names = ["fused", *(usual if options.rivals is None else options.rivals)]
        for graph in (False, True) if options.graph else (False,):
            turns = {"rounds": options.rounds, "seconds": options.seconds}
            results = compare(names, inputs, graph=graph, **turns)
            cases.append(report.make_case(problem, precision, graph, results))
            print(f"\n{report.table(cases[-1])}\n", flush=True)
            if (peak := machine.get("peak_gflops")) and (time_ms := results[0].time_ms()):
                rate = problem.product_flops / time_ms / 1e6
                print(
                    f"Counting its matrix products alone, fused does {rate:.0f} GFLOP/s: "
                    f"{rate / peak:.0%} of these cores' float32 peak of {peak:.0f}."
                )
            report.write_data(options.out, machine, cases)
            report.plot(options.out, machine, cases)
    print(f"Wrote {options.out}.json and {options.out}.png")


if __name__ == "__main__":
    main()
