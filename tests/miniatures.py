"""Each benchmark's layout, built from twenty people's faces."""

import pickle
import shutil

import cv2
import numpy as np

from angaug.data.alignment import TEMPLATE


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


def megaface(root, people):
    """Five people are the probes, and the others the distractors."""
    for name, chosen in {"facescrub": range(5), "megaface": range(5, 20)}.items():
        paths = {f"P{i}/{n}.jpg": people[i][n][1] for i in chosen for n in range(3)}
        lines(root / f"data/{name}_lst", paths)
        for path, source in paths.items():
            put(source, root / f"data/{name}_images" / path)
    return [root]
