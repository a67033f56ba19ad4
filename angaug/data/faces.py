"""What every source of face images provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from angaug.data.images import Pixels


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """How to tell the user which image this is."""

    @abstractmethod
    def pixels(self, index: int) -> Pixels:
        """Raises `UnreadableImage` if this image alone is damaged."""


class _Chosen(Images):
    def __init__(self, images: Images, indices: NDArray[np.int64]) -> None:
        self.images, self.indices = images, indices

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.images.name(int(self.indices[index]))

    def pixels(self, index: int) -> Pixels:
        return self.images.pixels(int(self.indices[index]))


class Faces:
    """Images with identities. `labels` count from 0, and index `identities`."""

    def __init__(self, images: Images, labels: NDArray[np.int64], identities: Sequence[str]):
        self.images, self.labels, self.identities = images, labels, identities

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.labels, minlength=len(self.identities))

    def only(self, kept: NDArray[np.bool_]) -> "Faces":
        """`kept` has an entry for each identity."""
        indices = np.flatnonzero(kept[self.labels])
        names = [name for name, keep in zip(self.identities, kept.tolist(), strict=True) if keep]
        return Faces(
            _Chosen(self.images, indices), (kept.cumsum() - 1)[self.labels[indices]], names
        )
