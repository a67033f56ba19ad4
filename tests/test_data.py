import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from angaug.data.augment import ImageAugmentation
from angaug.data.demo import DrawnImages
from angaug.data.folder import find_images, read_folder
from angaug.data.images import decode, to_input
from angaug.data.loader import Loader, in_order, shuffled
from angaug.errors import InputError

ORANGE = (200, 100, 20)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write(root, *names, size=(112, 112)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(Image.new("RGB", size, ORANGE), "JPEG"))


def everything(root, **options):
    faces = read_folder(root)
    loader = Loader(faces.images, 112, **options)
    return loader, list(loader.batches(in_order(len(faces), 4)))


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("RGB", (8, 8), ORANGE), "JPEG", ORANGE),
        (Image.new("RGBA", (8, 8), (*ORANGE, 255)), "PNG", ORANGE),
        (Image.new("RGB", (8, 8), ORANGE).quantize(), "PNG", ORANGE),
        (Image.new("RGB", (8, 8), ORANGE).convert("CMYK"), "JPEG", ORANGE),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", (90, 90, 90)),
    ],
    ids=["rgb", "rgba", "palette", "cmyk", "grey", "16_bit"],
)
def test_every_mode_gives_rgb(image, format, expected):
    np.testing.assert_allclose(decode(encoded(image, format))[4, 4], expected, atol=3)


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste(ORANGE, (0, 0, 16, 16))
    exif[0x0112] = 6  # turn clockwise to view, so the left half goes to the top
    pixels = decode(encoded(image, "JPEG", exif=exif))
    assert pixels.shape == (32, 16, 3)
    np.testing.assert_allclose(pixels[4, 8], ORANGE, atol=4)


def test_red_is_channel_0_from_minus_1_to_1():
    pixels = decode(encoded(Image.new("RGB", (4, 4), (255, 0, 0))))
    assert to_input(torch.from_numpy(pixels)[None])[0, :, 0, 0].tolist() == [1, -1, -1]


def test_our_own_plots_are_not_taken_for_faces(command, drawn, tmp_path):
    shutil.copytree(drawn / "train", tmp_path, dirs_exist_ok=True)
    write(tmp_path, "kid/kid-roc.png", "kid/.lock")
    before = find_images(tmp_path)
    flags = ["--data", ".", "--recipe", "cpu", "--steps", 2]
    command("train", *flags)
    command("inspect", ".")
    command("eval", "runs/cpu-1", "--data", ".")
    command("eval", "runs/cpu-1/checkpoint.pt", "--data", ".")
    study = ["--out", "study", "--name", "mine", "--methods", "angaug", "--seeds", 0]
    command("compare", *flags, *study, "--benchmark", "all", ".")
    assert len([*tmp_path.glob("runs/**/*.png"), *tmp_path.glob("study/*.png")]) == 7
    assert find_images(tmp_path) == before and "kid/kid-roc.png" in before


def test_a_folder_as_people_keep_it(tmp_path):
    write(tmp_path, "1000/a.JPG", "3/b.jpeg", "3/holiday/c.jpg", "Zoë K/d.jpg")
    write(tmp_path, "3/._b.jpeg", "3/notes.txt", ".trash/x.jpg", "__MACOSX/3/b.jpg", "cover.jpg")
    (tmp_path / "empty").mkdir()
    (tmp_path / "3" / "loop").symlink_to(tmp_path)
    faces = read_folder(tmp_path)
    assert faces.identities == ["1000", "3", "Zoë K"] and faces.counts.tolist() == [1, 2, 1]
    assert faces.images.path(2) == "3/holiday/c.jpg"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no images"),
        (["a.jpg"], "needs a subfolder for each identity"),
        (["train/ann/a.jpg", "val/bob/a.jpg"], "look like whole sets"),
    ],
)
def test_a_folder_of_the_wrong_shape(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        read_folder(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named_counted_and_left_out(tmp_path, capsys, workers):
    write(tmp_path, *(f"ann/{number}.jpg" for number in range(6)))
    cut = tmp_path / "ann/1.jpg"
    cut.write_bytes(cut.read_bytes()[:-60])
    (tmp_path / "ann/4.jpg").write_bytes(b"")
    loader, batches = everything(tmp_path, workers=workers)
    assert [batch.indices.tolist() for batch in batches] == [[0, 2, 3], [5]]
    assert [len(batch.pixels) for batch in batches] == [3, 1] and len(loader.unreadable) == 2
    assert str(cut) in capsys.readouterr().err


def test_workers_share_the_set_and_are_sent_no_copy_of_it():
    class Unpicklable(DrawnImages):
        pass

    images = Unpicklable(np.arange(4), 0)
    (batch,) = Loader(images, 112, workers=1).batches([np.array([3])])
    assert np.array_equal(batch.pixels[0], images.pixels(3))


def test_many_damaged_images_stop_the_run(tmp_path):
    write(tmp_path, "ann/0.jpg")
    for number in (1, 2):
        (tmp_path / f"ann/{number}.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"too many images are unreadable.*2\.jpg"):
        everything(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unaligned_photo_is_refused_unless_asked_for(tmp_path, workers):
    write(tmp_path, "ann/large.jpg", size=(224, 224))
    write(tmp_path, "ann/photo.jpg", size=(250, 250))
    with pytest.raises(
        InputError, match=r"^\S*photo.jpg is 250x250.*112x112.*angaug align.*--assume-aligned"
    ):
        everything(tmp_path, workers=workers)
    assert everything(tmp_path, assume_aligned=True)[1][0].pixels.shape == (2, 112, 112, 3)


def test_the_order_depends_on_the_seed_and_the_step_alone():
    whole = np.stack(list(shuffled(12, 4, 0, range(6))))
    assert sorted(whole[:3].flat) == sorted(whole[3:].flat) == list(range(12))
    assert not np.array_equal(whole[:3], whole[3:])
    assert np.array_equal(list(shuffled(12, 4, 0, range(4, 6))), whole[4:])


def test_with_no_amounts_augmentation_only_mirrors():
    images = torch.rand(200, 3, 8, 8)
    out = ImageAugmentation(rotation=0, crop=0, jitter=0)(images, torch.Generator())
    same, mirrored = (
        (out - each).abs().amax((1, 2, 3)) < 1e-5 for each in (images, images.flip(3))
    )
    assert (same ^ mirrored).all() and 70 < same.sum() < 130


def test_augmentation_moves_a_point_as_far_as_it_says():
    images = torch.zeros(300, 3, 41, 41)
    images[:, :, 5, 20] = 1  # 15 pixels above the centre
    out = ImageAugmentation(rotation=30, crop=0, jitter=0)(images, torch.Generator())
    sideways = out[:, 0].amax(1).argmax(1) - 20
    assert sideways.abs().max() in (7, 8)
