"""The most float32 operations a second that these cores can do."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from bench.library import compiled

_STEPS = 20_000_000  # about 40 ms
# Twelve independent chains of multiply-adds, in the widest registers, with no memory traffic.
_SOURCE = """
#if defined(__AVX512F__)
enum { kLanes = 16 };
#elif defined(__AVX__)
enum { kLanes = 8 };
#else
enum { kLanes = 4 };
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));
volatile Vec seen;

extern "C" long spin(long steps) {
  Vec chains[12], x = seen;
  for (Vec& chain : chains) chain = seen;
  for (long step = 0; step < steps; ++step)
    for (Vec& chain : chains) chain = chain * x + x;
  for (Vec& chain : chains) seen = chain;
  return steps * 12 * kLanes * 2;
}
"""


def peak_gflops(threads: int) -> float:
    """The best of ten tries."""
    with compiled(_SOURCE) as library:
        spin = ctypes.CDLL(library).spin
    spin.argtypes, spin.restype = [ctypes.c_long], ctypes.c_long
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            flops = sum(pool.map(spin, [_STEPS] * threads))
            rates.append(flops / (time.perf_counter() - start) / 1e9)
    return max(rates)
