"""eval, embed, export and align from end to end, on miniatures of each benchmark."""

import json
import pickle
import shutil
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import angaug
from angaug.cli import main
from angaug.data.alignment import TEMPLATE, read_landmarks, similarity, warp
from angaug.data.images import decode, to_input
from angaug.errors import InputError
from angaug.evaluation.benchmarks import read_benchmark
from angaug.models import BACKBONES


@pytest.fixture(scope="session")
def detector(shared):
    return shared / "samples/face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="session")
def people(real_faces):
    """Twenty people's photos, three each: (the 250×250 photo, its aligned crop)."""
    return [
        [
            (photo, real_faces / "val" / folder.name / photo.name)
            for photo in sorted(folder.iterdir())
        ]
        for folder in sorted((real_faces / "unaligned").iterdir())
    ]


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows))


# Each miniature holds the same pairs: person i's first picture against their own second, and
# against the second of everyone else.
PAIRS = [(i, j) for i in range(20) for j in range(20)]


def own(root, people):
    for i, person in enumerate(people):
        for n in (0, 1):
            put(person[n][1], root / f"img {i}-{n}.jpg")
    lines(
        root / "p.csv", ["a;b;same", *(f"img {i}-0.jpg;img {j}-1.jpg;{i == j}" for i, j in PAIRS)]
    )
    return [root / "p.csv"]


def lfw(root, people):
    for i, person in enumerate(people):
        for n in (0, 1):
            put(person[n][1], root / f"P{i}/P{i}_000{n + 1}.jpg")
    lines(root / "pairs.txt", [f"P{i}\t1\t2" if i == j else f"P{i}\t1\tP{j}\t2" for i, j in PAIRS])
    return [root, root / "pairs.txt"]


def pack(root, people):
    images = [people[at][n][1].read_bytes() for pair in PAIRS for n, at in enumerate(pair)]
    root.mkdir()
    (root / "lfw.bin").write_bytes(pickle.dumps((images, [i == j for i, j in PAIRS])))
    return [root / "lfw.bin"]


def ytf(root, people):
    for i, person in enumerate(people):
        for n in (0, 1):  # a video of a picture and its mirror
            put(person[n][1], root / f"P{i}/{n}/1.jpg")
            cv2.imwrite(str(root / f"P{i}/{n}/2.png"), cv2.imread(str(person[n][1]))[:, ::-1])
    rows = [f"{i // 2 + 1}, {j}, P{i}/0, P{j}/1, {int(i == j)}" for i, j in PAIRS]
    lines(
        root / "splits.txt", ["split number, pair number, first name, second name, is same", *rows]
    )
    return [root, root / "splits.txt"]


def ijb_a(root, people, which=1):
    header = "TEMPLATE_ID,SUBJECT_ID,FILE,MEDIA_ID,SIGHTING_ID,FRAME"
    header += ",FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT"
    rows = [
        [f"{100 * n + i},{i},img/{i}-{n}.JPEG,{n},0,,75,60,100,130" for i in range(20)]
        for n in (0, 1)
    ]
    for i, person in enumerate(people):
        for n in (0, 1):
            put(person[n][which], root / f"img/{i}-{n}.jpg")
    for k in (1, 2):
        lines(
            root / f"IJB-A_11_sets/split{k}/verify_metadata_{k}.csv", [header, *rows[0], *rows[1]]
        )
        lines(
            root / f"IJB-A_11_sets/split{k}/verify_comparisons_{k}.csv",
            [f"{i},{100 + j}" for i, j in PAIRS],
        )
        lines(root / f"IJB-A_1N_sets/split{k}/search_gallery_{k}.csv", [header, *rows[0][:10]])
        lines(root / f"IJB-A_1N_sets/split{k}/search_probe_{k}.csv", [header, *rows[1]])
    return [root]


def ijb_b(root, people):
    faces = [(i, n) for i in range(20) for n in (0, 1)]
    (root / "loose_crop").mkdir(parents=True)
    for i, n in faces:
        loose = cv2.copyMakeBorder(
            cv2.imread(str(people[i][n][1])), 20, 9, 30, 5, cv2.BORDER_CONSTANT
        )
        cv2.imwrite(str(root / f"loose_crop/{i}-{n}.png"), loose)
    points = " ".join(map(str, (TEMPLATE + np.array([30, 20])).flat))
    lines(root / "meta/ijbb_face_tid_mid.txt", [f"{i}-{n}.png {100 * n + i} 1" for i, n in faces])
    lines(root / "meta/ijbb_name_5pts_score.txt", [f"{i}-{n}.png {points} 0.9" for i, n in faces])
    lines(
        root / "meta/ijbb_template_pair_label.txt",
        [f"{i} {100 + j} {int(i == j)}" for i, j in PAIRS],
    )
    return [root]


