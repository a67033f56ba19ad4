"""`angaug align`: a folder of photos to a folder of crops with the same names."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from angaug.data.alignment import Points, from_box, read_landmarks, similarity, warp
from angaug.data.detector import Detector
from angaug.data.folder import ImageFiles, find_images
from angaug.data.images import Pixels, UnreadableImage
from angaug.data.parallel import each_image
from angaug.errors import InputError
from angaug.files import replacing

NO_FACE = "no-face.txt"


def align_folder(
    source: Path,
    target: Path,
    *,
    detector: Path | None = None,
    landmarks: Path | None = None,
    keep_faceless: bool = False,
) -> None:
    """Crops that exist are kept, so a run that was stopped can be started again."""
    here, there = source.resolve(), target.resolve()
    if there.is_relative_to(here) or here.is_relative_to(there):
        raise InputError(f"{target} and {source} must be apart, with neither inside the other")
    photos = ImageFiles(source, find_images(source))
    locate = _from_file(landmarks, photos) if landmarks else _from_detector(detector)
    target.mkdir(parents=True, exist_ok=True)

    def align(index: int) -> tuple[str, str]:
        """The outcome, and the reason if it is a failure."""
        path = photos.path(index)
        if (target / path).is_file() and (target / path).stat().st_size:
            return "already there", ""
        try:
            pixels = photos.pixels(index)
        except UnreadableImage as error:
            return "unreadable", str(error)
        points = locate(path, pixels)
        if points is not None:
            _write(target / path, warp(pixels, similarity(points)))
        elif keep_faceless:
            size = np.array(pixels.shape[1::-1])
            box = np.r_[size / 2 - size.min() / 4, size.min() / 2, size.min() / 2]
            _write(target / path, warp(pixels, from_box(box)))
        reason = "not in the landmark file" if landmarks else "no face found"
        return ("aligned", "") if points is not None else ("with no face", reason)

    outcomes = list(each_image(align, range(len(photos)), "aligning"))
    failures = [f"{photos.path(i)}\t{reason}" for i, (_, reason) in enumerate(outcomes) if reason]
    if keep_faceless and (target / NO_FACE).exists():  # those of earlier runs were not tried again
        failures = sorted({*failures, *(target / NO_FACE).read_text(errors="replace").splitlines()})
    with replacing(target / NO_FACE) as file:
        file.write("".join(f"{line}\n" for line in failures).encode(errors="surrogateescape"))
    counts = Counter(outcome for outcome, _ in outcomes)
    print(f"{target}: " + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    if failures:
        print(*(f"  {line}" for line in failures[:10]), sep="\n")
        print(f"All {len(failures):,} are listed in {target / NO_FACE}")


Locate = Callable[[str, Pixels], Points | None]


def _from_detector(file: Path | None) -> Locate:
    detector = Detector(file)
    return lambda path, pixels: detector.find(pixels)


def _from_file(file: Path, photos: ImageFiles) -> Locate:
    paths, points, _ = read_landmarks(file)
    known = dict(zip(paths, points, strict=True))
    if not any(photos.path(index) in known for index in range(len(photos))):
        raise InputError(f"{file} names {paths[0]}, but {photos.root} holds {photos.path(0)}")
    return lambda path, pixels: known.get(path)


def _write(path: Path, crop: Pixels) -> None:
    """In the format that the name says, JPEG at quality 95, so that lists still find it."""
    suffix = path.suffix.lower()
    colour = cv2.COLOR_RGB2GRAY if suffix == ".pgm" else cv2.COLOR_RGB2BGR
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as file:
        file.write(cv2.imencode(suffix, cv2.cvtColor(crop, colour))[1].tobytes())
