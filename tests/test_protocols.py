"""Each protocol on its real lists, with made-up embeddings, against a plain loop."""

import csv
import gzip
import io
import json
import shutil
import zlib
from collections import defaultdict

import numpy as np
import pytest
from sklearn.metrics import roc_curve
from sklearn.model_selection import KFold

from angaug.errors import InputError
from angaug.evaluation import megaface
from angaug.evaluation.benchmarks import read_benchmark


def made_up(person, image, noise=1.0):
    def vector(name):
        return np.random.default_rng(zlib.crc32(name.encode())).normal(size=16)

    return vector(person) + noise * vector(f"{person}:{image}")


def unit(vector):
    return vector / np.linalg.norm(vector)


def score(benchmark, embed):
    images = benchmark.images
    vectors = np.array([embed(images.path(i)) for i in range(len(images))], np.float32)
    return benchmark.score(vectors, np.ones(len(images), bool))


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def tar(same, scores, rate):
    fars, tars, _ = roc_curve(same, scores, drop_intermediate=False)
    return tars[fars <= rate].max()


def assert_pairs(result, same, scores):
    same, distances, accuracies = np.array(same), 2 - 2 * np.array(scores), []
    for fit, held in KFold(10).split(same):
        best = max(np.arange(400) / 100, key=lambda t: ((distances[fit] < t) == same[fit]).mean())
        accuracies.append(((distances[held] < best) == same[held]).mean())
    assert 0.7 < np.mean(accuracies) < 0.99
    assert result.values()["accuracy"] == pytest.approx(np.mean(accuracies))
    assert result.figures["accuracy"].spread()["std"] == pytest.approx(np.std(accuracies))
    assert result.values()["tar@far=0.01"] == pytest.approx(tar(same, scores, 0.01))


def by_folder(path):
    return made_up(path.split("/")[0], path)


def test_lfw(shared, tmp_path):
    listing, same, scores = shared / "samples/lfw/pairs.txt", [], []
    for fields in map(str.split, listing.read_text().splitlines()[1:]):
        a, m, b, n = (*fields[:2], *fields[::2]) if len(fields) == 3 else fields
        paths = f"{a}/{a}_{int(m):04}.jpg", f"{b}/{b}_{int(n):04}.jpg"
        touch(tmp_path, paths)
        same.append(len(fields) == 3)
        scores.append(unit(by_folder(paths[0])) @ unit(by_folder(paths[1])))
    benchmark = read_benchmark(tmp_path, listing)
    assert (len(benchmark.images), len(benchmark.identities)) == (7701, 4281)
    assert_pairs(score(benchmark, by_folder), same, scores)

    (tmp_path / "cut.txt").write_text("\n".join(listing.read_text().splitlines()[:-5]))
    with pytest.raises(InputError, match=r"cut\.txt, line 1: the file has 5995 pairs"):
        read_benchmark(tmp_path, tmp_path / "cut.txt")
    development = read_benchmark(tmp_path, shared / "samples/lfw/pairsDevTest.txt")
    assert np.bincount(development.folds, development.same).tolist() == [50] * 10


def test_ytf(shared, tmp_path):
    listing, same, scores = shared / "samples/ytf/splits_no_header.txt", [], []

    def embed(path):  # frames of very different lengths, which must count alike
        return made_up(path.split("/")[0], path, 1.5) * (1 + 9 * path.endswith("2.jpg"))

    for line in listing.read_text().splitlines():
        _, _, *videos, flag = line.split(", ")
        frames = [[f"{video}/{n}.jpg" for n in (1, 2)] for video in videos]
        touch(tmp_path, frames[0] + frames[1])
        first, second = (unit(sum(unit(embed(path)) for path in each)) for each in frames)
        same.append(flag.strip() == "1")
        scores.append(first @ second)
    benchmark = read_benchmark(tmp_path, listing)
    assert len(benchmark.images) == 2 * 3226 and not benchmark.mirror
    assert_pairs(score(benchmark, embed), same, scores)


