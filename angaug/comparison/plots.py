"""A comparison as a picture: a panel for each of a benchmark's figures."""

from pathlib import Path
from typing import Any

import numpy as np

from angaug.comparison.plan import Row, Test
from angaug.comparison.results import Results
from angaug.evaluation.results import label
from angaug.plots import figure_at


def plot(results: Results, test: Test, path: Path) -> None:
    """Curves if one number was swept, and else a point for each row."""
    rows, keys = results.rows, results.keys(test)
    curves = all(len(r.swept) == 1 and type(*r.swept.values()) in (int, float) for r in rows)
    across = min(3, len(keys))
    down, height = -(-len(keys) // across), 3.3 if curves else 1 + 0.28 * len(rows)
    with figure_at(path, (1.5 + 3.2 * across, down * height)) as figure:
        for at, key in enumerate(keys):
            axes = figure.add_subplot(down, across, at + 1, title=f"{test.name}: {label(key)}")
            found = [results.mean(row, test, key) for row in rows]
            values = 100 * np.array([each[:3] if each else [np.nan] * 3 for each in found])
            if curves:
                _curves(axes, rows, values)
            else:
                _points(axes, [row.label if at % across == 0 else "" for row in rows], values)
            axes.grid(alpha=0.3)


def _curves(axes: Any, rows: list[Row], values: Any) -> None:
    (name,) = rows[0].swept
    swept = np.array([row.swept[name] for row in rows])
    for variant in dict.fromkeys(row.variant for row in rows):
        own = [at for at in np.argsort(swept) if rows[at].variant == variant]
        axes.plot(swept[own], values[own, 0], marker="o", label=variant)
        axes.fill_between(swept[own], values[own, 1], values[own, 2], alpha=0.15)
    axes.set(xlabel=name, ylabel="%")
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)


def _points(axes: Any, labels: list[str], values: Any) -> None:
    places = np.arange(len(labels))
    axes.hlines(places, values[:, 1], values[:, 2])
    axes.plot(values[:, 0], places, "o")
    axes.set_yticks(places, labels, parse_math=False)
    axes.set(xlabel="%", ylim=(len(labels) - 0.5, -0.5))
