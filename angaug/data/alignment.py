"""ArcFace's 112×112 crop, from five landmarks."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from angaug.data import text
from angaug.data.images import SIDE, Pixels
from angaug.errors import InputError

Points = NDArray[np.float64]  # (N, 2): x, y

# The eyes, the nose's tip and the mouth's corners, left before right as seen in the image.
TEMPLATE = np.column_stack(
    [(38.2946, 73.5318, 56.0252, 41.5493, 70.7299), (51.6963, 51.5014, 71.7366, 92.3655, 92.2041)]
)
# Where the corners of YuNet's box fall in the crop, on average over 40 of LFW's photos.
_BOX = np.array([[16.0, 11.0], [96.0, 120.0]])


def similarity(points: Points, goal: Points = TEMPLATE) -> NDArray[np.float64]:
    """The least-squares rotation, scale and shift, as a 2×3 matrix."""
    z, w = points @ [1, 1j], goal @ [1, 1j]
    centred = z - z.mean()
    a = np.vdot(centred, w - w.mean()) / max(np.vdot(centred, centred).real, 1e-9)
    b = w.mean() - a * z.mean()
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def from_box(box: NDArray[np.float64]) -> NDArray[np.float64]:
    """An upright crop of a face of which only x, y, width and height are known."""
    size = np.sqrt(np.prod(np.maximum(box[2:], 1)))
    scale = np.sqrt(np.prod(_BOX[1] - _BOX[0])) / size
    return np.c_[scale * np.eye(2), _BOX.mean(0) - scale * (box[:2] + box[2:] / 2)]


def warp(
    pixels: Pixels, matrix: NDArray[np.float64], side: int = SIDE, *, smooth: bool = True
) -> Pixels:
    """Bilinear, with a black border. `smooth` averages where that alone would skip pixels."""
    scale = np.hypot(*matrix[:, 0])
    factor = int(min(16, 1 / max(scale, 1e-9))) if smooth else 1
    if factor < 2:
        return np.asarray(cv2.warpAffine(pixels, matrix, (side, side)), np.uint8)
    larger = factor * matrix + [0, 0, (factor - 1) / 2]
    crop = cv2.warpAffine(pixels, larger, (factor * side, factor * side))
    return np.asarray(cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA), np.uint8)


def read_landmarks(path: Path) -> tuple[list[str], NDArray[np.float64], NDArray[np.float64]]:
    """Each image's path, (5, 2) landmarks, and detector score, which is 1 if the file has none.

    Files give x1 y1 ... x5 y5 or x1..x5 y1..y5. Only one of the two readings looks like faces.
    """
    form = "an image's path and ten coordinates"

    def parse(line: text.Line) -> tuple[str, list[float]] | None:
        paths, rest = line.images(1)
        if not paths:
            return None
        values = text.numbers(line, rest)
        if line.text[:2] in ("0\t", "1\t") and len(values) in (11, 15):  # .lst: class, box first
            values = values[-10:]
        if len(values) not in (10, 11):
            raise line.error(f"expected {form}")
        return paths[0], [*values, 1.0][:11]

    rows = [row for _, row in text.rows(path, parse, form)]
    values = np.array([row[1] for row in rows])
    readings = [values[:, :10].reshape(-1, 5, 2), values[:, :10].reshape(-1, 2, 5).swapaxes(1, 2)]
    misses = [np.median([_miss(each) for each in reading[:200]]) for reading in readings]
    if min(misses) > 15:
        raise InputError(
            f"{path}: these points do not look like a face's left eye, right eye, nose, and left "
            "and right corners of the mouth, in that order as seen in the image"
        )
    return [row[0] for row in rows], readings[np.argmin(misses)], values[:, 10]


def _miss(points: Points) -> float:
    """How far from the template the points land, in pixels of the crop."""
    matrix = similarity(points)
    return float(np.linalg.norm(points @ matrix[:, :2].T + matrix[:, 2] - TEMPLATE, axis=1).mean())
