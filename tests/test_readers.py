"""RecordIO, lists and .bin packs: real samples, files as people save them, and damaged ones."""

import contextlib
import hashlib
import json
import os
import pickle
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from angaug.data import recordio, text
from angaug.data.alignment import read_landmarks
from angaug.data.bin_pack import read_pack
from angaug.data.images import UnreadableImage
from angaug.data.readers import read_faces
from angaug.errors import InputError
from angaug.evaluation.benchmarks import read_benchmark
from angaug.models.loading import load_checkpoint
from bench.packs import write_pack

RED = cv2.imencode(".png", np.full((4, 4, 3), (0, 0, 255), np.uint8))[1].tobytes()
PACKS = [
    "with_header",
    "with_header_array_labels",
    "no_header",
    "multi_label_no_header",
    "magic_in_payload",
]


@pytest.mark.parametrize("many", [0, 100], ids=["from_identity_records", "from_every_header"])
@pytest.mark.parametrize("name", PACKS)
def test_recordio_reads_as_mxnet_does(shared, monkeypatch, name, many):
    monkeypatch.setattr(recordio, "_MANY", many)
    expected = json.loads((shared / "samples/recordio/expected.json").read_text())[name]
    faces = read_faces(shared / "samples/recordio" / name)
    assert faces.labels.tolist() == expected["image_labels"]
    records = {record["key"]: record for record in expected["records"]}
    for index, key in enumerate(expected["image_keys"]):
        data = faces.images.pack.read(key, records[key]["offset"])[1]
        assert hashlib.sha256(data).hexdigest() == records[key]["payload_sha256"]
        np.testing.assert_allclose(
            faces.images.pixels(index)[56, 56], records[key]["centre_rgb"], atol=2
        )


def test_identity_records_spare_a_pass_over_the_images(tmp_path, monkeypatch):
    write_pack(tmp_path, [(label, RED) for label in [3] * 30 + [7] + [1000] * 9], header=True)
    scanned, scan = [], recordio.Pack.scan
    monkeypatch.setattr(recordio, "_MANY", 0)
    monkeypatch.setattr(recordio.Pack, "scan", lambda *a: scanned.extend(a[1]) or scan(*a))
    faces = read_faces(tmp_path / "train.rec")
    assert faces.identities == ["3", "7", "1000"] and faces.counts.tolist() == [30, 1, 9]
    assert len(scanned) == 6 and faces.images.pixels(39)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("train.rec", lambda data: data[:-9], r"train\.rec, record 2 at byte \d+: .*cut short"),
        ("train.rec", lambda data: b"", r"train\.rec, record 2 .*cut short"),
        ("train.idx", lambda data: data.replace(b"0\t0", b"0\t4"), "record 0 at byte 4: no record"),
        ("train.idx", lambda data: data[: data.rindex(b"2\t")], r"train\.idx is cut short"),
        ("train.idx", lambda data: data + b"1\t8\n", r"train\.idx has the key 1 twice"),
        ("train.idx", lambda data: data + b"3\tx\n", r"train\.idx, line 4: expected 2 whole"),
        ("train.idx", lambda data: b"", r"train\.idx is empty"),
    ],
)
def test_a_damaged_pack_is_named_with_the_place(tmp_path, file, damage, message):
    write_pack(tmp_path, [(0, RED), (1, RED), (1, RED)], header=False)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        read_faces(tmp_path)


