"""`angaug inspect`: a set's long tail, and what is wrong with its images."""

import hashlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from angaug.data.faces import Faces
from angaug.data.folder import ImageFiles
from angaug.data.images import SIDE, UnreadableImage, could_be_aligned
from angaug.data.parallel import each_image
from angaug.plots import figure_at


def long_tail(faces: Faces, rare_threshold: int) -> dict[str, dict[str, int]]:
    rare = faces.counts <= rare_threshold
    kinds = {"normal": faces.counts[~rare], "rare": faces.counts[rare], "all": faces.counts}
    return {k: {"identities": len(each), "images": int(each.sum())} for k, each in kinds.items()}


def describe_long_tail(faces: Faces, rare_threshold: int) -> list[str]:
    notes = {
        "normal": f"over {rare_threshold} images each",
        "rare": f"at most {rare_threshold}; {(faces.counts == 1).sum():,} have one",
        "all": f"median {np.median(faces.counts):g}, most {faces.counts.max():,}",
    }
    return [
        f"  {kind:8}{size['identities']:>9,} identities {size['images']:>11,} images  {notes[kind]}"
        for kind, size in long_tail(faces, rare_threshold).items()
    ]


def plot_long_tail(faces: Faces, rare_threshold: int, path: Path) -> None:
    counts = np.sort(faces.counts)[::-1]
    edges = np.r_[0, np.flatnonzero(np.diff(counts)) + 1, len(counts)]  # a step for each count
    with figure_at(path, (6.5, 3.6)) as figure:
        axes = figure.add_subplot(xlabel="identities, most images first", ylabel="images")
        steps = counts[edges[:-1]]
        for name, chosen in (("normal", steps > rare_threshold), ("rare", steps <= rare_threshold)):
            axes.stairs(np.where(chosen, steps, 0.5), edges, baseline=0.5, fill=True, label=name)
        axes.set(yscale="log", ylim=(0.5, None), title="The long tail")
        axes.legend()


def find_problems(faces: Faces, sample: int | None = None) -> dict[str, list[str]]:
    """Reads every image, or `sample` of them spread evenly."""
    images, problems = faces.images, defaultdict(list)
    indices = range(0, len(images), max(1, len(images) // (sample or len(images))))

    def examine(index: int) -> tuple[str, str, int]:
        try:
            pixels = images.pixels(index)
        except UnreadableImage as error:
            return "unreadable, and left out", str(error), index  # an index is no other's digest
        digest = int.from_bytes(hashlib.sha1(pixels.data).digest()[:8], signed=True)
        if pixels.shape[:2] == (SIDE, SIDE):
            return "", "", digest
        kind = "resized" if could_be_aligned(pixels) else "not aligned (see `angaug align`)"
        return kind, f"{pixels.shape[1]}x{pixels.shape[0]}", digest

    digests = np.empty(len(indices), np.int64)
    for at, (kind, detail, digests[at]) in enumerate(each_image(examine, indices, "reading")):
        if kind:
            problems[kind].append(f"{images.name(indices[at])}: {detail}")

    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    for at in np.flatnonzero(firsts[groups] != np.arange(len(digests))).tolist():
        copy, original = indices[at], indices[firsts[groups[at]]]
        same = faces.labels[copy] == faces.labels[original]
        kind = "repeated within an identity" if same else "the same picture under two identities"
        problems[kind].append(f"{images.name(copy)} = {images.name(original)}")
    return problems


def unused_entries(folder: Path, faces: Faces) -> list[str]:
    """What lies at the top of a folder of identities and is not one."""
    if not (isinstance(faces.images, ImageFiles) and folder.is_dir()):
        return []
    used = set(faces.identities)
    return sorted(str(p) for p in folder.iterdir() if p.name not in used and p.name[0] != ".")
