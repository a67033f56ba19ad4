import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_curve
from sklearn.model_selection import KFold

from angaug.evaluation import all_pairs as module
from angaug.evaluation.all_pairs import all_pairs
from angaug.evaluation.embedding import normalise
from angaug.evaluation.identification import pool_templates, search
from angaug.evaluation.verification import fold_accuracy, pair_scores


def test_worked_by_hand():
    """Mates are 10° and 50° apart. Impostors are 30°, 40°, 80° and 90° apart."""
    angles = np.radians([0, 10, 40, 90])
    embeddings = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    assert all_pairs(embeddings, np.array([0, 0, 1, 1]), (0.5, 0.25, 0.1)).values() == {
        "tar@far=0.5": 1.0,
        "tar@far=0.25": 0.5,
        "tar@far=0.1": None,
        "rank1": 0.75,
    }


def test_a_model_that_gives_one_embedding_scores_nothing():
    scores = all_pairs(np.ones((100, 1), np.float32), np.arange(100) // 2).values()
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
    assert all_pairs(embeddings.astype(np.float32), labels, (0.05,)).values() == pytest.approx(
        expected
    )


def noisy_people(random, people, each, noise=1.0):
    labels = np.repeat(np.arange(people), each)
    vectors = random.normal(size=(people, 16))[labels] + noise * random.normal(
        size=(len(labels), 16)
    )
    return normalise(vectors.astype(np.float32)), labels


def test_a_large_set_matches_scikit_learn():
    """Past the sizes at which scores are dropped and sampled."""
    units, labels = noisy_people(np.random.default_rng(0), 700, 4)
    first, second = np.triu_indices(len(labels), 1)
    scores = (units.astype(np.float64) @ units.T.astype(np.float64))[first, second]
    far, tar, _ = roc_curve(labels[first] == labels[second], scores, drop_intermediate=False)
    result = all_pairs(units, labels)
    for rate in (1e-2, 1e-3):
        figure = result.figures[f"tar@far={rate:g}"]
        assert figure.value == pytest.approx(tar[far <= rate].max(), abs=3e-4)
        assert figure.spread()["low"] < figure.value < figure.spread()["high"]
    np.testing.assert_allclose(
        result.curves["roc"][1], np.interp(result.curves["roc"][0], far, tar), atol=0.02
    )


def test_intervals_are_as_wide_as_fresh_identities_vary():
    """Identities differ in difficulty, so resampling pairs would give far narrower ones."""
    random, values, widths = np.random.default_rng(0), [], []
    for trial in range(60):
        units, labels = noisy_people(
            random, 60, 8, np.repeat(random.uniform(0.2, 1.6, 60), 8)[:, None]
        )
        figure = all_pairs(units, labels, (0.01,)).figures["tar@far=0.01"]
        values.append(figure.value)
        if trial < 5:
            widths.append(figure.spread()["high"] - figure.spread()["low"])
    assert np.mean(widths) == pytest.approx(2 * 1.96 * np.std(values), rel=0.3)


@settings(max_examples=10)
@given(seed=st.integers(0, 99), pairs=st.integers(40, 90))
def test_fold_accuracy_matches_the_protocol_written_out(seed, pairs):
    random = np.random.default_rng(seed)
    same = np.arange(pairs) % 2 == 0
    scores = (random.integers(-4, 9, pairs) / 16 + same / 4).astype(np.float32)  # some on the grid
    distances, accuracies, folds = 2 - 2 * scores, [], np.empty(pairs, np.int64)
    for fold, (fit, held) in enumerate(KFold(10).split(scores)):
        best = max(np.arange(400) / 100, key=lambda t: ((distances[fit] < t) == same[fit]).mean())
        accuracies.append(((distances[held] < best) == same[held]).mean())
        folds[held] = fold
    figure = fold_accuracy(scores, same, folds)
    assert (figure.value, figure.spread()["std"]) == pytest.approx(
        (np.mean(accuracies), np.std(accuracies))
    )


@pytest.mark.parametrize("pairs", [5, 3000], ids=["sparse", "dense"])
def test_pair_scores(pairs):
    random = np.random.default_rng(0)
    units, (first, second) = (
        noisy_people(random, 50, 1)[0],
        random.integers(10, 50, (2, 10 * pairs)),
    )
    np.testing.assert_allclose(
        pair_scores(units, first, second), (units[first] * units[second]).sum(1), atol=1e-6
    )


def test_a_video_counts_once_in_its_template():
    vectors = np.array([[1, 0], [0, 1], [0, 1], [0, 1]], np.float32)
    pooled = pool_templates(
        vectors, np.array([0, 1, 2, 3, 0]), np.array([1, 1, 1, 1, 0]), np.array([7, 9, 9, 9, 9])
    )
    np.testing.assert_allclose(pooled, [[1, 0], [0.5**0.5, 0.5**0.5]], rtol=1e-6)


def test_open_set_search_worked_by_hand():
    """Twenty strangers score 0.01 to 0.20, so at FPIR 0.1 the threshold is the second highest."""
    mated = [[0.9, 0.1], [0.195, 0], [0.19, 0], [0.8, 0.85]]
    scores = np.array([*mated, *([n / 100, 0] for n in range(1, 21))], np.float32)
    result = search(scores, np.array([0] * 4 + list(range(5, 25))), np.array([0, 1]))
    assert result.values() == {
        "rank1": 0.75,
        "rank5": 1,
        "tpir@fpir=0.1": 0.5,
        "tpir@fpir=0.01": None,
    }
