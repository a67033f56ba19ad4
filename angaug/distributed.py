"""Exchanges between the ranks of `torch.distributed`. In a lone process each one does nothing.

Every rank must make the same calls in the same order.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor


def ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if ranks() > 1 else 0


def share(size: int, part: int, parts: int) -> range:
    """Consecutive and nearly equal parts of `range(size)`, the larger ones first."""
    each, rest = divmod(size, parts)
    return range(part * each + min(part, rest), (part + 1) * each + min(part + 1, rest))


def total(tensor: Tensor) -> Tensor:
    """In place."""
    if ranks() > 1:
        dist.all_reduce(tensor)
    return tensor


def largest(tensor: Tensor) -> Tensor:
    """In place."""
    if ranks() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def from_first[Value](value: Value) -> Value:
    """Rank 0's value."""
    values = [value]
    if ranks() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def from_each[Value](value: Value) -> list[Value]:
    values = [value] * ranks()
    if ranks() > 1:
        dist.all_gather_object(values, value)
    return values


def send(value: object, to: int) -> None:
    dist.send_object_list([value], to)


def receive(sender: int) -> Any:
    values = [None]
    dist.recv_object_list(values, sender)
    return values[0]


def numbers(own: Sequence[int], device: torch.device) -> list[list[int]]:
    """For each of these, every rank's value. With several ranks, the host waits for the device."""
    if ranks() == 1:
        return [[number] for number in own]
    table = gather(torch.tensor([own], dtype=torch.int64, device=device), [1] * ranks())
    return cast(list[list[int]], table.T.tolist())


def gather(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Every rank's rows, in the order of the ranks. `sizes` says how many each has.

    All ranks must go on to the same loss. Each then takes its own rows' gradient, times the number
    of ranks, because DDP averages over them.
    """
    return rows if ranks() == 1 else cast(Tensor, _Gather.apply(rows, sizes))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: Sequence[int]) -> Tensor:
        ctx.own = slice(sum(sizes[: rank()]), sum(sizes[: rank() + 1]))
        padded = rows.new_zeros((max(1, *sizes), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0][ctx.own] * ranks(), None


def gather_on_first(rows: Tensor, size: int, device: torch.device) -> Tensor | None:
    """Joins each rank's `share` of `size` rows in rank 0's host memory, one share at a time.

    `device` is where the ranks exchange tensors.
    """
    rows = rows.detach()
    if rank():
        dist.send(rows.to(device).contiguous(), 0)
        return None
    if ranks() == 1:
        return rows.cpu()
    whole = rows.new_empty((size, *rows.shape[1:]), device="cpu")
    whole[: len(rows)] = rows
    for sender in range(1, ranks()):
        theirs = share(size, sender, ranks())
        part = rows.new_empty((len(theirs), *rows.shape[1:]), device=device)
        dist.recv(part, sender)
        whole[theirs.start : theirs.stop] = part
    return whole
