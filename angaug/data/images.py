"""From an image file's bytes to the network's input."""

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SIDE = 112
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm")

Pixels = NDArray[np.uint8]  # (height, width, 3), RGB


class UnreadableImage(Exception):
    """The bytes are not a whole image."""


def decode(data: bytes) -> Pixels:
    """Grey, palette, RGBA, CMYK, 16-bit and EXIF-rotated images all come out as upright RGB."""
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    except cv2.error:  # no bytes, or a header that claims over 2^30 pixels
        pixels = None
    if pixels is None:
        raise UnreadableImage("not an image, or cut short" if data else "the file is empty")
    return np.asarray(pixels, np.uint8)


def could_be_aligned(pixels: Pixels) -> bool:
    """Whether the image has a size that aligned crops come in. LFW's originals are 250×250."""
    height, width = pixels.shape[:2]
    return height == width and (width <= 128 or width % SIDE == 0)


def resize(pixels: Pixels, side: int) -> Pixels:
    if pixels.shape[:2] == (side, side):
        return pixels
    shrinks = min(pixels.shape[:2]) > side
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (side, side), interpolation=method), np.uint8)


def to_input(pixels: Tensor) -> Tensor:
    """(B, side, side, 3) bytes as (B, 3, side, side) floats in [-1, 1], red first."""
    return pixels.permute(0, 3, 1, 2).float().sub_(127.5).div_(127.5)
