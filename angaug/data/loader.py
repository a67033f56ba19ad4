"""Batches of decoded images. A damaged image is named, counted and left out, never replaced."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from angaug.data.faces import Images
from angaug.data.images import SIDE, Pixels, UnreadableImage, could_be_aligned, resize
from angaug.errors import InputError

Indices = NDArray[np.int64]
_CACHE_BYTES = 2**30


class Decoded(NamedTuple):
    pixels: Tensor  # (B, side, side, 3) uint8
    indices: Tensor  # (B,): the images asked for, less the unreadable ones
    unreadable: dict[int, str]  # index: reason
    refusal: str  # an error, as text, since a worker's exception would arrive with a traceback


class Loader(Dataset[Decoded]):
    def __init__(
        self,
        images: Images,
        side: int,
        *,
        workers: int = 0,
        assume_aligned: bool = False,
        cache: bool = False,
    ) -> None:
        """With `cache` and no workers, a set that fits 1 GiB is decoded only once."""
        self.images, self.side = images, side
        self.workers, self.assume_aligned = workers, assume_aligned
        self.unreadable: dict[int, str] = {}
        fits = cache and not workers and len(images) * side * side * 3 <= _CACHE_BYTES
        self._cache: dict[int, Pixels] | None = {} if fits else None

    def check(self) -> list[float]:
        """Reads a sample, so that the wrong kind of data is refused before any work is done.

        Returns the brightness of each of its images.
        """
        sample = np.unique(np.linspace(0, len(self.images) - 1, 32).astype(np.int64))
        return self._account(self[sample]).pixels.float().mean((1, 2, 3)).tolist()

    def batches(self, order: Iterable[Indices], *, pin: bool = False) -> Iterator[Decoded]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=order,
            num_workers=self.workers,
            # Any other way, each pass would pickle the set and import torch in every worker.
            multiprocessing_context="fork" if self.workers and sys.platform == "linux" else None,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or it would take a number from the global one
        )
        return map(self._account, loader)

    def __getitem__(self, indices: Indices) -> Decoded:
        pixels = np.empty((len(indices), self.side, self.side, 3), np.uint8)
        kept: list[int] = []
        unreadable, refusal = {}, ""
        try:
            for index in indices.tolist():
                try:
                    pixels[len(kept)] = self._read(index)
                    kept.append(index)
                except UnreadableImage as error:
                    unreadable[index] = str(error)
        except InputError as error:
            refusal = str(error)
        batch = torch.from_numpy(pixels[: len(kept)])
        return Decoded(batch, torch.tensor(kept, dtype=torch.int64), unreadable, refusal)

    def _read(self, index: int) -> Pixels:
        if self._cache is not None and index in self._cache:
            return self._cache[index]
        pixels = self.images.pixels(index)
        if not (self.assume_aligned or could_be_aligned(pixels)):
            raise InputError(
                f"{self.images.name(index)} is {pixels.shape[1]}x{pixels.shape[0]}, but aligned "
                f"face crops are {SIDE}x{SIDE}, and other images give a worse model. Run "
                "`angaug align SRC DST` first, or pass --assume-aligned to resize them as they are"
            )
        pixels = resize(pixels, self.side)
        if self._cache is not None:
            self._cache[index] = pixels
        return pixels

    def _account(self, batch: Decoded) -> Decoded:
        if batch.refusal:
            raise InputError(batch.refusal)
        total = len(self.images)
        for index, reason in batch.unreadable.items():
            if index in self.unreadable:
                continue
            self.unreadable[index] = reason
            last = f"{self.images.name(index)}: {reason}"
            if len(self.unreadable) > min(max(10, total // 200), total // 2):
                raise InputError(
                    f"too many images are unreadable ({len(self.unreadable)} of {total} so far). "
                    f"The last was {last}"
                )
            tqdm.write(f"warning: leaving out {last}", file=sys.stderr)
        return batch


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    os.setpgrp()  # so that Ctrl-C reaches the trainer alone, which first finishes its step


def in_order(images: int, batch_size: int) -> list[Indices]:
    return [np.arange(at, min(at + batch_size, images)) for at in range(0, images, batch_size)]


def shuffled(images: int, batch_size: int, seed: int, steps: range) -> Iterator[Indices]:
    """The batches of these steps, a function of the seed and the step alone.

    Each epoch is a new permutation. What does not fill its last batch waits for another epoch.
    """
    per_epoch, order = images // batch_size, None
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if order is None or position == 0:
            order = np.random.default_rng([seed, epoch]).permutation(images)
        yield order[position * batch_size : (position + 1) * batch_size]
