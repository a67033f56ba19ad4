"""IJB-A: 1:1 and 1:N on templates, over its splits. Faces are cropped from the whole scenes."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from angaug.data import text
from angaug.data.alignment import TEMPLATE, from_box, similarity, warp
from angaug.data.detector import Detector
from angaug.data.folder import ImageFiles, find_images
from angaug.data.images import SIDE, Pixels, UnreadableImage
from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors, normalise
from angaug.evaluation.identification import mean_over, search
from angaug.evaluation.results import Benchmark, Integers, Result
from angaug.evaluation.templates import Templates, check_known, verify
from angaug.evaluation.verification import similarities

FOLDERS = "IJB-A_11_sets", "IJB-A_1N_sets"
_IDS = "TEMPLATE_ID", "SUBJECT_ID", "MEDIA_ID"
_BOX = "FACE_X", "FACE_Y", "FACE_WIDTH", "FACE_HEIGHT"
# The person's right eye is on the image's left, so this is the template's order.
_POINTS = tuple(
    f"{part}_{axis}" for part in ("RIGHT_EYE", "LEFT_EYE", "NOSE_BASE") for axis in "XY"
)


class SceneFaces(ImageFiles):
    """A scene that is 112×112 counts as aligned. In others the detector looks near the box; failing
    that the listed eyes and nose serve, and failing those the box."""

    def __init__(
        self, root: Path, paths: list[str], geometry: NDArray[np.float64], detector: Path | None
    ) -> None:
        super().__init__(root, paths)
        self.geometry, self.detector_file = geometry, detector
        self.detector: Detector | None = None

    def pixels(self, index: int) -> Pixels:
        scene = super().pixels(index)
        if scene.shape[:2] == (SIDE, SIDE):
            return scene
        box, listed = self.geometry[index, :4], self.geometry[index, 4:].reshape(3, 2)
        if np.isnan(box).any():
            raise UnreadableImage("its list gives no box")
        self.detector = self.detector or Detector(self.detector_file)
        if (found := self.detector.near(scene, box)) is not None:
            return warp(scene, similarity(found))
        if not np.isnan(listed).any():
            return warp(scene, similarity(listed, TEMPLATE[:3]))
        return warp(scene, from_box(box))


class IjbA(Benchmark):
    def __init__(self, root: Path, detector: Path | None) -> None:
        self._faces: dict[tuple[str, str], int] = {}
        self._geometry: list[list[float]] = []
        self.comparisons: list[tuple[Templates, Integers]] = []
        self.searches: list[tuple[Templates, Templates]] = []
        for split in range(1, 11):
            one, many = (root / folder / f"split{split}" for folder in FOLDERS)
            if one.is_dir():
                listing, path = (
                    one / f"verify_{x}_{split}.csv" for x in ("metadata", "comparisons")
                )
                templates, pairs = self._read(listing), text.integer_table(path, 2)
                check_known(pairs, templates.ids, path, listing)
                self.comparisons.append((templates, pairs))
            if many.is_dir():
                probes, gallery = (many / f"search_{x}_{split}.csv" for x in ("probe", "gallery"))
                self.searches.append((self._read(probes), self._read(gallery)))
        if not self._faces:
            raise InputError(f"{root} has no {FOLDERS[0]}/split1 or {FOLDERS[1]}/split1")
        self.name = f"IJB-A, {len(self.comparisons)} 1:1 and {len(self.searches)} 1:N splits"

        # The lists' extensions often differ from those on disk, and the folders may lie deeper.
        on_disk = {_stem(path): path for path in find_images(root)}
        paths = [on_disk.get(_stem(file), file) for file, _ in self._faces]
        self.images = SceneFaces(root, paths, np.array(self._geometry), detector)

    def _read(self, path: Path) -> Templates:
        columns: list[str] = []

        def parse(line: text.Line) -> list[int] | None:
            if not columns:
                names = [cell.upper() for cell in line.cells()]
                if "TEMPLATE_ID" in names:
                    if lacking := [n for n in (*_IDS, "FILE", "SIGHTING_ID") if n not in names]:
                        raise line.error(f"the header has no {lacking[0]}")
                    columns.extend(names)
                return None
            row = dict(zip(columns, line.cells(), strict=False))
            ids = [number for name in _IDS if (number := text.whole(row.get(name, ""))) is not None]
            if len(ids) < len(_IDS) or len(row) < len(columns) - 1 or not row.get("FILE"):
                return None
            sighting = row.get("SIGHTING_ID", "")
            face = row["FILE"].replace("\\", "/"), str(text.whole(sighting) or sighting)
            if face not in self._faces:
                self._faces[face] = len(self._faces)
                cells = [row.get(name, "").replace(",", ".") for name in (*_BOX, *_POINTS)]
                values = [text.numbers(line, cell) or [math.nan] for cell in cells]
                if max(map(len, values)) > 1:
                    raise line.error("expected one number in each cell")
                self._geometry.append([each[0] for each in values])
            return [*ids, self._faces[face]]

        form = "a header with TEMPLATE_ID, and then whole rows"
        return Templates(*np.array([row for _, row in text.rows(path, parse, form)]).T)

    def score(self, vectors: Vectors, readable: Mask) -> Result:
        units, result = normalise(vectors), Result()
        if self.comparisons:
            result |= mean_over([
                verify(*templates.pooled(units, readable), pairs, None, (1e-2, 1e-3))
                for templates, pairs in self.comparisons
            ])  # fmt: skip
        searches = []
        for lists in self.searches:
            (_, probes, asked), (_, gallery, known) = (
                each.pooled(units, readable) for each in lists
            )
            searches.append(search(similarities(asked, known), probes, gallery))
        return result | mean_over(searches) if searches else result


def _stem(path: str) -> str:
    return "/".join(path.lower().rpartition(".")[0].split("/")[-2:])