@pytest.fixture
def pictures(tmp_path):
    for name in ("a b/1.jpg", "a b/2.JPG", "c,d/3.png"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_bytes(RED)
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        "a b/1.jpg 1000\na b/2.JPG 1000\nc,d/3.png 7\n",
        "\ufeffMy faces\r\n\r\npath;label\r\na b\\1.jpg;1000\r\n"
        ";\r\na b\\2.JPG;1000.0\r\nc,d\\3.png;007;",
        '"image","id"\r"./a b/1.jpg","1000"\r"a b/2.JPG","1000"\r"c,d/3.png","7"\r"c,d/3.png","7"',
        "  a b/1.jpg   1000  \n# a note\na b/2.JPG\t1000\nc,d/3.png, 7\n\n\n",
        "1\ta b/1.jpg\t1000\t1\t2\t3\t4\n0\ta b/2.JPG\t1000\n1\tc,d/3.png\t7\n",
    ],
    ids=["clean", "excel", "quoted", "typed", "lst"],
)
def test_a_list_as_people_save_it(pictures, content):
    (pictures / "list.txt").write_bytes(content.encode())
    faces = read_faces(pictures / "list.txt")
    assert faces.identities == ["7", "1000"] and faces.labels.tolist() == [1, 1, 0]
    assert all(faces.images.pixels(index).any() for index in range(3))


def test_labels_may_be_names(pictures):
    (pictures / "list.csv").write_text('a b/1.jpg,Zoë K\nc,d/3.png,"Doe, John"', encoding="utf-8")
    assert read_faces(pictures / "list.csv").identities == ["Doe, John", "Zoë K"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b/1.jpg 1\na b/2.J", "line 2: expected an image's path"),
        ("a b/1.jpg 1\na b/2.JPG", "line 2: expected an image's path and then its label"),
        ("a b/1.jpg 1\na b/1.jpg 2", "line 2: this image already has the label 1"),
        ("a b/1.jpg Ann\na b/2.JPG ANN", "line 2: the label differs only in case from 'Ann'"),
        ("1.gif;1\na b/2.JPG;1", "line 1: expected an image's path"),  # not taken for a title
        ("a b/1.jpg;1\n#REF!;2", "line 2: expected an image's path"),  # nor for a comment
        ("a b/1.jpg 1 train", "line 1: expected one label"),
        ("elsewhere/1.jpg 1", "names elsewhere/1.jpg, which is not under"),
        ("a b/1.jpg 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_list(pictures, content, message):
    (pictures / "list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read_faces(pictures / "list.txt")


def test_whole_numbers_as_programs_write_them():
    written = ["007", "7.0", "7.130000e+02", "3E+00", "7.000", "7E+02", "7.5", "7.135e+02"]
    assert list(map(text.whole, written)) == [7, 7, 713, 3, None, None, None, None]


def test_celebas_identity_file(shared, tmp_path):
    listing = shutil.copy(shared / "samples/celeba/identity_CelebA.head.txt", tmp_path / "ids.txt")
    (tmp_path / "img_align_celeba").mkdir()
    (tmp_path / "img_align_celeba/000001.jpg").write_bytes(RED)
    faces = read_faces(listing)
    assert len(faces) == 2000 and faces.identities[faces.labels[0]] == "2880"
    assert faces.images.name(1).endswith("img_align_celeba/000002.jpg")


@pytest.mark.parametrize(
    "content", ["1 2\n30 4", "\ufeffa,b\r\n1,2\r\n,\r\n30,4\r\n", "x\r1;2.0\r# y\r30;4"]
)
def test_integer_tables(tmp_path, content):
    (tmp_path / "t").write_bytes(content.encode())
    assert text.integer_table(tmp_path / "t", 2).tolist() == [[1, 2], [30, 4]]


@pytest.mark.parametrize("name", ["py2_bytes.bin", "protocol5_arrays.bin", "small_lfw.bin"])
def test_real_bin_packs(shared, name):
    expected = json.loads((shared / "samples/bin/expected.json").read_text())[name]
    images, same = read_pack(shared / "samples/bin" / name)
    assert same.tolist() == expected["issame"] and len(images) == 20
    assert all(images.pixels(index).shape == (112, 112, 3) for index in range(20))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("arrays", [False, True])
def test_bin_packs_of_every_kind(tmp_path, protocol, arrays):
    image = np.frombuffer(RED, np.uint8)[:, None].copy() if arrays else RED
    for flags in ([True, False], [np.True_, np.False_], np.array([True, False])):
        (tmp_path / "x.bin").write_bytes(pickle.dumps(([image] * 4, flags), protocol))
        images, same = read_pack(tmp_path / "x.bin")
        assert same.tolist() == [True, False] and images.pixels(3)[0, 0].tolist() == [255, 0, 0]


def test_a_bin_pack_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "x.bin").write_bytes(pickle.dumps(([Payload()] * 2, [True])))
    with pytest.raises(InputError, match=r"x\.bin, byte \d+.*asks to run \w+\.mkdir"):
        read_pack(tmp_path / "x.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04]r\xff\xff\xff\x7f.",  # a memo of two billion entries
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b"x.",  # a terabyte of bytes
        pickle.dumps(([RED] * 3, [True, False])),
    ],
)
def test_a_bin_pack_that_lies_costs_nothing(tmp_path, content):
    (tmp_path / "x.bin").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"x\.bin"):
        read_pack(tmp_path / "x.bin")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def _read_all(images):
    for index in range(len(images)):
        with contextlib.suppress(UnreadableImage):
            images.pixels(index)


