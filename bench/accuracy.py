"""Every study of docs/accuracy.md, as calls of `angaug compare`: `python -m bench.accuracy SET`.

SET holds train/ and val/. A run whose scores are in --out already is not repeated.
"""

import argparse
import random
import shlex
import sys
import tempfile
from pathlib import Path

from angaug import cli

# Four settings for each method. The first is the one to beat.
_TUNED: dict[str, list[tuple[float, ...]]] = {
    "angaug:m2=0.3,m3=0.2,lr=0.01,scale={},strength={},rare_threshold={}": [
        (24, 4, 20), (24, 1, 20), (24, 2, 1), (32, 2, 20),
    ],
    "combined:m2=0.3,scale={},m3={},lr={}": [
        (24, 0.2, 0.01), (16, 0.2, 0.02), (32, 0.2, 0.01), (24, 0.35, 0.01),
    ],
    "arcface:scale={},m2={},lr={}": [
        (24, 0.5, 0.01), (16, 0.5, 0.02), (32, 0.5, 0.01), (24, 0.35, 0.01),
    ],
    "cosface:scale={},m3={},lr={}": [
        (24, 0.35, 0.01), (16, 0.35, 0.02), (32, 0.35, 0.01), (24, 0.5, 0.01),
    ],
    "sphereface:scale={},m1={},lr={}": [
        (24, 1.35, 0.01), (16, 1.35, 0.02), (32, 1.35, 0.01), (24, 1.2, 0.01),
    ],
    "adaface:scale={},m3={},lr={}": [
        (24, 0.4, 0.01), (16, 0.4, 0.02), (32, 0.4, 0.01), (24, 0.55, 0.01),
    ],
    "softmax:lr={},weight_decay={}": [(0.01, 0.1), (0.01, 1), (0.01, 2.5), (0.005, 1)],
    "center:lr=0.01,weight_decay={},center_weight={}": [
        (0.1, 0.003), (0.1, 0.1), (1, 0.003), (1, 0.001),
    ],
    "ftl:lr={},weight_decay={},ftl_penalty={},ftl_pretrain={}": [
        (0.01, 0.1, 0.25, 0.6), (0.01, 0.1, 0.25, 0.9), (0.01, 1, 0.25, 0.6), (0.005, 1, 1, 0.6),
    ],
}  # fmt: skip
_HELD = "--data {parts}/fit --benchmark held {parts}/held --seeds 0 --epochs 10"
_SHORT = f"{_HELD} --recipe cpu --lr 0.01 --strength 4 --methods"
_FULL = "--data {set}/train --benchmark val {set}/val --recipe cpu"
_START = "--recipe", "cpu", "--strength", "4"
STUDIES = {
    "headline": f"{_FULL} --methods angaug combined arcface cosface",
    "methods": f"{_FULL} --seeds 0",
    "full-length": "--data {parts}/fit --benchmark held {parts}/held --seeds 0 --recipe cpu "
    "--methods angaug angaug:strength=4 angaug:covariance_of=centres combined ftl:weight_decay=1",
    "tuning": f"{_SHORT} " + " ".join(k.format(*row) for k, rows in _TUNED.items() for row in rows),
    "draws": f"{_SHORT} angaug --sweep count=1,10,30,60,120",
    "strength": f"{_SHORT} angaug --sweep strength=1,2,4,8,16",
    "batch": f"{_HELD} --recipe cpu --strength 4 --methods angaug --sweep batch-size=32,64,128,256",
    "controls": f"{_SHORT} angaug combined angaug:covariance_of=isotropic "
    "angaug:covariance_of=shrink angaug:covariance_of=centres angaug:passes=alternate "
    "combined:oversample=4 combined:drop_rare=true,steps=690 combined:scale=64 angaug:scale=64",
    "paper": f"{_HELD} --recipe paper --backbone small --dim 128 --methods angaug "
    "angaug:rare_lr=0.1 angaug:rare_lr=0.001 angaug:optimizer=ranger,lr=0.1 angaug:passes=mixed",
    "fine-tuning": "--data {parts}/few --init {start} --strength 4 --benchmark same {parts}/rest "
    "--benchmark val {set}/val --methods angaug combined --sweep lr=1e-9,3e-4,1e-3,3e-3",
}


def split(train: Path, parts: Path) -> None:
    """`held` has 230 people of 2 to 20 images and 300 of one, and `fit` the others.

    Of each held person with three images or more, `few` has one to five, and `rest` two or more.
    """
    people = {folder.name: sorted(folder.iterdir()) for folder in sorted(train.iterdir())}
    chooser, held = random.Random(0), set[str]()
    for least, most, count in ((2, 20, 230), (1, 1, 300)):
        held |= set(
            chooser.sample([k for k, v in people.items() if least <= len(v) <= most], count)
        )
    for name, images in people.items():
        shares = {"held" if name in held else "fit": images}
        if name in held and (few := min(5, len(images) - 2)) > 0:
            shares |= {"few": images[:few], "rest": images[few:]}
        for part, own in shares.items():
            (parts / part / name).mkdir(parents=True)
            for image in own:
                (parts / part / name / image.name).symlink_to(image.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("set", type=Path, metavar="SET")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--out", type=Path, default=Path("docs/results/accuracy"))
    options, flags = parser.parse_known_args()
    start, status = options.out / "runs/start", 0
    with tempfile.TemporaryDirectory() as parts:
        split(options.set / "train", Path(parts))
        places = {"set": options.set, "parts": parts, "start": start}
        for name in options.studies:
            if "{start}" in STUDIES[name] and not (start / "summary.json").exists():
                cli.main(["train", "--data", f"{parts}/fit", *_START, "--out", str(start)])
            words = [word.format(**places) for word in shlex.split(STUDIES[name])]
            named = "--name", name, "--out", str(options.out), "--no-tensorboard"
            status |= cli.main(["compare", *words, *named, *flags])
    sys.exit(status)


if __name__ == "__main__":
    main()
