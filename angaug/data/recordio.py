"""InsightFace's train.rec and train.idx, which are MXNet's RecordIO.

A record is one or more parts, each a magic word, a word of kind and length, and padded data.
Joined, it is a 24-byte header, `flag` labels as floats if `flag` is not 0, and an image file.
Records with no image describe the pack: record 0 gives the range of keys of the identity records,
and each of those the range of one identity's images.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from angaug.data import text
from angaug.data.faces import Faces, Images
from angaug.data.images import Pixels, decode
from angaug.errors import InputError

Integers = NDArray[np.int64]
_MAGIC = 0xCED7230A
_LENGTH = 2**29 - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
# Above this many records, labels come from the identity records and are checked as images are
# read, since visiting every header would read most of the file.
_MANY = 100_000


class Pack:
    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size

    def error(self, key: int, offset: int, problem: str) -> InputError:
        return InputError(f"{self.path}, record {key} at byte {offset}: {problem}")

    def read(self, key: int, offset: int) -> tuple[tuple[float, ...], bytes, int]:
        """A record's labels, its image and where it ends."""
        with self.path.open("rb") as file:
            file.seek(min(offset, self.size))
            data = struct.pack("<I", _MAGIC).join(self._parts(file, key, offset))
            end = file.tell()
        flag = int.from_bytes(data[:4], "little")
        if len(data) < 24 + 4 * flag:
            raise self.error(key, offset, "it is shorter than its header")
        labels = struct.unpack_from(f"<{flag or 1}f", data, 24 if flag else 4)
        return labels, data[24 + 4 * flag :], end

    def _parts(self, file: BinaryIO, key: int, offset: int) -> list[bytes]:
        parts: list[bytes] = []
        while True:
            if file.tell() + 8 > self.size:
                raise self.error(key, offset, "the file is cut short")
            magic, word = struct.unpack("<II", file.read(8))
            kind, length = word >> 29, word & _LENGTH
            if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise self.error(
                    key, offset, "no record is there; the index does not fit this file"
                )
            if file.tell() + length > self.size:
                raise self.error(key, offset, "the file is cut short")
            parts.append(file.read(length))
            file.seek(-length % 4, 1)
            if kind in (_WHOLE, _LAST):
                return parts

    def scan(
        self, keys: Integers, offsets: Integers
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Each record's first label, and whether it has an image."""
        labels, has_image = np.empty(len(keys), np.float32), np.empty(len(keys), bool)
        for first in range(0, len(keys), 2**16):
            chunk = slice(first, first + 2**16)
            # Mapped anew for each chunk, so that the pages it touched are let go.
            words = np.memmap(self.path, "<u4", "r", shape=(self.size // 4,))
            at = np.minimum(offsets[chunk, None] // 4 + [0, 1, 2, 3, 8], len(words) - 1)
            fields: Any = np.asarray(words[at]).T
            magic, length, flag, label, listed = fields
            image = length - (24 + 4 * flag.astype(np.int64))
            labels[chunk], has_image[chunk] = (
                np.where(flag != 0, listed, label).view("<f4"),
                image > 0,
            )
            plain = (magic == _MAGIC) & (length <= _LENGTH) & (image >= 0)
            plain &= (offsets[chunk] % 4 == 0) & (offsets[chunk] + 8 + length <= self.size)
            for index in first + np.flatnonzero(~plain):  # in several parts, or wrong
                values, data, _ = self.read(int(keys[index]), int(offsets[index]))
                labels[index], has_image[index] = values[0], bool(data)
        return labels, has_image


class RecordImages(Images):
    def __init__(self, pack: Pack, keys: Integers, offsets: Integers, labels: Integers) -> None:
        self.pack, self.keys, self.offsets, self.labels = pack, keys, offsets, labels

    def __len__(self) -> int:
        return len(self.keys)

    def name(self, index: int) -> str:
        return f"{self.pack.path}, record {self.keys[index]}"

    def pixels(self, index: int) -> Pixels:
        key, offset, expected = int(self.keys[index]), int(self.offsets[index]), self.labels[index]
        labels, data, _ = self.pack.read(key, offset)
        if labels[0] != expected:
            raise self.pack.error(
                key, offset, f"its label is {labels[0]:g}, among those of {expected}"
            )
        return decode(data)


def read_recordio(path: Path) -> Faces:
    pack, index = Pack(path), path.with_suffix(".idx")
    table = text.integer_table(index, 2)
    keys, offsets = np.ascontiguousarray(table[np.argsort(table[:, 0], kind="stable")].T)
    for values, what in ((keys, "key"), (np.sort(offsets), "offset")):
        if len(repeated := values[1:][np.diff(values) == 0]):
            raise InputError(f"{index} has the {what} {repeated[0]} twice")
    last = offsets.argmax()
    if (end := pack.read(int(keys[last]), int(offsets[last]))[2]) < pack.size:
        raise InputError(f"{index} is cut short: it ends at byte {end} of {path}'s {pack.size}")

    found = _from_identity_records(pack, keys, offsets) if len(keys) > _MANY else None
    labels, has_image = found or pack.scan(keys, offsets)
    keys, offsets, labels = keys[has_image], offsets[has_image], labels[has_image]
    if not len(keys):
        raise InputError(f"{path} holds no images")
    with np.errstate(invalid="ignore"):
        numbers = labels.astype(np.int64)
        wrong = np.flatnonzero(numbers != labels)
    if len(wrong):
        at = wrong[0]
        raise pack.error(keys[at], offsets[at], f"its label, {labels[at]:g}, is not a whole number")
    names, classes = np.unique(numbers, return_inverse=True)
    return Faces(
        RecordImages(pack, keys, offsets, numbers), classes, list(map(str, names.tolist()))
    )


def _from_identity_records(
    pack: Pack, keys: Integers, offsets: Integers
) -> tuple[NDArray[np.float32], NDArray[np.bool_]] | None:
    """As `Pack.scan`; None unless identity records cover the images exactly."""
    span, image, _ = pack.read(int(keys[0]), int(offsets[0]))
    if image or keys[-1] != len(keys) - 1 or len(span) != 2 or span[1] != len(keys):
        return None
    if not 1 < span[0] < len(keys):
        return None
    end = int(span[0])
    starts, has_image = pack.scan(keys[end:], offsets[end:])
    bounds = np.r_[starts, end]
    if has_image.any() or bounds[0] != 1 or not (np.diff(bounds) >= 0).all():
        return None
    sizes = np.diff(bounds.astype(np.int64))
    firsts = bounds[:-1].astype(np.int64)[sizes > 0]
    labels = np.zeros(len(keys), np.float32)
    labels[1:end] = np.repeat(pack.scan(keys[firsts], offsets[firsts])[0], sizes[sizes > 0])
    return labels, (keys > 0) & (keys < end)
