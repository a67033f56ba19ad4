"""The bench's results as a table, a data file and a plot."""

import datetime
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from angaug.ops.selection import choose
from angaug.plots import figure_at
from angaug.training.hardware import device_name
from bench.compare import Result
from bench.inputs import Problem
from bench.tuning import ALLOCATOR

Case = dict[str, Any]


def describe_machine(device: torch.device, program: str) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "backend": choose("auto", device, torch.float32).description,
        "torch": torch.__version__,
        "allocator": {name: os.environ[name] for name in ALLOCATOR if name in os.environ},
        "date": datetime.date.today().isoformat(),
        "command": " ".join([program, *sys.argv[1:]]),
    }


def make_case(problem: Problem, precision: str, graph: bool, results: list[Result]) -> Case:
    """Ratios are to the first contender."""
    base, rows = results[0].time_ms(), []
    for result in results:
        median = result.time_ms()
        row = {
            "name": result.name,
            "median_ms": median,
            "p20_ms": result.time_ms(0.2),
            "p80_ms": result.time_ms(0.8),
            "ratio": median / base if median and base else None,
            "peak_mib": result.peak_mib,
            "error": result.error,
            "failure": result.failure or None,
        }
        rows.append({k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()})
    title = f"{problem}, {precision}{', CUDA graph' if graph else ''}"
    return {
        "title": title,
        **problem.size._asdict(),
        "precision": precision,
        "graph": graph,
        "results": rows,
    }


def table(case: Case) -> str:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [["", "median ms", "20–80%", f"× {case['results'][0]['name']}", "peak MiB", "error"]]
    for row in case["results"]:
        rows.append([
            row["name"],
            row["failure"] or f"{row['median_ms']:,g}",
            "" if row["failure"] else f"{row['p20_ms']:,g}–{row['p80_ms']:,g}",
            cell(row["ratio"], "{:.2f}"),
            cell(row["peak_mib"], "{:,.0f}"),
            cell(row["error"], "{:.0e}"),
        ])  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in rows
    ]
    return "\n".join([case["title"], "", *lines])


def write_data(stem: Path, machine: dict[str, Any], cases: list[Case]) -> None:
    """A line for each case."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    data = f'{{"machine": {json.dumps(machine)}, "cases": [\n{lines}\n]}}\n'
    Path(f"{stem}.json").write_text(data, encoding="utf-8")


def plot(stem: Path, machine: dict[str, Any], cases: list[Case]) -> None:
    with figure_at(Path(f"{stem}.png"), (7.5, 0.5 + 2.2 * len(cases))) as figure:
        title = f"Forward plus backward on {machine['device']}, {machine['threads']} threads"
        figure.suptitle(title)
        for axes, case in zip(figure.subplots(len(cases), squeeze=False)[:, 0], cases, strict=True):
            rows = case["results"][::-1]
            bars = axes.barh(
                [row["name"] for row in rows],
                [row["median_ms"] or 0 for row in rows],
                color=["C1" if row["name"].startswith("fused") else "0.65" for row in rows],
            )
            labels = [row["failure"] or f"{row['median_ms']:,g} ms" for row in rows]
            axes.bar_label(bars, labels, padding=3, parse_math=False)
            axes.set_title(case["title"], fontsize="medium")
            axes.margins(x=0.17)
