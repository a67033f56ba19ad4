"""IJB-B and IJB-C in InsightFace's layout: loose_crop/, and lists with landmarks in meta/."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from angaug.data import text
from angaug.data.alignment import read_landmarks, similarity, warp
from angaug.data.folder import ImageFiles
from angaug.data.images import Pixels
from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors
from angaug.evaluation.identification import mean_over, search
from angaug.evaluation.results import Benchmark, Integers, Result
from angaug.evaluation.templates import Templates, check_known, verify
from angaug.evaluation.verification import connected, similarities

FACES = "meta/ijb[bc]_face_tid_mid.txt"
FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


class LooseCrops(ImageFiles):
    def __init__(self, root: Path, paths: list[str], landmarks: NDArray[np.float64]) -> None:
        super().__init__(root, paths)
        self.landmarks = landmarks

    def pixels(self, index: int) -> Pixels:
        # Not smoothed, so that the crops are InsightFace's.
        return warp(super().pixels(index), similarity(self.landmarks[index]), smooth=False)


class IjbBC(Benchmark):
    def __init__(self, listing: Path) -> None:
        meta, prefix = listing.parent, listing.name[:4]
        self.name = f"IJB-{prefix[-1].upper()}"
        rows = [row for _, row in text.rows(listing, _parse_face, "image, template and medium")]
        points = meta / f"{prefix}_name_5pts_score.txt"
        paths, landmarks, self.confidence = read_landmarks(points)
        if paths != (named := [row[0] for row in rows]):
            row = next(
                i
                for i, pair in enumerate(zip([*paths, 0], [*named, 1], strict=False))
                if len(set(pair)) > 1
            )
            raise InputError(f"{points} and {listing} differ at row {row + 1}")
        self.images = LooseCrops(meta.parent / "loose_crop", paths, landmarks)

        ids, media = np.array([row[1:] for row in rows]).T
        path = meta / f"{prefix}_template_pair_label.txt"
        table = text.integer_table(path, 3)
        if len(wrong := np.flatnonzero(table[:, 2] > 1)):
            raise InputError(f"{path}, row {wrong[0] + 1}: the last column must be 1 or 0")
        self.pairs, self.same = table[:, :2], table[:, 2] == 1
        names, index = np.unique(ids, return_inverse=True)
        check_known(self.pairs, names, path, listing)
        subjects = connected(len(names), *np.searchsorted(names, self.pairs[self.same]).T)
        self.templates = Templates(ids, subjects[index], media, np.arange(len(ids)))

        files = [
            *meta.glob(f"{prefix}_1N_probe_mixed.csv"),
            *sorted(meta.glob(f"{prefix}_1N_gallery_*.csv")),
        ]
        self.searches = [_read_subjects(file) for file in files] if len(files) == 3 else []
        for file, subjects in zip(files, self.searches, strict=False):
            check_known(subjects[:, 0], names, file, listing)

    def score(self, vectors: Vectors, readable: Mask) -> Result:
        """A face counts by its raw embedding's length and its detector score, as in InsightFace."""
        vectors *= self.confidence[:, None].astype(np.float32)
        ids, subjects, units = self.templates.pooled(vectors, readable)
        result = verify(ids, subjects, units, self.pairs, self.same, FARS)
        if not self.searches:
            return result

        probes, *galleries = (each[np.isin(each[:, 0], ids)] for each in self.searches)

        def against(gallery: Integers) -> Result:
            sides = (units[np.searchsorted(ids, each[:, 0])] for each in (probes, gallery))
            return search(similarities(*sides), probes[:, 1], gallery[:, 1])

        # Ranks are in the two galleries merged, and TPIR is the mean of searching each alone.
        merged, apart = against(np.concatenate(galleries)), mean_over(list(map(against, galleries)))
        merged.figures |= {key: each for key, each in apart.figures.items() if "tpir" in key}
        return result | merged


def _parse_face(line: text.Line) -> tuple[str, int, int] | None:
    paths, rest = line.images(1)
    if not paths:
        return None
    if len(numbers := text.numbers(line, rest)) != 2:
        raise line.error("expected image, template and medium")
    return paths[0], int(numbers[0]), int(numbers[1])


def _read_subjects(path: Path) -> Integers:
    """The distinct (template, subject) rows."""

    def parse(line: text.Line) -> list[int | None] | None:
        numbers = [text.whole(cell) for cell in line.cells()[:2]]
        return numbers if len(numbers) == 2 and None not in numbers else None

    rows = np.array([row for _, row in text.rows(path, parse, "template and subject")], np.int64)
    return np.unique(rows, axis=0)
