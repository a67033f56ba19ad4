"""Running a backbone over images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from angaug.data.faces import Images
from angaug.data.images import SIDE, Pixels, UnreadableImage, decode, to_input
from angaug.data.loader import Indices, Loader, in_order
from angaug.errors import InputError
from angaug.models.backbone import Backbone
from angaug.models.loading import load_backbone

Vectors = NDArray[np.float32]  # (N, D)
Mask = NDArray[np.bool_]


@torch.no_grad()
def embedded_batches(
    backbone: Backbone, loader: Loader, indices: Indices, *, mirror: bool = True
) -> Iterator[tuple[Tensor, Tensor]]:
    """The readable images' indices, and (2, B, D) raw embeddings: theirs and their mirror images'.

    Without `mirror`, (1, B, D).
    """
    device = next((each.device for each in backbone.parameters()), torch.device("cpu"))
    size = backbone.cpu_batch if device.type == "cpu" else 64
    was_training, order = backbone.training, [indices[at] for at in in_order(len(indices), size)]
    backbone.eval()
    with tqdm(total=len(indices), desc="embedding", unit=" images", leave=False, delay=3) as bar:
        for batch in loader.batches(order, pin=device.type == "cuda"):
            if not len(batch.indices):
                continue
            images = to_input(batch.pixels.to(device))
            views = torch.stack([backbone(images), *([backbone(images.flip(3))] if mirror else [])])
            if not views.isfinite().all():
                raise InputError("the model gives embeddings that are not finite")
            yield batch.indices, views
            bar.update(len(images))
    backbone.train(was_training)


def embed(
    backbone: Backbone, loader: Loader, indices: Indices | None = None, *, mirror: bool = True
) -> tuple[Vectors, Mask]:
    """Raw embeddings, each added to its mirror image's, and which images were readable.

    `indices`, in rising order, chooses some of the images. The row of an unreadable one is zero.
    """
    indices = np.arange(len(loader.images)) if indices is None else indices
    vectors = np.zeros((len(indices), backbone.dim), np.float32)
    readable = np.zeros(len(indices), bool)
    for read, views in embedded_batches(backbone, loader, indices, mirror=mirror):
        rows = np.searchsorted(indices, read.numpy())
        vectors[rows], readable[rows] = views.sum(0).cpu().numpy(), True
    return vectors, readable


def normalise(vectors: Vectors) -> Vectors:
    """In place, since there may be a million."""
    vectors /= np.maximum(np.sqrt(np.einsum("nd,nd->n", vectors, vectors)), 1e-12)[:, None]
    return vectors


class _Given(Images):
    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        item = self.items[index]
        return str(item) if isinstance(item, str | os.PathLike) else f"image {index}"

    def pixels(self, index: int) -> Pixels:
        item = self.items[index]
        if isinstance(item, str | os.PathLike):
            try:
                return decode(Path(item).read_bytes())
            except UnreadableImage as error:  # leaving it out would shift the rows after it
                raise InputError(f"{item}: {error}") from None
        pixels = np.asarray(item.convert("RGB") if hasattr(item, "convert") else item)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
            raise InputError(
                f"image {index} must be (height, width, 3) uint8 RGB, "
                f"got {pixels.shape} {pixels.dtype}"
            )
        return pixels


class Embedder:
    """Aligned faces to unit embeddings, whose dot product is the faces' cosine similarity.

    `backbone` is the torch module, from (B, 3, 112, 112) RGB in [-1, 1] to raw embeddings.
    """

    def __init__(self, run: str | os.PathLike[str], device: str | torch.device = "cpu") -> None:
        self.backbone = load_backbone(Path(run)).to(device)

    def __call__(
        self, images: Any, *, mirror: bool = True, assume_aligned: bool = False
    ) -> Vectors:
        """(N, D) for a sequence of paths, PIL images or RGB arrays, and (D,) for one of them."""
        single = isinstance(images, str | os.PathLike) or hasattr(images, "convert")
        single = single or getattr(images, "ndim", None) == 3
        given = _Given([images] if single else list(images))
        loader = Loader(given, SIDE, assume_aligned=assume_aligned)
        units = normalise(embed(self.backbone, loader, mirror=mirror)[0])
        return units[0] if single else units
