"""Image files under a folder, with one subfolder for each identity."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from angaug import plots
from angaug.data.faces import Faces, Images
from angaug.data.images import SUFFIXES, Pixels, UnreadableImage, decode
from angaug.errors import InputError
from angaug.files import LOCK


class ImageFiles(Images):
    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.root = root
        # One buffer: loader workers would each come to hold their own copy of a list of strings.
        encoded = [os.fsencode(path) for path in paths]
        self._text, self._ends = b"".join(encoded), np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def path(self, index: int) -> str:
        """Relative to the root."""
        return os.fsdecode(self._text[self._ends[index] : self._ends[index + 1]])

    def name(self, index: int) -> str:
        return str(self.root / self.path(index))

    def pixels(self, index: int) -> Pixels:
        try:
            # Without pathlib, which would take a sixth of the time.
            with open(os.path.join(self.root, self.path(index)), "rb", 0) as file:  # noqa: PTH118, PTH123
                return decode(file.read())
        except (OSError, ValueError) as error:  # ValueError is a NUL in the name
            raise UnreadableImage(getattr(error, "strerror", error)) from None


def check_folder(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} {'is not a folder' if path.exists() else 'does not exist'}")


def find_images(root: Path) -> list[str]:
    """Every image at any depth, sorted and relative to `root`. Hidden files and plots are not."""
    check_folder(root)
    paths = list(_walk(str(root), "", ()))
    if not paths:
        raise InputError(f"{root} holds no images ({', '.join(SUFFIXES)})")
    return paths


def _walk(folder: str, prefix: str, above: tuple[tuple[int, int], ...]) -> Iterator[str]:
    status = Path(folder).stat()
    here = (status.st_dev, status.st_ino)
    if here in above:  # a link back to a parent
        return
    entries = {entry.name: entry for entry in os.scandir(folder)}
    # Our own output may lie among the faces. Opening every file to see would be slow.
    suspect = ".png" if LOCK in entries else plots.ENDINGS
    for name in sorted(entries):
        entry = entries[name]
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{name}/", (*above, here))
        elif name.lower().endswith(SUFFIXES) and not (
            name.endswith(suspect) and plots.is_plot(Path(entry))
        ):
            yield prefix + name


def read_folder(root: Path) -> Faces:
    """An image beside the subfolders belongs to no identity, and is left out."""
    paths = [path for path in find_images(root) if "/" in path]
    if not paths:
        raise InputError(f"{root} needs a subfolder for each identity, but its images lie loose")
    numbers: dict[str, int] = {}
    labels = [numbers.setdefault(path.partition("/")[0], len(numbers)) for path in paths]
    depths = {path.count("/") for path in paths}
    if depths != {1} and any(name.lower() in ("train", "val", "test") for name in numbers):
        raise InputError(
            f"{root} holds {', '.join(list(numbers)[:5])}, which look like whole sets and not "
            "identities; give the one that has a subfolder for each identity"
        )
    return Faces(ImageFiles(root, paths), np.array(labels, np.int64), list(numbers))
