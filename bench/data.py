"""Times reading and scoring at full size: `python -m bench.data [CASE...]`. Needs Linux.

Each case has a process of its own, and its memory is that whole process's peak.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from angaug.data.augment import ImageAugmentation
from angaug.data.demo import demo_sets
from angaug.data.images import SIDE, to_input
from angaug.data.loader import Loader, shuffled
from angaug.data.readers import read_faces
from angaug.evaluation import ijb_bc, report
from angaug.evaluation.all_pairs import all_pairs
from angaug.evaluation.embedding import Vectors, normalise
from angaug.evaluation.megaface import challenge
from angaug.evaluation.results import Integers, Result
from angaug.training.hardware import keep_freed_memory
from bench.measure import proc_bytes
from bench.packs import write_pack


def loader(folder: Path) -> str:
    """Decode, mirror, affine, colour jitter and scaling, at 112×112, with no cache."""
    import torchvision
    from torchvision.transforms import InterpolationMode, transforms, v2

    drawn = demo_sets()[0]
    for index, label in enumerate(drawn.labels[:2560].tolist()):
        (folder / str(label)).mkdir(exist_ok=True)
        cv2.imwrite(str(folder / f"{label}/{index}.jpg"), drawn.images.pixels(index))
    faces, augment = read_faces(folder), ImageAugmentation(rotation=5, crop=0.05, jitter=0.1)

    def ours(workers: int) -> Iterable[object]:
        order = shuffled(len(faces), 128, 0, range(20))
        batches = Loader(faces.images, SIDE, workers=workers).batches(order)
        return (augment(to_input(batch.pixels), torch.Generator()) for batch in batches)

    def theirs(tensors: bool, workers: int) -> Iterable[object]:
        t = v2 if tensors else transforms
        affine = t.RandomAffine(5, (0.025, 0.025), (0.95, 1.05), None, InterpolationMode.BILINEAR)
        as_float = v2.ToDtype(torch.float32, scale=True) if tensors else t.ToTensor()
        steps = [t.RandomHorizontalFlip(), affine, t.ColorJitter(0.1, 0.1), as_float]
        options = {"loader": torchvision.io.decode_image} if tensors else {}
        pipeline = t.Compose([*steps, t.Normalize([0.5], [0.5], inplace=True)])
        images = torchvision.datasets.ImageFolder(folder, pipeline, **options)
        return torch.utils.data.DataLoader(images, 128, shuffle=True, num_workers=workers)

    kinds: dict[str, Callable[[int], Iterable[object]]]
    kinds = {"angaug": ours, "PIL": partial(theirs, False), "v2": partial(theirs, True)}
    rates: dict[tuple[str, int], list[float]] = {}
    for _, name, workers in itertools.product(range(3), kinds, (0, 1, 2)):
        start = time.perf_counter()
        count = 128 * sum(1 for _ in kinds[name](workers))
        rates.setdefault((name, workers), []).append(count / (time.perf_counter() - start))
    best = {k: max(statistics.median(rates[k, workers]) for workers in (0, 1, 2)) for k in kinds}
    ratio = best["angaug"] / max(best["PIL"], best["v2"])
    return ", ".join(f"{k} {v:,.0f} images/s" for k, v in best.items()) + f": {ratio:.1f}×"


def recordio(folder: Path, header: bool) -> str:
    """Five million images of one pixel and 100,000 identities, read from the page cache."""
    image = cv2.imencode(".bmp", np.zeros((1, 1, 3), np.uint8))[1].tobytes()
    write_pack(folder, ((index // 50, image) for index in range(5_000_000)), header=header)
    start = time.perf_counter()
    faces = read_faces(folder)
    opened = f"{len(faces.counts):,} identities open in {time.perf_counter() - start:.1f} s"
    if not header:
        return opened
    order, sizes = shuffled(len(faces), 500, 0, range(10_000)), []
    for step, _ in enumerate(Loader(faces.images, 1, workers=2).batches(order)):
        if step in (100, 9900):
            workers = multiprocessing.active_children()
            sizes.append(max(proc_bytes(f"{w.pid}/smaps_rollup", "Private_Dirty") for w in workers))
    start_mib, end_mib = (size / 2**20 for size in sizes)
    return f"{opened}; a worker's own memory over an epoch: {start_mib:.0f} to {end_mib:.0f} MiB"


def _people(labels: Integers) -> Vectors:
    centres = torch.randn(int(labels.max()) + 1, 512)
    return normalise(torch.randn(len(labels), 512).mul_(2.2).add_(centres[labels]).numpy())


def _timed(score: Callable[[], Result]) -> str:
    start = time.perf_counter()
    shown = report.as_json("", score())  # with the intervals
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{seconds:.1f} s, {peak * 1024 / 1e9:.2f} GB (TAR at FAR 1e-2 {shown['tar@far=0.01']:.3f})"
    )


def megaface(folder: Path) -> str:
    """3,530 probes against a million distractors, 512 wide."""
    labels = np.arange(3530) % 80
    probes, distractors = _people(labels), normalise(torch.randn(10**6, 512).numpy())
    return _timed(lambda: challenge(probes, labels, distractors, np.ones(10**6, bool)))


def ijb_c(folder: Path) -> str:
    """469,375 faces, 23,124 templates and 15.7 million pairs, from reading the lists onwards."""
    random, gallery, probes, faces = np.random.default_rng(0), 3531, 19_593, 469_375
    templates, subjects = (
        np.arange(faces) % (gallery + probes),
        np.arange(gallery + probes) % gallery,
    )
    (meta := folder / "meta").mkdir()
    points = "38 52 74 52 56 72 42 92 71 92 0.9"
    names = "".join(f"{i}.jpg {points}\n" for i in range(faces))
    (meta / "ijbc_name_5pts_score.txt").write_text(names)
    rows = "".join(f"{i}.jpg {t} {i // 3}\n" for i, t in enumerate(templates.tolist()))
    (meta / "ijbc_face_tid_mid.txt").write_text(rows)
    with (meta / "ijbc_template_pair_label.txt").open("w") as file:
        for probe in range(gallery, gallery + probes):
            others = (probe + random.integers(1, gallery, 800)) % gallery
            file.write(f"{probe % gallery} {probe} 1\n")
            file.writelines(f"{other} {probe} 0\n" for other in others.tolist())
    vectors, readable = _people(subjects[templates]), np.ones(faces, bool)
    return _timed(lambda: ijb_bc.IjbBC(meta / "ijbc_face_tid_mid.txt").score(vectors, readable))


def pairs_50k(folder: Path) -> str:
    """All pairs of 50,000 images, 512 wide."""
    labels = np.arange(50_000) // 10
    return _timed(partial(all_pairs, _people(labels), labels))


CASES: dict[str, Callable[[Path], str]] = {
    "loader": loader,
    "recordio": partial(recordio, header=True),
    "recordio-shuffled": partial(recordio, header=False),
    "megaface": megaface,
    "ijb-c": ijb_c,
    "all-pairs": pairs_50k,
}


def _run(name: str) -> str:
    keep_freed_memory()  # as the commands do; the rivals gain from it too
    multiprocessing.set_start_method("fork", force=True)
    with tempfile.TemporaryDirectory() as folder:
        return CASES[name](Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.data", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{name}: {pool.submit(_run, name).result()}", flush=True)


if __name__ == "__main__":
    main()
