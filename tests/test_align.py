import json
import sys

import cv2
import numpy as np
import pytest
from miniatures import ijb_a, lines, put
from PIL import Image

from angaug.data.alignment import read_landmarks, similarity, warp
from angaug.data.images import decode
from angaug.evaluation.benchmarks import read_benchmark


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
    assert 'pip install "angaug[align]"' in command(
        "align", people[0][0][0].parent, "x", fails=True
    )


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
