"""Tells which benchmark a path holds."""

import itertools
from pathlib import Path

from angaug.data import text
from angaug.data.folder import check_folder
from angaug.data.lists import read_list
from angaug.data.readers import read_faces
from angaug.errors import InputError
from angaug.evaluation import ijb_a, ijb_bc, megaface, pairs
from angaug.evaluation.all_pairs import AllPairs
from angaug.evaluation.results import Benchmark

_PAIR_LISTS = (
    (pairs.parse_own, pairs.read_own),
    (pairs.parse_ytf, pairs.read_ytf),
    (pairs.parse_lfw, pairs.read_lfw),
)


def read_benchmark(
    data: Path, listing: Path | None = None, detector: Path | None = None
) -> Benchmark:
    """`listing` is a list of pairs or of labelled images in `data`, or MegaFace's distractors."""
    if data.is_dir() and megaface.probe_lists(data):
        return megaface.MegaFace(data, listing)
    if listing is not None:
        if data.is_file():
            raise InputError(f"{data} must be the folder of the images that {listing} names")
        check_folder(data)
        return _from_list(listing, data)
    if data.is_dir():
        if any((data / folder).is_dir() for folder in ijb_a.FOLDERS):
            return ijb_a.IjbA(data, detector)
        if faces := next(data.glob(ijb_bc.FACES), None):
            return ijb_bc.IjbBC(faces)
    elif data.suffix.lower() == ".bin":
        return pairs.read_bin(data)
    elif data.suffix not in (".rec", ".idx"):
        return _from_list(data, None)
    return AllPairs(read_faces(data), data.resolve().name)


def _from_list(path: Path, root: Path | None) -> Benchmark:
    for line in itertools.islice(text.lines(path), 12):
        for parse, read in _PAIR_LISTS:
            if parse(line) and not (parse is pairs.parse_lfw and line.images(1)[0]):
                return read(path, root)
        if line.images(1)[0]:
            return AllPairs(read_list(path, root), path.name)
    raise InputError(
        f"{path} does not start like LFW's pairs, YouTube Faces' splits, `path path same` lines "
        "or `path label` lines"
    )
