from pathlib import Path

import pytest

from angaug.errors import InputError
from angaug.training.config import make_config


def test_the_recipe_follows_the_data():
    assert make_config({}).recipe == "demo"
    config = make_config({"data": "faces"})
    assert (config.recipe, config.backbone, config.scale, config.strength) == (
        "resnet50", "resnet50", 64, 1,
    )  # fmt: skip


def test_flags_outrank_the_file_and_the_file_the_recipe(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('recipe = "cpu"\ndim = 32\nlr = 1\nsteps = 9\n')
    config = make_config({"lr": 0.5, "epochs": 2}, file)
    assert (config.backbone, config.dim, config.lr, config.steps) == ("small", 32, 0.5, None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", b'batch_size = 8\ndata = "x"\n'),
        ("a.TOML", b'\xef\xbb\xbf# mine\r\n\r\nBatch-Size = 8\r\nDATA = "x"'),
        ("a.json", b'{"batch-size": 8, "data": "x", "lr": null}'),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert make_config({}, tmp_path / name) == make_config({"batch_size": 8, "data": Path("x")})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "batchsize = 8", "no setting 'batchsize'; did you mean batch_size"),
        ("a.toml", "batch_size = 8.5", "--batch-size must be a whole number, got 8.5"),
        ("a.toml", "lr = nan", "--lr must be finite"),
        ("a.toml", "lr = 0", "--lr must be above 0"),
        ("a.toml", "m2 = 28.6", "m2 must be in radians"),
        (
            "a.toml",
            'recipe = "gpu"',
            "--recipe must be one of resnet50, paper, cpu, demo, got 'gpu'",
        ),
        ("a.toml", "\nlr: 3", r"a\.toml: .*line 2"),
        ("a.toml", "lr = 1\nLR = 2", "lr is set twice"),
        ("a.json", '{"lr": 1, "lr": 2}', "lr is set twice"),
        ("a.json", "[1]", "must hold settings by name"),
        ("a.py", "import os", r"must be \.toml or \.json"),
    ],
)
def test_a_wrong_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        make_config({}, tmp_path / name)
