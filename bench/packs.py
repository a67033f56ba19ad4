"""Writes RecordIO packs, for the bench and the tests."""

import struct
from collections.abc import Iterable
from pathlib import Path


def write_pack(folder: Path, images: Iterable[tuple[int, bytes]], *, header: bool) -> None:
    """`images` are (label, file). With a header they must be grouped by label."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.rec").open("wb") as pack, (folder / "train.idx").open("w") as index:
        offset = 0

        def write(key: int, data: bytes) -> None:
            nonlocal offset
            index.write(f"{key}\t{offset}\n")
            padding = bytes(-len(data) % 4)
            offset += pack.write(struct.pack("<II", 0xCED7230A, len(data)) + data + padding)

        starts: dict[int, int] = {}
        for key, (label, image) in enumerate(images, int(header)):
            starts.setdefault(label, key)
            write(key, struct.pack("<IfQQ", 0, label, key, 0) + image)
        if header:
            bounds = [*starts.values(), key + 1]
            for number in range(len(starts)):
                span = bounds[number : number + 2]
                write(bounds[-1] + number, struct.pack("<IfQQff", 2, 0, 0, 0, *span))
            write(0, struct.pack("<IfQQff", 2, 0, 0, 0, bounds[-1], bounds[-1] + len(starts)))
