"""The sharded head's whole step, with SGD and momentum: `python -m bench.scale`.

With one rank it gives the time and the memory. With several, on this machine's CPU, it sets the
memory and the bytes exchanged beside the formulas of docs/scale.md.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from angaug import ShardedMarginHead
from bench.measure import proc_bytes


class Case(NamedTuple):
    classes: int
    sample_rate: float
    ranks: int
    rows: int  # over all ranks
    draws: int = 60
    width: int = 512

    def bytes_sent(self) -> float:
        """By each rank, in a step."""
        each = 12 * self.rows * self.width + 32 * self.rows * self.draws + 8 * self.width**2
        return (self.ranks - 1) / self.ranks * each

    def bytes_held(self) -> float:
        """By each rank, at the peak."""
        own, products = self.classes / self.ranks, 4 * (self.rows + self.draws)
        used: float = 4 * self.width + products
        if self.sample_rate < 1:
            used = self.sample_rate * (12 * self.width + products)
        return own * (8 * self.width + used) + 10 * self.classes


def _loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def _measure(rank: int, case: Case, steps: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}/ranks", rank=rank, world_size=case.ranks)
    torch.set_num_threads(max(1, torch.get_num_threads() // case.ranks))

    def run(classes: int, steps: int) -> tuple[float, float]:
        counts = torch.full((classes,), 5).index_fill_(0, torch.tensor([0]), 50)  # all but one rare
        head = ShardedMarginHead(case.width, counts, count=case.draws, sample_rate=case.sample_rate)
        sgd = torch.optim.SGD(head.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True)
        head.update_sampled_rows_only(sgd)
        times, sent = [], []
        for _ in range(steps + 1):
            rows = torch.randn(case.rows // case.ranks, case.width, requires_grad=True)
            dist.barrier()
            start, before = time.perf_counter(), _loopback_bytes()
            dist.barrier()
            head(rows, torch.randint(classes, (len(rows),)), 0.5).backward()
            sgd.step()
            sgd.zero_grad()
            dist.barrier()
            times.append(time.perf_counter() - start)
            sent.append((_loopback_bytes() - before) / case.ranks)
        return statistics.median(times[1:]), statistics.median(sent[1:])

    run(1000, 1)  # loads the libraries
    base = proc_bytes("self/status", "VmRSS")
    seconds, sent = run(case.classes, steps)
    peak = proc_bytes("self/status", "VmHWM")
    if rank == 0:
        cells = [f"{case.classes:,}", case.sample_rate, case.ranks, f"{seconds:.3f}"]
        cells += [f"{size / 1e9:.2f}" for size in (peak, peak - base, case.bytes_held())]
        cells += [f"{size / 1e6:.2f}" for size in (sent, case.bytes_sent())]
        print(*cells, sep=" | ", flush=True)
    dist.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--sample-rate", type=float, nargs="+", default=[1.0, 0.1])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args(argv)
    print(
        "classes | rate | ranks | s | GB: process | head | formula | MB sent | formula", flush=True
    )
    for sizes in itertools.product(options.classes, options.sample_rate, options.ranks):
        case = Case(*sizes, rows=options.batch_size)
        with tempfile.TemporaryDirectory() as store:
            torch.multiprocessing.spawn(_measure, (case, options.steps, store), case.ranks)


if __name__ == "__main__":
    main()
