"""Large CPU arrays that take over the memory of those before them.

A step frees an array of the weight's size and soon asks for another. malloc would hand the first
back to the system, and faulting the pages in again can take as long as computing their values.
"""

import math
import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**20  # bytes
_HUGE_PAGE = 2**21
_KEPT = 2**25  # as in glibc. Offering a smaller block back costs a few percent of a call
_spare: dict[int, list[mmap.mmap]] = {}  # by size


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, for float32 on the CPU."""
    count = math.prod(shape)
    if 4 * count < _LARGE or type(like) not in (Tensor, torch.nn.Parameter):  # or is being traced
        return like.new_empty(shape)
    size = -(-4 * count // _HUGE_PAGE) * _HUGE_PAGE
    try:
        block = _spare[size].pop()
    except (KeyError, IndexError):
        release()  # so that spare memory never adds to the most that was in use at once
        block = _new_block(size)
    array = np.frombuffer(block, np.float32, count)
    weakref.finalize(array, _keep, block).atexit = False
    return torch.from_numpy(array.reshape(shape))


def release() -> None:
    _spare.clear()


def _new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"can't allocate memory: {size:,} bytes") from error
    _advise(block, "MADV_HUGEPAGE")
    return block


def _keep(block: mmap.mmap) -> None:
    if len(block) > _KEPT:
        _advise(block, "MADV_FREE")  # the system may take the pages if it runs short
    _spare.setdefault(len(block), []).append(block)


def _advise(block: mmap.mmap, advice: str) -> None:
    with suppress(AttributeError, OSError):  # not every system has it
        block.madvise(getattr(mmap, advice))
