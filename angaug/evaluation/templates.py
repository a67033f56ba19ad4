"""Templates, the sets of stills and frames that the IJB benchmarks compare."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from angaug.errors import InputError
from angaug.evaluation.embedding import Mask, Vectors
from angaug.evaluation.identification import pool_templates
from angaug.evaluation.results import Integers, Result
from angaug.evaluation.verification import listed_pairs, pair_scores


class Templates(NamedTuple):
    """A list's rows."""

    ids: Integers
    subjects: Integers
    media: Integers
    faces: Integers

    def pooled(self, vectors: Vectors, readable: Mask) -> tuple[Integers, Integers, Vectors]:
        """The sorted ids, subjects and embeddings of the templates that have a readable face."""
        ids, subjects, media, faces = (column[readable[self.faces]] for column in self)
        if not len(ids):
            raise InputError("a list of templates has no readable image")
        names, firsts, index = np.unique(ids, return_index=True, return_inverse=True)
        return names, subjects[firsts], pool_templates(vectors, faces, index, media)


def verify(
    ids: Integers, subjects: Integers, units: Vectors, pairs: Integers, same: Mask | None,
    fars: tuple[float, ...],
) -> Result:  # fmt: skip
    """Pairs of template ids. Those with a template that is not in `ids` are left out."""
    at = np.minimum(np.searchsorted(ids, pairs), len(ids) - 1)
    kept = (ids[at] == pairs).all(1)
    if not kept.any():
        raise InputError("no pair of templates has readable images")
    first, second = at[kept].T
    owners = np.unique(subjects, return_inverse=True)[1].astype(np.int32)
    same = owners[first] == owners[second] if same is None else same[kept]
    scores = pair_scores(units, first, second)
    result = listed_pairs(scores, same, owners[first], owners[second], fars)[0]
    result.counts["pairs_left_out"] = int((~kept).sum())
    return result


def check_known(pairs: Integers, ids: Integers, path: Path, other: Path) -> None:
    if not (known := np.isin(pairs, ids)).all():
        row = np.flatnonzero(~known.reshape(len(pairs), -1).all(1))[0]
        raise InputError(f"{path}, row {row + 1}: template {pairs[~known][0]} is not in {other}")
