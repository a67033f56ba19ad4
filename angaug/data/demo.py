"""Drawn faces for the demo. Shapes and colours make an identity; pose, light, expression, glasses
and background change from one image to the next."""

import cv2
import numpy as np
from numpy.typing import NDArray

from angaug.data.faces import Faces, Images
from angaug.data.images import SIDE, Pixels

_TRAITS = 18


class DrawnImages(Images):
    def __init__(self, labels: NDArray[np.int64], seed: int) -> None:
        self.labels, self.seed = labels, seed
        self.traits = np.random.default_rng(seed).uniform(-1, 1, (labels.max() + 1, _TRAITS))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return f"drawn image {index}"

    def pixels(self, index: int) -> Pixels:
        return _draw(self.traits[self.labels[index]], np.random.default_rng([self.seed, 1, index]))


def demo_sets() -> tuple[Faces, Faces]:
    """A long-tailed training set, and a validation set of other identities."""
    tail = np.maximum(1, 260 * np.arange(3, 803) ** -0.75).astype(np.int64)
    return _faces(tail, seed=1), _faces(np.full(100, 5), seed=2)


def _faces(counts: NDArray[np.int64], seed: int) -> Faces:
    labels = np.repeat(np.arange(len(counts)), counts)
    names = [f"drawn-{seed}-{label}" for label in range(len(counts))]
    return Faces(DrawnImages(labels, seed), labels, names)


def _draw(traits: NDArray[np.float64], random: np.random.Generator) -> Pixels:
    t = traits + random.normal(0, 0.08, _TRAITS)
    turn, smile, blink = random.uniform(-1, 1, 3)
    image = cv2.resize(random.integers(0, 256, (3, 3, 3), dtype=np.uint8), (SIDE, SIDE))

    def oval(x: float, y: float, width: float, height: float, colour: NDArray, **how: int) -> None:
        cv2.ellipse(
            image,
            (round(16 * (56 + x)), round(16 * y)),  # in sixteenths of a pixel
            (round(16 * abs(width)), round(16 * abs(height))),
            how.get("tilt", 0),
            0,
            how.get("arc", 360),
            colour.tolist(),
            how.get("line", -1),
            cv2.LINE_AA,
            4,
        )

    skin = np.array([190, 145, 115]) + 45 * t[0] + 12 * t[1] * np.array([1, 0, -1])
    hair = np.array([100, 75, 55]) * (1.1 + 0.9 * t[2]) + 25 * t[3] * np.array([1, 0, -1])
    oval(0, 48, 44 + 4 * t[4], 44 + 4 * t[5], hair)
    oval(turn, 64 + 3 * t[6], 36 + 5 * t[7], 44 - 4 * t[6], skin)
    for side in (-1, 1):
        x, size = side * (17 + 3 * t[8]) + 4 * turn, 7 + 2 * t[9]
        oval(x, 52, size, size * (0.55 + 0.12 * blink), np.full(3, 235))
        oval(
            x + turn, 52, size / 2, size / 2, np.array([70, 80, 80]) + 60 * t[10] * np.r_[-1, 0, 1]
        )
        oval(x, 41 + 2 * t[11], size + 2, 2 + t[12], hair * 0.7, tilt=round(side * 14 * t[13]))
    oval(6 * turn, 68 + 2 * t[14], 6 + 3 * t[15], 8 + 3 * t[14], skin * 0.78)
    lips = skin * np.array([0.9, 0.55, 0.55])
    oval(4 * turn, 88, 13 + 4 * t[16], 4 + 3 * smile, lips, arc=180, line=round(4 + 2 * t[17]))
    if random.random() < 0.2:
        for side in (-1, 1):
            oval(side * 17 + 4 * turn, 52, 13, 10, np.full(3, 30), line=2)

    pose = cv2.getRotationMatrix2D((56, 60), random.uniform(-8, 8), random.uniform(0.94, 1.06))
    image = cv2.warpAffine(image, pose, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    corners = random.uniform(0.5, 1.25, (2, 2, 1)) * random.uniform(0.88, 1.12, 3)
    light = cv2.resize(corners.astype(np.float32), (SIDE, SIDE))
    return np.asarray(cv2.multiply(image, light, dtype=cv2.CV_8U), np.uint8)
