"""The picture of a run's curves."""

from pathlib import Path
from typing import Any

from angaug.plots import figure_at


def plot_curves(history: list[dict[str, Any]], scores: dict[str, str], path: Path) -> None:
    panels = {
        "Training loss": {"loss": "loss"},
        "Validation": scores,
        "Mean cosine": {"label_cosine": "to its own centre", "mean_cosine": "to all centres"},
        "Draws": {"covariance_trace": "tr Σ", "spread": "λ · tr Σ"},
    }
    logged = {key for row in history for key, value in row.items() if value is not None}
    panels = {title: curves for title, curves in panels.items() if logged & curves.keys()}
    with figure_at(path, (3.8 * max(1, len(panels)), 3.3)) as figure:
        for position, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), position, title=title, xlabel="epoch")
            for key, label in curves.items():
                if key in logged:
                    points = [
                        (row["epoch"], row[key]) for row in history if row.get(key) is not None
                    ]
                    marker = "o" if len(points) < 20 else ""
                    axes.plot(*zip(*points, strict=True), marker=marker, markersize=3, label=label)
            axes.grid(alpha=0.3)
            if len(curves) > 1:
                axes.legend(fontsize="small")