def test_ijb_a(shared, tmp_path):
    tables = {}
    for packed in (shared / "samples/ijba").rglob("*.gz"):
        path = tmp_path / packed.relative_to(shared / "samples/ijba").with_suffix("")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.decompress(packed.read_bytes()))
        tables[path.stem[:-2]] = path.read_text()
    touch(tmp_path, ["img/533.jpeg"])  # listed as 533.JPG
    vectors = {}

    def templates(name):
        media, subjects = defaultdict(lambda: defaultdict(list)), {}
        for row in csv.DictReader(io.StringIO(tables[name])):
            face = row["FILE"], row["SIGHTING_ID"]
            vectors[face] = made_up(row["SUBJECT_ID"], str(face), 2)
            media[row["TEMPLATE_ID"]][row["MEDIA_ID"]].append(unit(vectors[face]))
            subjects[row["TEMPLATE_ID"]] = row["SUBJECT_ID"]
        return {
            t: (subjects[t], unit(sum(np.mean(m, 0) for m in media[t].values()))) for t in media
        }

    known, gallery, probes = map(templates, ["verify_metadata", "search_gallery", "search_probe"])
    pairs = [[known[t] for t in line.split(",")] for line in tables["verify_comparisons"].split()]
    same, scores = [a[0] == b[0] for a, b in pairs], [a[1] @ b[1] for a, b in pairs]
    mated, strangers = [], []
    for subject, vector in probes.values():
        best, found = max((vector @ other, owner) for owner, other in gallery.values())
        if subject in {owner for owner, _ in gallery.values()}:
            mated.append(best if found == subject else -9)
        else:
            strangers.append(best)

    benchmark = read_benchmark(tmp_path)
    embedded = np.array([vectors[face] for face in benchmark._faces], np.float32)
    result = benchmark.score(embedded, np.ones(len(embedded), bool))
    assert "img/533.jpeg" in map(benchmark.images.path, range(len(embedded)))
    counts = [result.counts[key] for key in ("genuine_pairs", "impostor_pairs", "mated_probes")]
    assert counts == [1803, 9984, 1252]
    expected = {
        "tar@far=0.01": tar(same, scores, 0.01),
        "tar@far=0.001": tar(same, scores, 0.001),
        "rank1": np.mean(np.array(mated) > -9),
        "tpir@fpir=0.1": np.mean(np.array(mated) > sorted(strangers)[-(len(strangers) // 10)]),
    }
    assert all(0.1 < value < 0.95 for value in expected.values())
    assert {key: result.values()[key] for key in expected} == pytest.approx(expected)


def test_ijb_c(tmp_path):
    """There is no real list here, so this one is made in the documented layout."""
    random, meta = np.random.default_rng(0), tmp_path / "meta"
    faces = [
        (f"{i}.jpg", 100 + i % 90, i % 90 * 10 + i // 200, random.uniform(0.1, 1))
        for i in range(500)
    ]
    meta.mkdir()
    (meta / "ijbc_face_tid_mid.txt").write_text("".join(f"{n} {t} {m}\n" for n, t, m, _ in faces))
    points = "46.060 62.026 87.785 60.323 68.851 77.656 52.162 99.875 86.450 98.648"
    (meta / "ijbc_name_5pts_score.txt").write_text(
        "".join(f"{n} {points} {s}\n" for n, *_, s in faces)
    )
    pairs = [(a, b, int(a % 30 == b % 30)) for a in range(100, 130) for b in range(130, 190)]
    np.savetxt(meta / "ijbc_template_pair_label.txt", pairs, "%d")
    for name, ids in {
        "gallery_G1": range(100, 115),
        "gallery_G2": range(115, 130),
        "probe_mixed": range(130, 190),
    }.items():
        rows = "".join(f"{t},{t % 30},x.jpg\n" * 2 for t in ids)
        (meta / f"ijbc_1N_{name}.csv").write_text("TEMPLATE_ID,SUBJECT_ID,FILENAME\n" + rows)

    def embed(path):
        return made_up(str((100 + int(path[:-4]) % 90) % 30), path, 2)

    media = defaultdict(lambda: defaultdict(list))
    for name, template, medium, confidence in faces:
        media[template][medium].append(confidence * embed(name))
    pooled = {t: unit(sum(np.mean(m, 0) for m in media[t].values())) for t in media}
    scores = [pooled[a] @ pooled[b] for a, b, _ in pairs]
    hits = [
        max(range(100, 130), key=lambda g: pooled[g] @ pooled[p]) % 30 == p % 30
        for p in range(130, 190)
    ]
    values = score(read_benchmark(tmp_path), embed).values()
    assert 0.1 < values["tar@far=0.01"] == pytest.approx(tar([p[2] for p in pairs], scores, 0.01))
    assert 0.1 < values["rank1"] == pytest.approx(np.mean(hits)) and values["tar@far=1e-06"] is None

    with (meta / "ijbc_template_pair_label.txt").open("a") as file:
        file.write("100 999 0\n")
    with pytest.raises(InputError, match=r"pair_label\.txt, row 1801: template 999 is not in"):
        read_benchmark(tmp_path)


@pytest.mark.parametrize("kind", ["plain", "ties"])
def test_megaface_ranks_as_the_devkit_does(shared, monkeypatch, kind):
    case = np.load(shared / "samples/megaface/rank_case.npz")
    expected = json.loads((shared / "samples/megaface/rank_case_expected.json").read_text())[kind]
    monkeypatch.setattr(megaface, "_BLOCK", 30)
    if kind == "ties":
        monkeypatch.setattr(
            megaface, "similarities", lambda a, b: np.round(4 * (2 * a @ b.T - 2)) / 4
        )
    labels = np.unique(case["probe_id"], return_inverse=True)[1]
    result = megaface.challenge(case["probe"], labels, case["distractor"], np.ones(100, bool))
    ranks, rates = (np.array(each[:-1]) for each in expected["cmc"])
    np.testing.assert_allclose(result.curves["cmc"][1][ranks], rates, atol=1e-6)
    assert result.values()["rank1"] == pytest.approx(rates[0], abs=1e-6)
    if kind == "plain":
        fars, tars = map(np.array, expected["roc"])
        assert result.values()["tar@far=0.0001"] == pytest.approx(tars[fars <= 1.001e-4].max())


def test_megaface_with_and_without_the_noise_lists(shared, tmp_path):
    lists = shutil.copytree(
        shared / "samples/megaface", tmp_path / "templatelists", copy_function=shutil.copyfile
    )
    for name in ("facescrub_images", "megaface_images"):
        (tmp_path / name).mkdir()
    probes = json.loads((lists / "facescrub_features_list.json").read_text())
    distractors = json.loads((lists / "megaface_features_list.json_1000_1").read_text())["path"]
    noisy = set((lists / "facescrub_noises.txt").read_text().split())
    with (lists / "megaface_noises.txt").open("a") as file:
        file.write(f"\n1\t{distractors[0]}\n")

    def embed(path):
        path = path.partition("/")[2]
        if path == distractors[0]:  # a mislabelled picture of one of the probes' people
            return made_up(probes["id"][0], "", 0)
        return made_up(
            "nobody" if path.split("/")[-1] in noisy else path.rpartition("/")[0], path, 0.6
        )

    def rank1(vectors, others):
        people, best = np.array(probes["id"]), (vectors @ others.T).max(1)
        trials = (people[:, None] == people) & ~np.eye(len(people), dtype=bool)
        assert trials.sum() == 153_634
        return (vectors @ vectors.T >= best[:, None])[trials].mean()

    vectors, others = (
        np.array([unit(embed(f"x/{p}")) for p in each]) for each in (probes["path"], distractors)
    )
    wrong, cleaned = (
        np.array([path.split("/")[1] in noisy for path in probes["path"]]),
        vectors.copy(),
    )
    for index in np.flatnonzero(wrong):
        cleaned[index] = unit(
            vectors[(np.array(probes["id"]) == probes["id"][index]) & ~wrong].sum(0)
        )
    gone = set((lists / "megaface_noises.txt").read_text().split())
    values = score(read_benchmark(tmp_path), embed).values()
    assert wrong.sum() == 24 and values["cleaned rank1"] > values["rank1"] + 0.005
    assert values["rank1"] == pytest.approx(rank1(vectors, others), abs=2e-5)
    kept = others[[path not in gone for path in distractors]]
    assert values["cleaned rank1"] == pytest.approx(rank1(cleaned, kept), abs=2e-5)