edits = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 6),
        st.binary(max_size=4)
        | st.sampled_from([b"\n", b" ", b",", b"-", b"9" * 30, b"\xff\xff\xff\x7f"]),
    ),
    min_size=1,
    max_size=3,
)


def assert_scores_are_fractions(benchmark):
    count = len(benchmark.images)
    result = benchmark.score(np.eye(count, dtype=np.float32), np.ones(count, bool))
    assert all(value is None or 0 <= value <= 1 for value in result.values().values())


def fuzzed(data, edits):
    for where, dropped, inserted in edits:
        at = int(where * len(data))
        data = data[:at] + inserted + data[at + (dropped if dropped < 6 else len(inserted)) :]
    return data


@settings(max_examples=int(os.environ.get("ANGAUG_FUZZ", 100)))
@given(edits=edits)
@pytest.mark.parametrize(
    "name", ["train.rec", "train.idx", "x.bin", "labels", "own", "lfw", "ytf", "points"]
)
def test_fuzzed_files_are_read_or_refused_by_name(tmp_path, monkeypatch, name, edits):
    monkeypatch.setattr(recordio, "_MANY", 4 * (len(edits) % 2) * 9)
    write_pack(tmp_path / "pack", [(0, RED), (0, RED), (5, RED)], header=True)
    for image in ("A/A_0001.jpg", "A/A_0002.jpg", "B/B_0001.jpg", "A/1/1.jpg", "B/1/1.jpg"):
        (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / image).write_bytes(RED)
    array = np.frombuffer(RED, np.uint8)
    clean = {
        "x.bin": pickle.dumps(([RED, array, array, RED], [True, np.False_]), 2 + len(edits)),
        "labels": b"A/A_0001.jpg 3\nA/A_0002.jpg 3\nB/B_0001.jpg 4\n",
        "own": b"A/A_0001.jpg A/A_0002.jpg 1\nA/A_0001.jpg B/B_0001.jpg 0\n",
        "lfw": b"1\t1\nA\t1\t2\nA\t1\tB\t1\n",
        "ytf": b"1, 1, A/1, A/1, 1\n2, 1, A/1, B/1, 0\n",
        "points": b"2\nA/A_0001.jpg 38 52 74 52 56 72 42 92 71 92\n",
    }
    path = tmp_path / name if name in clean else tmp_path / "pack" / name
    path.write_bytes(fuzzed(clean.get(name) or path.read_bytes(), edits))
    try:
        if name == "points":
            assert np.isfinite(read_landmarks(path)[1]).all()
            return
        benchmark = read_benchmark(path)
        _read_all(benchmark.images)
        assert_scores_are_fractions(benchmark)
    except InputError as error:
        assert path.stem in str(error)


