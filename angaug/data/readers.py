"""Tells which format a set of faces is in."""

from pathlib import Path

from angaug.data.faces import Faces
from angaug.data.folder import read_folder
from angaug.data.lists import read_list
from angaug.data.recordio import read_recordio


def read_faces(path: Path, image_root: Path | None = None) -> Faces:
    """A RecordIO pack or its folder, a folder per identity, or a list of `image_root`'s files."""
    if path.is_dir() and (path / "train.rec").exists():
        return read_recordio(path / "train.rec")
    if path.is_dir():
        return read_folder(path)
    if path.suffix in (".rec", ".idx") and path.exists():
        return read_recordio(path.with_suffix(".rec"))
    return read_list(path, image_root)