def flags(paths, names=("--data", "--pairs")):
    return [each for pair in zip(names, paths, strict=False) for each in pair]


@pytest.mark.parametrize("miniature", [own, lfw, pack, ytf, ijb_a, ijb_b])
def test_every_layout_of_the_same_pairs_gives_the_same_tar(
    command, trained, people, tmp_path, miniature
):
    first, second = (angaug.load(trained)([person[n][1] for person in people]) for n in (0, 1))
    scores = first @ second.T
    expected = (scores.diagonal() > np.sort(scores[~np.eye(20, dtype=bool)])[-4]).mean()
    paths = miniature(tmp_path / "set", people)
    shown = json.loads(command("eval", trained, *flags(paths), "--json", "--plots", "plots"))
    assert expected > 0 and shown["tar@far=0.01"] == pytest.approx(expected)
    assert shown["spread"]["tar@far=0.01"] and "tar@far=0.001" in shown["unresolved"]
    assert len(list(tmp_path.glob("plots/*-roc.png"))) == 1


@pytest.mark.parametrize("miniature", [lfw, pack, ijb_a])
def test_any_of_them_validates_training(command, drawn, people, tmp_path, miniature):
    paths = miniature(tmp_path / "set", people)
    settings = (
        "--recipe",
        "cpu",
        "--steps",
        2,
        "--out",
        "run",
        *flags(paths, ("--val", "--val-pairs")),
    )
    assert "TAR at FAR 1e-2" in command("train", "--data", drawn / "train", *settings)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    shown = json.loads(command("eval", "run", *flags(paths), "--json"))
    assert summary["tar@far=0.01"] == shown["tar@far=0.01"]


def test_megaface(command, trained, people, tmp_path):
    listed = {"facescrub": [f"P{i}/{n}.jpg" for i in range(5) for n in range(3)]}
    listed["megaface"] = [f"P{i}/{n}.jpg" for i in range(5, 20) for n in range(3)]
    for name, paths in listed.items():
        lines(tmp_path / f"data/{name}_lst", paths)
        for path in paths:
            put(people[int(path[1:-6])][int(path[-5])][1], tmp_path / f"data/{name}_images" / path)
    units = angaug.load(trained)([crop for person in people for _, crop in person])
    scores = units[:15] @ units.T
    hits = [
        scores[p, g] >= scores[p, 15:].max()
        for p in range(15)
        for g in range(15)
        if p != g and p // 3 == g // 3
    ]
    shown = command("eval", trained, "--data", tmp_path, "--plots", "plots")
    assert np.mean(hits) > 0 and f"rank-1{np.mean(hits):27.2%}" in shown
    assert "FAR 1e-6           too few pairs" in shown and len(list(tmp_path.glob("plots/*"))) == 2


def test_pairs_with_an_unreadable_image_are_counted_out(command, trained, people, tmp_path):
    paths = lfw(tmp_path / "set", people)
    (tmp_path / "set/P3/P3_0001.jpg").unlink()
    counts = json.loads(command("eval", trained, *flags(paths), "--json", "--plots", "."))["counts"]
    assert counts == {
        "genuine_pairs": 19,
        "impostor_pairs": 361,
        "pairs_left_out": 20,
        "unreadable_images": 1,
    }


def test_shared_identities_are_warned_of(drawn, tmp_path, capsys):
    sets = "--data", str(drawn / "val"), "--val", str(drawn / "val"), "--out", str(tmp_path)
    assert main(["train", *sets, "--recipe", "cpu", "--steps", "1"]) == 0
    assert "6 of --val's 6 identities are in --data too" in capsys.readouterr().err


def test_unaligned_photos_are_refused_everywhere(command, trained, real_faces):
    photos = real_faces / "unaligned"
    for arguments in (
        ["train", "--recipe", "cpu", "--steps", 1, "--data", photos],
        ["eval", trained, "--data", photos, "--plots", "."],
        ["embed", trained, photos, "--out", "x.npz"],
    ):
        assert "`angaug align SRC DST` first, or pass --assume-aligned" in command(
            *arguments, fails=True
        )
        command(*arguments, "--assume-aligned")