IJB_A_HEADER = b"TEMPLATE_ID,SUBJECT_ID,FILE,MEDIA_ID,SIGHTING_ID,FACE_X,FACE_Y\n"
IJB_A_ROWS = b"1,5,img/1.jpg,1,1,3.5,4\n2,5,img/2.jpg,2,2,,\n3,6,img/3.jpg,3,3,1,1\n"
POINTS = b" 38 52 74 52 56 72 42 92 71 92 0.9\n"
LAYOUTS = [
    {
        "IJB-A_11_sets/split1/verify_metadata_1.csv": IJB_A_HEADER + IJB_A_ROWS,
        "IJB-A_11_sets/split1/verify_comparisons_1.csv": b"1,2\n1,3\n",
        "IJB-A_1N_sets/split1/search_probe_1.csv": IJB_A_HEADER + IJB_A_ROWS,
        "IJB-A_1N_sets/split1/search_gallery_1.csv": IJB_A_HEADER + b"1,5,img/1.jpg,1,1,3.5,4\n",
    },
    {
        "meta/ijbb_face_tid_mid.txt": b"1.jpg 1 7\n2.jpg 2 8\n3.jpg 3 9\n",
        "meta/ijbb_name_5pts_score.txt": b"".join(b"%d.jpg" % n + POINTS for n in (1, 2, 3)),
        "meta/ijbb_template_pair_label.txt": b"1 2 1\n1 3 0\n",
        "meta/ijbb_1N_probe_mixed.csv": b"T,S\n2,5\n",
        "meta/ijbb_1N_gallery_S1.csv": b"T,S\n1,5\n",
        "meta/ijbb_1N_gallery_S2.csv": b"T,S\n3,6\n",
    },
    {
        "facescrub_features_list.json": b'{"path": ["A/1.png", "A/2.png"], "id": ["A", "A"]}',
        "megaface_lst": b"x/1.jpg\nx/2.jpg\n",
        "facescrub_noises.txt": b"# note\n1.png\n",
        "megaface_noises.txt": b"x/1.jpg\n",
    },
]


@settings(max_examples=int(os.environ.get("ANGAUG_FUZZ", 100)))
@given(edits=edits, which=st.integers(0, 11))
@pytest.mark.parametrize("layout", LAYOUTS, ids=["ijb_a", "ijb_b", "megaface"])
def test_fuzzed_layouts_are_read_or_refused_by_name(tmp_path, layout, edits, which):
    damaged = list(layout)[which % len(layout)]
    images = dict.fromkeys(["facescrub_images/A/1.png", "megaface_images/x/1.jpg"], RED)
    for name, data in (layout | images).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(fuzzed(data, edits) if name == damaged else data)
    try:
        assert_scores_are_fractions(read_benchmark(tmp_path))
    except InputError as error:
        assert damaged in str(error)


def test_training_keeps_a_packs_labels(command, drawn, tmp_path):
    files = sorted((drawn / "val").rglob("*.*"))
    write_pack(
        tmp_path / "pack",
        [([3, 7, 1000][i // 8], f.read_bytes()) for i, f in enumerate(files)],
        header=True,
    )
    command("train", "--data", "pack", "--recipe", "cpu", "--steps", 1, "--out", "run")
    state = load_checkpoint(tmp_path / "run")
    assert (
        state["identities"] == ["3", "7", "1000"]
        and state["head"]["class_counts"].tolist() == [8] * 3
    )


def test_inspect(command, drawn, tmp_path):
    root = shutil.copytree(drawn / "train", tmp_path / "faces")
    assert "No problems" in command("inspect", root)
    first, second, *_ = sorted(root.iterdir())
    shutil.copy(min(first.iterdir()), second / "copy.jpg")
    (first / "cut.jpg").write_bytes(RED[:20])
    cv2.imwrite(str(first / "photo.jpg"), np.zeros((250, 250, 3), np.uint8))
    (root / "nobody").mkdir()
    shown = command("inspect", root, "--out", "tail.png")
    for line in (
        "2 identities          49 images",
        "cut.jpg: not an image",
        "photo.jpg: 250x250",
        "1 the same picture under two",
        "nobody",
    ):
        assert line in shown
    assert cv2.imread("tail.png").std() > 10
