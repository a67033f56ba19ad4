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


class Faces:
    """Images with identities. `labels` count from 0, and index `identities`."""

    def __init__(self, images: Images, labels: NDArray[np.int64], identities: Sequence[str]):
        self.images, self.labels, self.identities = images, labels, identities

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.labels, minlength=len(self.identities))
