"""Work on many images with every core. OpenCV releases the GIL, so threads are enough."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
from tqdm import tqdm


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each_image[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """In order, with a progress bar."""
    before, pool = cv2.getNumThreads(), ThreadPoolExecutor(cores())
    cv2.setNumThreads(1)
    try:
        with tqdm(total=len(items), desc=label, unit=" images", delay=2, leave=False) as bar:
            for first in range(0, len(items), 4096):  # or millions of futures would wait in memory
                some = items[first : first + 4096]
                # A future for each image would cost a third of what decoding it does.
                tasks = [some[at : at + 8] for at in range(0, len(some), 8)]
                for results in pool.map(lambda task: list(map(work, task)), tasks):
                    bar.update(len(results))
                    yield from results
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(before)
