"""A text file of `path label` lines, such as CelebA's identity file."""

from pathlib import Path

import numpy as np

from angaug.data import text
from angaug.data.faces import Faces
from angaug.data.folder import ImageFiles, check_folder
from angaug.errors import InputError


def read_list(path: Path, root: Path | None = None) -> Faces:
    """Labels may be numbers or names. Classes are in their sorted order."""
    labels: dict[str, int | str] = {}
    spellings: dict[str, str] = {}
    for line, (image, label) in text.rows(path, _parse, "an image's path and its label"):
        if isinstance(label, str) and spellings.setdefault(label.casefold(), label) != label:
            raise line.error(f"the label differs only in case from {spellings[label.casefold()]!r}")
        if labels.setdefault(image, label) != label:
            raise line.error(f"this image already has the label {labels[image]}")
    names = sorted(set(labels.values()), key=lambda name: (isinstance(name, str), name))
    classes, paths = {name: number for number, name in enumerate(names)}, list(labels)
    return Faces(
        ImageFiles(find_root(path, paths, root), paths),
        np.fromiter(map(classes.__getitem__, labels.values()), np.int64),
        list(map(str, names)),
    )


def _parse(line: text.Line) -> tuple[str, int | str] | None:
    paths, rest = line.images(2)
    if not paths:
        return None
    if len(paths) > 1 or not rest:
        raise line.error("expected an image's path and then its label")
    if line.text[:2] in ("0\t", "1\t"):  # in a .lst, a box and landmarks may follow the label
        rest = rest.partition("\t")[0]
    number = text.whole(rest)
    if number is not None:
        return paths[0], number
    # A name may be "Doe, John", but no name has a number as a field of its own.
    first, *others = line._replace(text=rest).fields()
    if others and (text.whole(first) is not None or "\t" in rest or ";" in rest):
        raise line.error("expected one label after the path")
    return paths[0], rest


def find_root(listing: Path, paths: list[str], given: Path | None) -> Path:
    """The folder that a list's paths start from: the one given, the list's, or one just below."""
    sample = paths[:: max(1, len(paths) // 20)]

    def holds(folder: Path) -> bool:
        return any(_is_file(folder / path) for path in sample)

    start = given or listing.parent
    check_folder(start)
    found = [start] if holds(start) else sorted(filter(holds, filter(Path.is_dir, start.iterdir())))
    if len(found) == 1:
        return found[0]
    problem = f"is in {' and in '.join(map(str, found[:2]))}" if found else f"is not under {start}"
    raise InputError(f"{listing} names {paths[0]}, which {problem}; give the images' folder")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name that is too long, or a folder that may not be read
        return False