def distance(path, expected):
    return np.abs(cv2.imread(str(path)).astype(float) - cv2.imread(str(expected))).mean()


def test_the_crop_is_insightfaces(shared):
    folder = shared / "samples/align"
    expected = json.loads((folder / "expected.json").read_text())
    matrix = similarity(np.array(expected["landmarks"]))
    np.testing.assert_allclose(matrix, expected["matrix"], atol=2e-3)
    crop, theirs = (
        warp(decode((folder / expected["image"]).read_bytes()), matrix),
        decode((folder / expected["aligned"]).read_bytes()),
    )
    assert np.abs(crop.astype(int) - theirs).mean() < 0.5


def test_shrinking_averages_and_keeps_its_place():
    stripes = np.zeros((900, 900, 3), np.uint8)
    stripes[:, :448:2] = 200
    crop = warp(stripes, np.array([[0.125, 0, -0.4375], [0, 0.125, -0.4375]]))
    assert (crop[50, 1:56] == 100).all() and not crop[50, 56:].any()


def test_align(command, detector, people, tmp_path):
    photo, crop = people[0][0]
    for name in ("a/1.jpg", "b/2.JPG"):
        put(photo, tmp_path / "in" / name)
    # A phone's photo: large, lying on its side, with a smaller face beside the subject's.
    phone = Image.new("RGB", (3000, 4000), "grey")
    phone.paste(Image.open(photo).resize((1500, 1500), Image.BICUBIC), (800, 1200))
    phone.paste(Image.open(people[1][0][0]).resize((700, 700)), (50, 100))
    exif = Image.Exif()
    exif[0x0112] = 6
    phone.rotate(90, expand=True).save(tmp_path / "in/a/phone.jpg", exif=exif)
    Image.new("RGB", (300, 200), "blue").save(tmp_path / "in/a/sky.png")
    (tmp_path / "in/b/empty.jpg").touch()

    assert "3 aligned, 1 with no face, 1 unreadable" in command(
        "align", "in", "out", "--detector", detector
    )
    # YuNet's landmarks move by about 3 pixels when a photo is merely shifted or rescaled.
    assert distance("out/b/2.JPG", crop) < 5 and distance("out/a/phone.jpg", crop) < 15
    assert distance("out/a/1.jpg", people[1][0][1]) > 20
    listed = "a/sky.png\tno face found\nb/empty.jpg\tthe file is empty\n"
    assert (tmp_path / "out/no-face.txt").read_text() == listed
    (tmp_path / "out/a/1.jpg").unlink()
    assert "1 aligned, 2 already there" in command(
        "align", "in", "out", "--detector", detector, "--keep-faceless"
    )
    assert cv2.imread("out/a/sky.png").shape == (112, 112, 3)
    assert (tmp_path / "out/no-face.txt").read_text() == listed
    assert "must be apart" in command("align", "in", "in/out", fails=True)
    assert "is not a YuNet model" in command("align", "in", "x", "--detector", photo, fails=True)


def test_the_detector_comes_from_the_hub(command, detector, people, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *name: asked.append(name) or detector
    )
    assert "3 aligned" in command("align", people[0][0][0].parent, "out")
    assert asked == [("opencv/face_detection_yunet", detector.name)]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install -e ".[align]"' in command("align", people[0][0][0].parent, "x", fails=True)


@pytest.mark.parametrize("order", ["C", "F"], ids=["interleaved", "xs_then_ys"])
def test_align_from_landmarks(command, shared, tmp_path, order):
    folder = shared / "samples/align"
    expected = json.loads((folder / "expected.json").read_text())
    put(folder / expected["image"], tmp_path / "in/a/1.png")
    numbers = ";".join(map(str, np.array(expected["landmarks"]).flatten(order))).replace(".", ",")
    lines(tmp_path / "points.csv", ["Points", f"a/1.png;{numbers}"])
    command("align", "in", "out", "--landmarks", "points.csv")
    assert distance("out/a/1.png", folder / expected["aligned"]) < 0.5


def test_real_landmark_files(shared):
    celeba = read_landmarks(shared / "samples/celeba/list_landmarks_align_celeba.head.txt")
    mtcnn = read_landmarks(shared / "samples/lists/lfw_landmarks_head.txt")
    assert celeba[1][0, :2].tolist() == [[69, 109], [106, 113]] and len(celeba[0]) == 8
    assert mtcnn[1][0, 0].tolist() == [106.13015, 108.973488] and len(mtcnn[0]) == 100


