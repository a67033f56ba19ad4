"""Saving a matplotlib figure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from angaug.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def figure_at(path: Path, inches: tuple[float, float]) -> Iterator["Figure"]:
    from matplotlib.figure import Figure  # half a second, so not before it is needed

    figure = Figure(figsize=inches, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
