"""Benchmarks that are a list of pairs: LFW's pairs.txt, .bin packs, YTF and a user's own list."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from angaug.data import text
from angaug.data.bin_pack import read_pack
from angaug.data.faces import Images
from angaug.data.folder import ImageFiles, find_images
from angaug.data.lists import find_root
from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors, normalise
from angaug.evaluation.identification import pool_templates
from angaug.evaluation.results import Benchmark, Figure, Integers, Result
from angaug.evaluation.verification import connected, fold_accuracy, listed_pairs, pair_scores


@dataclass
class Pairs(Benchmark):
    """Pairs of items, which are images or videos."""

    name: str
    images: Images
    pairs: Integers  # (P, 2)
    same: Mask
    folds: Integers
    owners: Integers | None = None  # each item's identity, where that can be known
    identities: Sequence[str] = ()
    videos: Integers | None = None  # each image's item, for videos
    mirror: bool = True

    def score(self, vectors: Vectors, readable: Mask) -> Result:
        units, present = normalise(vectors), readable
        if self.videos is not None:
            frames = np.flatnonzero(readable)
            units = pool_templates(units, frames, self.videos[frames], self.videos[frames])
            present = np.isin(np.arange(self.pairs.max() + 1), self.videos[frames])
        kept = present[self.pairs].all(1)
        if not kept.any():
            raise InputError(f"{self.name}: no pair has two readable images")
        pairs, same, folds = self.pairs[kept], self.same[kept], self.folds[kept]
        scores = pair_scores(units, *pairs.T)
        who = pairs if self.owners is None else self.owners[pairs]
        result, thresholds = listed_pairs(scores, same, who[:, 0], who[:, 1])
        for far, threshold in thresholds.items() if self.owners is None else ():
            accepted = scores[same] > threshold
            by_fold = [accepted[folds[same] == f].mean() for f in np.unique(folds[same])]
            result.figures[f"tar@far={far:g}"] = Figure.over_folds(by_fold, float(accepted.mean()))
        result.counts["pairs_left_out"] = int((~kept).sum())
        return Result({"accuracy": fold_accuracy(scores, same, folds)}) | result


def _folds(same: Mask, count: int = 10) -> Integers:
    """Consecutive blocks, unless the list is sorted by kind: then each is dealt out in turn."""
    blocks = np.array_split(same, count)
    if all(block.any() and not block.all() for block in blocks):
        return np.repeat(np.arange(count), list(map(len, blocks)))
    return np.asarray(np.where(same, np.cumsum(same), np.cumsum(~same)) % count)


def _items(pairs: list[tuple[str, str]]) -> tuple[list[str], Integers, list[str], Integers]:
    """The distinct items and the pairs of their indices; their top folders and each item's."""
    items, indices = np.unique(pairs, return_inverse=True)
    folders, owners = np.unique([item.partition("/")[0] for item in items], return_inverse=True)
    return items.tolist(), indices.reshape(-1, 2), folders.tolist(), owners


def read_bin(path: Path) -> Pairs:
    images, same = read_pack(path)
    return Pairs(path.name, images, np.arange(len(images)).reshape(-1, 2), same, _folds(same))


def parse_own(line: text.Line) -> tuple[str, str, bool] | None:
    paths, rest = line.images(2)
    return (paths[0], paths[1], text.same_flag(line, rest)) if len(paths) == 2 else None


def read_own(path: Path, root: Path | None) -> Pairs:
    rows = [row for _, row in text.rows(path, parse_own, "two images' paths, then 1 or 0")]
    items, pairs, names, owners = _items([row[:2] for row in rows])
    same = np.array([row[2] for row in rows])
    if not np.array_equal(owners[pairs[:, 0]] == owners[pairs[:, 1]], same):  # not by folder
        names, owners = [], connected(len(items), *pairs[same].T)
    images = ImageFiles(find_root(path, items, root), items)
    return Pairs(path.name, images, pairs, same, _folds(same), owners, names)


def parse_lfw(line: text.Line) -> tuple[str, str] | None:
    fields = line.fields()
    if len(fields) == 3:
        fields.insert(2, fields[0])
    if len(fields) != 4 or None in (numbers := [text.whole(each) for each in fields[1::2]]):
        return None
    first, second = (f"{a}/{a}_{n:04}.jpg" for a, n in zip(fields[::2], numbers, strict=True))
    return first, second


def read_lfw(path: Path, root: Path | None) -> Pairs:
    rows = list(text.rows(path, parse_lfw, "`Name 1 2` or `Name 1 Other 2`"))
    items, pairs, names, owners = _items([row for _, row in rows])
    same, folds = owners[pairs[:, 0]] == owners[pairs[:, 1]], 10
    for line in text.lines(path):  # the heading may give the folds, and each fold's pairs of a kind
        if line.number >= rows[0][0].number:
            break
        sizes = [text.whole(each) or 0 for each in line.fields()]
        if all(sizes) and len(sizes) <= 2:
            if 2 * sizes[0] * (sizes[1] if sizes[1:] else 1) != len(rows):
                raise line.error(f"the file has {len(rows)} pairs, which does not fit this heading")
            folds = sizes[0] if sizes[1:] and sizes[0] > 1 else folds
    as_png = [item.removesuffix(".jpg") + ".png" for item in items]
    root = find_root(path, items + as_png, root)
    images = ImageFiles(root, as_png if any((root / p).exists() for p in as_png[:20]) else items)
    return Pairs(path.name, images, pairs, same, _folds(same, folds), owners, names)


def parse_ytf(line: text.Line) -> tuple[int, str, str, bool] | None:
    fields = [each.replace("\\", "/") for each in line.fields()]
    if len(fields) not in (5, 6) or (fold := text.whole(fields[0])) is None or "/" not in fields[2]:
        return None
    return fold, fields[2], fields[3], text.same_flag(line, fields[-1])


def read_ytf(path: Path, root: Path | None) -> Pairs:
    """A video is the mean of its frames' unit embeddings, with no mirror, as in InsightFace."""
    rows = [row for _, row in text.rows(path, parse_ytf, "fold, number, video, video, same")]
    videos, pairs, names, owners = _items([row[1:3] for row in rows])
    folds, same = np.array([row[0] for row in rows]), np.array([row[3] for row in rows])
    numbers, sizes = np.unique(folds, return_counts=True)
    if sizes.min() != sizes.max():
        short = numbers[sizes.argmin()]
        raise InputError(f"{path}: fold {short} has {sizes.min()} pairs, and another {sizes.max()}")
    root = root or path.parent
    frames: dict[str, list[str]] = {video: [] for video in videos}
    for frame in find_images(root):
        frames.get(frame.rpartition("/")[0], []).append(frame)
    missing = [video for video in videos if not frames[video]]
    if len(missing) > len(videos) // 100:
        raise InputError(f"{root} lacks {len(missing)} of {path}'s videos, such as {missing[0]}")
    images = ImageFiles(root, [frame for video in videos for frame in frames[video]])
    of_frame = np.repeat(np.arange(len(videos)), [len(frames[video]) for video in videos])
    name = f"YouTube Faces, {path.name}"
    return Pairs(name, images, pairs, same, folds, owners, names, of_frame, mirror=False)
