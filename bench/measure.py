"""Time and peak memory of a function, on the CPU or a CUDA card."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from angaug.ops import recycling

Step = Callable[[], object]
_LINUX = Path("/proc/self/clear_refs").exists()


def proc_bytes(file: str, key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc", file).read_text())[0])


@contextmanager
def memory_limit(device: torch.device) -> Iterator[None]:
    """Makes running out of memory an exception, where Linux would kill the process."""
    if device.type != "cpu" or not _LINUX:
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = proc_bytes("self/status", "VmData") + proc_bytes("meminfo", "MemAvailable") * 4 // 5
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def peak_mib(step: Step, device: torch.device) -> float | None:
    """Beyond what is held before the call. On the CPU, resident memory, which misses nothing."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    if device.type != "cpu" or not _LINUX:
        return None
    recycling.release()  # or memory that was kept would be reused unseen
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = proc_bytes("self/status", "VmRSS")
    result = step()
    peak = proc_bytes("self/status", "VmHWM")
    del result
    return (peak - before) / 2**20


def graphed(step: Step) -> Step:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def times_ms(step: Step, device: torch.device, seconds: float) -> list[float]:
    """Samples for about this long, after a warm-up. Short steps are timed in runs of about 2 ms."""

    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1e3 * (time.perf_counter() - start) / repeats

    timed(1)
    samples = [timed(1)]
    repeats, end = max(1, int(2 / samples[0])), time.perf_counter() + seconds
    while time.perf_counter() + samples[0] / 1e3 < end:
        samples.append(timed(repeats))
    return samples
