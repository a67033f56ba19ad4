"""MegaFace Challenge 1: FaceScrub's probes against up to a million distractors."""

import json
from pathlib import Path

import numpy as np

from angaug.data import text
from angaug.data.folder import ImageFiles
from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors, normalise
from angaug.evaluation.identification import MOST_RANK, from_ranks
from angaug.evaluation.results import Benchmark, Integers, Result
from angaug.evaluation.verification import Verification, similarities

FARS = (1e-2, 1e-4, 1e-6)
_PLACES = (".", "data", "templatelists", "devkit/templatelists")
_BLOCK = 2048  # distractors at a time


def find(root: Path, *patterns: str) -> list[Path]:
    return [path for name in patterns for place in _PLACES for path in (root / place).glob(name)]


def probe_lists(root: Path) -> list[Path]:
    return find(root, "facescrub_lst", "facescrub_features_list.json")


class MegaFace(Benchmark):
    def __init__(self, root: Path, distractor_list: Path | None) -> None:
        """Without a list of distractors, the largest that is there."""
        lists = find(root, "megaface_lst", "megaface_features_list.json_*_1")
        if not (distractor_list or lists):
            raise InputError(f"{root} has no megaface_lst or megaface_features_list.json_<size>_1")
        probes, people = _read(probe_lists(root)[0])
        distractors, _ = _read(distractor_list or max(lists, key=lambda path: path.stat().st_size))
        names, self.labels = np.unique(people, return_inverse=True)
        self.name, self.identities = f"MegaFace, {len(distractors):,} distractors", names.tolist()

        paths = []
        for name, listed in (("facescrub", probes), ("megaface", distractors)):
            if not (
                folders := [each for each in find(root, f"{name}_images", name) if each.is_dir()]
            ):
                raise InputError(f"{root} has no folder {name}_images with the aligned images")
            folder = folders[0].relative_to(root).as_posix()
            paths += [f"{folder}/{path}" for path in listed]
        self.images = ImageFiles(root, paths)

        self.noisy = None
        if noises := find(root, "facescrub_noises.txt", "megaface_noises.txt"):
            if len({path.name for path in noises}) < 2:
                raise InputError(f"{noises[0]} needs the other noise list beside it")
            known = {line.text.rpartition("\t")[2] for path in noises for line in text.lines(path)}
            files = [*(path.rpartition("/")[2] for path in probes), *distractors]
            self.noisy = np.array([name in known for name in files])

    def score(self, vectors: Vectors, readable: Mask) -> Result:
        units, count = normalise(vectors), len(self.labels)
        probes, labels = units[:count][readable[:count]], self.labels[readable[:count]]
        result = challenge(probes, labels, units[count:], readable[count:])
        if self.noisy is None:
            return result
        # A noisy probe is not dropped: it becomes the sum of its person's clean ones.
        noisy, sums = self.noisy[:count][readable[:count]], np.zeros_like(probes)
        np.add.at(sums, labels[~noisy], probes[~noisy])
        probes[noisy] = normalise(sums[labels[noisy]])
        clean = challenge(probes, labels, units[count:], readable[count:] & ~self.noisy[count:])
        return result | Result({f"cleaned {key}": each for key, each in clean.figures.items()})


def challenge(probes: Vectors, labels: Integers, distractors: Vectors, used: Mask) -> Result:
    """A trial is an ordered pair of one person's images: a probe, and its mate among the
    distractors. As in the devkit, a tie goes to the mate."""
    verification = Verification(len(probes) * int(used.sum()), FARS)
    best = np.full((len(probes), MOST_RANK), -np.inf, np.float32)
    for first in range(0, len(distractors), _BLOCK):
        block = distractors[first : first + _BLOCK][used[first : first + _BLOCK]]
        if not (width := len(block)):
            continue
        scores = similarities(probes, block)
        rows = np.flatnonzero(scores.max(1) > best[:, 0])  # fewer as the best fill up
        merged = np.concatenate([best[rows], scores[rows]], axis=1)
        merged.partition(width)
        best[rows] = merged[:, width:]  # the lowest of them first

        def who(at: Integers, width: int = width) -> tuple[Integers, Integers]:
            return labels[at // width], np.full(len(at), -1)

        verification.add_impostors(scores, who)

    probe, mate = np.nonzero((labels[:, None] == labels) & ~np.eye(len(labels), dtype=bool))
    genuine = similarities(probes, probes)[probe, mate]
    ranks = 1 + (best[probe] > genuine[:, None]).sum(1)
    result = from_ranks(ranks, labels[probe], reported=(1, 10))
    return result | verification.finish(genuine, labels[probe], int(labels.max()) + 1)


def _read(path: Path) -> tuple[list[str], list[str]]:
    """The paths, and whose each is."""
    if ".json" not in path.name:
        paths = [
            row for _, row in text.rows(path, lambda line: line.images(1)[0] or None, "a path")
        ]
        return [each[0] for each in paths], [each[0].partition("/")[0] for each in paths]
    text.check_file(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    listed = content.get("path") if isinstance(content, dict) else None
    if not (isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed)):
        raise InputError(f'{path} should hold {{"path": [...]}}')
    people = content.get("id", [each.partition("/")[0] for each in listed])
    if not isinstance(people, list) or len(people) != len(listed):
        raise InputError(f"{path} needs an id for each of its {len(listed)} paths")
    return listed, list(map(str, people))
