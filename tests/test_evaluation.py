import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from angaug.evaluation import all_pairs as module
from angaug.evaluation.all_pairs import all_pairs


def test_worked_by_hand():
    """Mates are 10° and 50° apart. Impostors are 30°, 40°, 80° and 90° apart."""
    angles = np.radians([0, 10, 40, 90])
    embeddings = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    assert all_pairs(embeddings, np.array([0, 0, 1, 1]), (0.5, 0.25, 0.1)) == {
        "tar@far=0.5": 1.0,
        "tar@far=0.25": 0.5,
        "tar@far=0.1": None,
        "rank1": 0.75,
    }


def test_a_model_that_gives_one_embedding_scores_nothing():
    scores = all_pairs(np.ones((100, 1), np.float32), np.arange(100) // 2)
    assert set(scores.values()) == {0}


@settings(max_examples=25)
@given(seed=st.integers(0, 99), images=st.integers(25, 60), block=st.integers(1, 4000))
def test_matches_a_loop_over_pairs(monkeypatch, seed, images, block):
    monkeypatch.setattr(module, "_BLOCK", block)
    random = np.random.default_rng(seed)
    labels = random.integers(0, 15, images)
    # Small integers, so that scores are exact and tie often.
    embeddings = random.integers(-2, 3, (15, 6))[labels] + random.integers(-1, 2, (images, 6))
    scores = embeddings @ embeddings.T
    pairs = list(itertools.combinations(range(images), 2))
    impostors = sorted((scores[i, j] for i, j in pairs if labels[i] != labels[j]), reverse=True)
    tar = np.mean(
        [scores[p] > impostors[len(impostors) // 20] for p in pairs if len(set(labels[[*p]])) == 1]
    )
    hits = []
    for i in range(images):
        mates = [scores[i, j] for j in range(images) if j != i and labels[j] == labels[i]]
        if mates:
            hits.append(max(mates) > scores[i, labels != labels[i]].max())
    expected = {"tar@far=0.05": tar, "rank1": np.mean(hits)}
    assert all_pairs(embeddings.astype(np.float32), labels, (0.05,)) == pytest.approx(expected)
