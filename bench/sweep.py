"""Times the fused loss beside its best rival over many shapes: `python -m bench.sweep`."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch

from angaug.plots import figure_at
from bench import report, tuning
from bench.compare import compare
from bench.contenders import DIRECT, rivals_of
from bench.inputs import PAPER, Inputs, Problem, Size

_AXES = {
    "rows": (1, 7, 256, 1024),
    "draws": (0, 1, 9, 256),
    "classes": (10, 100, 1000, 100_000),
    "width": (64, 129, 1024),
}
_CORNERS = (
    Size(1, 1, 10, 64),
    Size(1024, 256, 10, 64),
    Size(1024, 256, 10, 1024),
    Size(1, 256, 10, 1024),
    Size(1, 1, 1_000_000, 64),
    Size(8, 16, 1_000_000, 256),
    Size(1, 0, 10, 64),
    Size(1024, 0, 10, 512),
    Size(512, 0, 93_431, 512),
)


def points(seed: int, count: int) -> list[tuple[Problem, int]]:
    """Problems and their threads: one change at a time from the paper's, corners, then random."""
    sizes = [PAPER._replace(**{axis: value}) for axis, values in _AXES.items() for value in values]
    problems = [
        *map(Problem, [PAPER, *sizes, *_CORNERS]),
        *(Problem(PAPER, share) for share in (0, 0.1, 0.5)),
        Problem(PAPER, confident=True),
    ]
    threads, draw = torch.get_num_threads(), random.Random(seed)
    found = [*((problem, threads) for problem in problems), (Problem(PAPER), 1)]
    for _ in range(count):
        ranges = (1, 1024), (1, 256), (10, 1_000_000), (64, 1024)
        size = Size(1024, 256, 1_000_000, 1024)
        # Past this, the rivals' arrays outgrow a small machine's memory.
        while size.classes * max(size.rows * size.draws, 4 * size.width) > 2e8:
            size = Size(*(round(low * (high / low) ** draw.random()) for low, high in ranges))
        problem = Problem(size, draw.choice([0.3, 1, 1]), confident=draw.random() < 0.3)
        found.append((problem, draw.choice([1, threads])))
    return found


def _contenders(problem: Problem) -> list[str]:
    """The direct forms are left out where they do four times the products, and that takes time."""
    rows, draws, classes, width = problem.size
    direct_flops = 6 * (problem.rare * draws + rows - problem.rare) * classes * width
    hopeless = direct_flops > max(4 * problem.product_flops, 1e8)
    skipped = ("plain", *DIRECT) if hopeless else ("plain",)
    return ["fused", *(name for name in rivals_of(problem) if name not in skipped)]


def verdict(case: report.Case) -> dict[str, Any]:
    """The aim: never slower, and past 5 ms either twice as fast or within 1.25× of `products`."""
    times = {row["name"]: row["median_ms"] for row in case["results"] if not row["failure"]}
    fused, products = times.pop("fused"), times.pop("products")
    best = min(times, key=times.__getitem__, default=None)
    if best is None:
        return {"best_rival": None, "lead": None, "aim_met": None}
    lead = times[best] / fused
    met = lead >= 1 and (times[best] <= 5 or lead >= 2 or fused <= 1.25 * products)
    return {"best_rival": best, "lead": round(lead, 2), "aim_met": met}


def plot(path: Path, machine: dict[str, Any], cases: list[report.Case]) -> None:
    cases = sorted(cases, key=lambda case: -(case["lead"] or float("inf")))
    with figure_at(path, (9, 1.2 + 0.2 * len(cases))) as figure:
        axes = figure.subplots()
        leads = [case["lead"] or 1 for case in cases]
        colours = ["C1" if case["aim_met"] else "C3" for case in cases]
        axes.barh(range(len(cases)), [lead - 1 for lead in leads], left=1, color=colours)
        for place, (case, lead) in enumerate(zip(cases, leads, strict=True)):
            rival = f"{lead:.2f}× {case['best_rival']}" if case["lead"] else "no rival ran"
            label = f" {case['results'][0]['median_ms']:,g} ms, {rival}"
            axes.text(max(lead, 1), place, label, fontsize=7, verticalalignment="center")
        axes.set_yticks(range(len(cases)), [case["title"] for case in cases], fontsize=7)
        axes.set(xscale="log", xlim=(0.9 * min(1, *leads), 5 * max(leads)), ymargin=0.01)
        axes.set_xticks([1, 2, 4, 8, 16], ["1×", "2×", "4×", "8×", "16×"])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.axvline(2, color="0.5", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_xlabel("the best rival's time over the fused loss's; red misses the aim")
        figure.suptitle(f"Forward plus backward on {machine['device']}, worst case first")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    add = parser.add_argument
    add("--random", type=int, default=20, help="shapes drawn at random, after the fixed ones (20)")
    add("--seed", type=int, default=0, help="of those shapes (0)")
    add("--seconds", type=float, default=0.2, help="length of each of three turns (0.2)")
    add("--out", type=Path, default=Path("runs/sweep"), help="writes OUT.json and OUT.png")
    options = tuning.parse(parser, argv)
    device, cases = torch.device("cpu"), []
    machine = report.describe_machine(device, parser.prog)
    for problem, threads in points(options.seed, options.random):
        torch.set_num_threads(threads)
        inputs = Inputs(problem, device, torch.float32)
        results = compare(
            _contenders(problem), inputs, rounds=3, seconds=options.seconds, graph=False
        )
        case = report.make_case(problem, "fp32", False, results)
        case |= verdict(case) | {"title": f"{problem}{', 1 thread' * (threads == 1)}"}
        cases.append(case | {"threads": threads})
        times = ", ".join(f"{row['name']} {row['median_ms']}" for row in case["results"])
        print(f"{case['title']}: {case['lead']}×{' MISSED' * (not case['aim_met'])} ({times} ms)")
        report.write_data(options.out, machine, cases)
    plot(Path(f"{options.out}.png"), machine, cases)
    print(f"Wrote {options.out}.json and {options.out}.png")


if __name__ == "__main__":
    main()
