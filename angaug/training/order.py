"""Which images each step trains on: a function of the seed and the step alone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from angaug.data.faces import Faces
from angaug.data.loader import Indices, shuffled
from angaug.training.config import Config


class Order:
    """A round is one pass over each pool: all the images, or the normal and then the rare ones."""

    def __init__(self, faces: Faces, config: Config, batch_size: int) -> None:
        counts, self.batch_size, self.seed = faces.counts[faces.labels], batch_size, config.seed
        self.rare: NDArray[np.bool_] = counts <= config.rare_threshold  # of each image
        repeats = np.where(self.rare, -(-config.oversample // counts), 1)
        self.pools = [np.repeat(np.arange(len(faces)), repeats)]
        if config.passes == "alternate" and self.rare.any() and not self.rare.all():
            rare = self.rare[self.pools[0]]
            self.pools = [self.pools[0][~rare], self.pools[0][rare]]
        self.lengths = [max(1, len(pool) // batch_size) for pool in self.pools]

    def in_rare_pass(self, step: int) -> bool:
        return step % sum(self.lengths) >= self.lengths[0]

    def progress(self, step: int, steps: int) -> float:
        """t/T. With alternating passes, the paper counts it in rounds."""
        unit = sum(self.lengths) if len(self.pools) > 1 else 1
        return (step // unit + 1) / -(-steps // unit)

    def batches(self, steps: range) -> Iterator[Indices]:
        rounds, position = divmod(steps.start, sum(self.lengths))
        streams = []
        for pool, length in zip(self.pools, self.lengths, strict=True):
            taken = rounds * length + min(max(position, 0), length)
            size = min(self.batch_size, len(pool))
            streams.append(shuffled(len(pool), size, self.seed, range(taken, taken + len(steps))))
            position -= length
        for step in steps:
            which = int(self.in_rare_pass(step))
            yield self.pools[which][next(streams[which])]
