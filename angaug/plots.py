"""Saving a matplotlib figure, and telling one from a photo."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from angaug.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ENDINGS = ("curves.png", "-roc.png", "-cmc.png", "-long-tail.png")  # of the names that we choose


@contextmanager
def figure_at(path: Path, inches: tuple[float, float]) -> Iterator["Figure"]:
    from matplotlib.figure import Figure  # half a second, so not before it is needed

    figure = Figure(figsize=inches, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def is_plot(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"Software\0Matplotlib" in file.read(80)
    return False