def test_ijb_a_scenes_are_aligned_near_their_boxes(detector, people, tmp_path):
    images = read_benchmark(*ijb_a(tmp_path, people, which=0), detector=detector).images
    crops = [decode(person[0][1].read_bytes()).astype(int) for person in people]
    found = np.median([np.abs(images.pixels(i) - crops[i]).mean() for i in range(20)])
    images.detector.near = lambda scene, box: None
    from_box = np.median([np.abs(images.pixels(i) - crops[i]).mean() for i in range(20)])
    assert found < 15 and found < from_box < 25


def test_the_embedder(command, trained, drawn):
    paths, embedder = sorted((drawn / "val").rglob("*.png")), angaug.load(trained)
    units, arrays = embedder(paths), np.stack([decode(path.read_bytes()) for path in paths])
    command("embed", trained, drawn / "val", "--out", "x.npz")
    stored = dict(zip(*np.load("x.npz").values(), strict=True))
    for same in (
        embedder(arrays),
        embedder(map(Image.open, paths)),
        [stored[str(p.relative_to(drawn / "val"))] for p in paths],
    ):
        np.testing.assert_allclose(same, units, atol=1e-5)
    np.testing.assert_allclose(embedder(str(paths[2])), units[2], atol=1e-5)
    with pytest.raises(InputError, match=r"image 0 must be .* uint8 RGB"):
        embedder(arrays / 255)


@pytest.fixture
def arcface_torch_file(tmp_path, request):
    backbone = BACKBONES[request.param](64, 0)
    with torch.no_grad():
        for _ in range(20):  # so that the batch norms' statistics fit
            backbone(torch.rand(2, 3, 112, 112) * 2 - 1)
    torch.save({"state_dict_backbone": backbone.state_dict()}, tmp_path / "model.pt")
    return tmp_path / "model.pt", backbone.eval()


@pytest.mark.parametrize("arcface_torch_file", ["resnet18", "mobilefacenet"], indirect=True)
def test_an_arcface_torch_checkpoint_loads_and_exports(command, drawn, arcface_torch_file):
    path, backbone = arcface_torch_file
    pixels = np.stack([decode(each.read_bytes()) for each in sorted(drawn.rglob("*.png"))[:5]])
    images = to_input(torch.from_numpy(pixels)).contiguous()
    with torch.no_grad():
        expected = backbone(images)
    command("export", path, "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, 112, 112],
        ["batch", 64],
    ]
    for size in (1, 5):
        (output,) = session.run(None, {"data": images[:size].numpy()})
        assert np.linalg.norm(output - expected[:size].numpy()) < 1e-4 * expected[:size].norm()
    for model in (path, "model.onnx"):
        units = angaug.load(model)(pixels, mirror=False)
        np.testing.assert_allclose(units, torch.nn.functional.normalize(expected), atol=1e-4)


def test_an_exported_run_scores_as_the_run_does(command, trained, drawn, tmp_path):
    command("export", trained, "--out", "model.onnx")
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert len(onnx.load("model.onnx").graph.node) >= 8  # InsightFace refuses fewer
    ours, theirs = (
        command("eval", each, "--data", drawn / "val", "--json", "--plots", ".")
        for each in (trained, "model.onnx")
    )
    assert json.loads(ours) == json.loads(theirs)
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:999])
    assert "cut.onnx is not an ONNX model" in command(
        "eval", "cut.onnx", "--data", drawn / "val", fails=True
    )


def test_a_model_that_scales_its_own_pixels_and_takes_one_image(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        g (float[1, 3, 112, 112] x) => (float[1, 3] y) <float a = {127.5}, float b = {0.0078125}> {
            c = Sub(x, a)  d = Mul(c, b)  y = ReduceMean<axes = [2, 3], keepdims = 0>(d)
        }""")
    model.graph.node[0].name, model.graph.node[1].name = "_minusscalar0", "_mulscalar0"
    onnx.save(model, tmp_path / "m.onnx")
    red = np.full((2, 112, 112, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(
        angaug.load(tmp_path / "m.onnx")(red), np.array([[1, -1, -1]] * 2) / 3**0.5, rtol=1e-4
    )
