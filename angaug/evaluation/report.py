"""A result as a table, as JSON and as plots."""

from pathlib import Path
from typing import Any

from angaug.evaluation.results import Result, label
from angaug.plots import figure_at

_AXES = {"roc": ("false accept rate", "true accept rate"), "cmc": ("rank", "identification rate")}


def as_json(name: str, result: Result) -> dict[str, Any]:
    spreads = {key: each.spread() for key, each in result.figures.items() if each.value is not None}
    unresolved = [key for key in result.figures if key not in spreads]
    about = {"spread": spreads, "unresolved": unresolved, "counts": result.counts}
    return {"benchmark": name, **result.values(), **about}


def table(report: dict[str, Any], result: Result) -> str:
    counts = [f"{n:,} {key.replace('_', ' ')}" for key, n in result.counts.items() if n]
    lines = [report["benchmark"], ", ".join(counts), ""]
    for key in result.figures:
        spread = report["spread"].get(key, {})
        shown = "too few pairs to resolve" if report[key] is None else f"{report[key]:7.2%}"
        if "std" in spread:
            shown += f"   ± {100 * spread['std']:.2f} (standard deviation over folds)"
        elif spread:
            shown += f"   {spread['low']:.2%} to {spread['high']:.2%} (95%, resampling identities)"
        lines.append(f"  {label(key):26}{shown}")
    return "\n".join(lines)


def plot(name: str, result: Result, stem: Path) -> list[Path]:
    paths = []
    for kind, (x, y) in result.curves.items():
        paths.append(stem.with_name(f"{stem.name}-{kind}.png"))
        with figure_at(paths[-1], (5, 3.6)) as figure:
            axes = figure.add_subplot(xlabel=_AXES[kind][0], ylabel=_AXES[kind][1], ylim=(0, 1.01))
            axes.plot(x[x > 0], y[x > 0], drawstyle="steps-post")
            axes.set_xscale("log")
            axes.set_title(name, parse_math=False)
            axes.grid(alpha=0.3)
    return paths
