import csv
import html
import itertools
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from scipy.ndimage import gaussian_filter
from small_scans import BRIEFLY, pictures, save, scan, with_palette

import densefield
from densefield.images.files import write_image
from densefield.images.labels import read_labels


def check(source, **options):
    return densefield.check(source, progress=False, **options)


def kinds(result):
    return {(problem.kind, problem.cases, problem.is_error) for problem in result.problems}


@pytest.fixture
def spoiled(tmp_path):
    folder = pictures(tmp_path / "data", count=9)
    (folder / "images/0.png").write_bytes(b"\x89PNG")
    (folder / "masks/0.png").write_bytes(b"")
    save(folder / "masks/1.png", scan(1)[1][1:])
    (folder / "masks/2.png").rename(folder / "masks/stray.png")
    save(folder / "masks/3.png", 0 * scan(3)[1])
    save(folder / "images/5.tif", scan(4)[0])
    (folder / "images/5.png").unlink()
    save(folder / "masks/6.png", np.arange(24 * 32, dtype=np.uint16).reshape(24, 32))
    shutil.copy(folder / "images/7.png", folder / "images/7.jpg")
    return folder


def test_every_problem_is_listed_at_once(spoiled):
    result = check(spoiled)
    assert kinds(result) == {
        ("unusable file", ("0",), True),
        ("unusable file", ("1",), True),
        ("image without a label map", ("2",), True),
        ("label map without an image", ("stray",), True),
        ("empty label map", ("3",), False),
        ("duplicate images", ("4", "5"), False),
        ("unusable file", ("6",), True),
        ("listing", (), True),
    }
    text = "\n".join(problem.text for problem in result.problems)
    for part in ("images/0.png", "masks/0.png", "found 32×23", "expected 32×24", "768 different values", "7.jpg"):
        assert part in text


def test_train_stops_at_the_same_errors_and_writes_nothing(spoiled, tmp_path):
    with pytest.raises(ValueError, match="7 errors") as raised:
        densefield.train(spoiled, tmp_path / "run", steps=1, **BRIEFLY)
    assert all(problem.text in str(raised.value) for problem in check(spoiled).errors)
    assert not (tmp_path / "run").exists()


def test_a_sound_data_set_is_summarised_and_drawn(phantom, tmp_path):
    result = check(phantom, out=tmp_path)
    assert not result.problems
    assert result.summary["cases"] == "6 train, 2 test"
    assert result.summary["shape"] == "16×24×24 (z, y, x)"
    assert result.summary["spacing"] == "1×1×1 mm (z, y, x)"
    labels = np.concatenate([read_labels(path).data for path in phantom.glob("labels*/*")])
    assert result.summary["label 1"] == f"artery: {100 * (labels == 1).mean():.3g}% of voxels, in 8 case(s)"
    sheet = np.asarray(PIL.Image.open(tmp_path / "contact-sheet.png").convert("RGB"))
    assert (np.ptp(sheet, axis=-1) > 60).mean() > 0.01  # the overlays are all that is not grey
    assert (tmp_path / "report.html").read_text().count("<img") == 8
    with pytest.raises(FileExistsError, match="--overwrite"):
        check(phantom, out=tmp_path)


def test_case_names_stay_text(tmp_path):
    folder, names = pictures(tmp_path / "data"), ["=1+1", '<img src=x onerror="a()">', "$x^$ 患者", "{{ 7 }}"]
    for number, name in enumerate(names):
        for kind in ("images", "masks"):
            (folder / kind / f"{number}.png").rename(folder / kind / f"{name}.png")
    check(folder, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page
    assert all(name in html.unescape(page) for name in names)
    with (tmp_path / "out/cases.csv").open(encoding="utf-8") as table:
        assert {row["case"] for row in csv.DictReader(table)} == {"'=1+1", *names[1:]}


OBJECT_COUNTS = itertools.cycle([49, 55, 52, 49])


def instances(classes):
    count = next(OBJECT_COUNTS)
    return (np.arange(88, dtype=np.uint8) % count).reshape(8, 11).repeat(3, 0).repeat(3, 1)[:, :32]


@pytest.mark.parametrize(
    ("paint", "suffix", "message"),
    [
        (lambda classes: gaussian_filter(255 * (classes > 0).astype(np.uint8), 0.6), ".png", "anti-aliasing"),
        (
            lambda classes: gaussian_filter(np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])[classes], (0.5, 0.5, 0)),
            ".png",
            "anti-aliasing",
        ),
        (lambda classes: (classes + np.roll(classes, 1, 0)).astype(np.float32) / 2, ".nii", "nearest-neighbour"),
        (lambda classes: 3 * classes, ".jpg", "changes label values"),
        (lambda classes: np.where(np.eye(24, 32), 254, 255 * (classes > 0)).astype(np.uint8), ".png", "JPEG"),
        (instances, ".png", "instances"),
        (lambda classes: 2 * instances(classes), ".png", "instances"),
        (lambda classes: 0 * classes, ".png", "1 different value"),
    ],
    ids=["blurred", "blurred colours", "interpolated", "jpeg", "best jpeg", "instances", "cropped instances", "empty"],
)
def test_masks_whose_values_are_not_classes_are_explained(tmp_path, paint, suffix, message):
    with pytest.raises(ValueError, match=message):
        densefield.train(pictures(tmp_path, paint, suffix=suffix), tmp_path / "run", steps=1, **BRIEFLY)


def test_a_thin_class_is_not_taken_for_a_blurred_edge(tmp_path):
    def outlined(classes):
        return np.where((classes > 0) != np.roll(classes > 0, 1, 0), 128, 255 * (classes > 0)).astype(np.uint8)

    assert not check(pictures(tmp_path, outlined)).problems


@pytest.mark.parametrize(
    ("usual", "odd", "kind"),
    [
        (lambda c: np.minimum(c, 1), lambda c: 255 * np.minimum(c, 1), "two numberings"),
        (lambda c: c, lambda c: 127 * c, "two numberings"),
        (lambda c: 255 * np.minimum(c, 1), lambda c: np.uint16(65535) * np.minimum(c, 1), "two numberings"),
        (lambda c: c, lambda c: np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])[c], "two numberings"),
        (
            lambda c: with_palette(c, [0, 0, 0, 9, 0, 0, 0, 9, 0]),
            lambda c: with_palette(2 - c, [0, 9, 0, 9, 0, 0, 0, 0, 0]),
            "two palettes",
        ),
    ],
)
def test_masks_that_were_saved_in_two_ways_do_not_train_as_more_classes(tmp_path, usual, odd, kind):
    save(pictures(tmp_path, usual) / "masks/3.png", odd(scan(3)[1]))
    assert kinds(check(tmp_path)) == {(kind, ("3",), True)}


def test_slicer_segments_name_the_labels_and_must_keep_their_values(phantom, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data", ignore=shutil.ignore_patterns("*.json", "*Ts"))
    for path in sorted((data / "labelsTr").iterdir()):
        labels, target = read_labels(path), path.with_name(path.name.replace(".nii.gz", ".seg.nrrd"))
        write_image(target, replace(labels, label_names={1: "aorta", 2: "cava", 3: "spot"}))
        path.unlink()
    assert check(data).summary["label 2"].startswith("cava")
    write_image(target, replace(labels, label_names={1: "cava", 2: "aorta", 3: "spot"}), overwrite=True)
    assert ["'aorta' has the label value 1 in phantom_000 and 2 in" in p.text for p in check(data).errors] == [
        True,
        False,
    ]


def test_cases_unlike_the_rest_are_named(tmp_path):
    for seed in range(5):
        image, classes = scan(seed, (24, 32) if seed == 0 else (3, 24, 32))
        affine = np.diag([1e3, 1e3, 1e3, 1]) if seed == 1 else None
        save(tmp_path / f"images/{seed}.nii", image * (seed != 2), affine)
        save(tmp_path / f"labels/{seed}.nii", classes, affine)
    assert kinds(check(tmp_path)) == {
        ("unlike the other cases", ("0",), True),
        ("odd spacing", ("1",), True),
        ("blank image", ("2",), False),
    }


def test_a_copy_in_training_and_validation_is_an_error(tmp_path):
    pictures(tmp_path)
    rows = [
        f"{n},images/{image}.png,masks/{image}.png,{split}"
        for n, (image, split) in enumerate([(0, "train"), (1, "train"), (0, "val")])
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["case,image,label,split", *rows]))
    assert kinds(check(tmp_path / "cases.csv")) == {
        ("duplicate images", ("0", "2"), True),
        ("shared file", ("0", "2"), True),
        ("shared file", ("0", "2"), False),
    }


def test_images_alone_get_one_message_and_not_one_each(tmp_path):
    shutil.rmtree(pictures(tmp_path) / "masks")
    assert ["labels/ or masks/" in problem.text for problem in check(tmp_path).problems] == [True]


@pytest.mark.parametrize(
    ("name", "cases", "labels"),
    [("lesions", 14, 2), ("sandstone", 4, 4), ("hippocampus", 219, 3), ("pets", 1628, 3)],
)
def test_real_data_sets_pass_as_they_lie(real_data, name, cases, labels):
    result = check(real_data / name)
    assert (result.errors, len(result.rows)) == ([], cases)
    assert sum(heading.startswith("label") for heading in result.summary) == labels


def test_one_problem_does_not_hide_another(tmp_path):
    pictures(tmp_path, lambda classes: 255 * np.minimum(classes, 1), count=5)
    (tmp_path / "masks/0.png").write_bytes(b"")
    shutil.copy(tmp_path / "images/0.png", tmp_path / "images/1.png")
    save(tmp_path / "masks/2.png", 0 * scan(2)[1])
    save(tmp_path / "masks/3.png", gaussian_filter(255 * np.minimum(scan(3)[1], 1), 0.6))
    assert {(problem.kind, problem.cases) for problem in check(tmp_path).problems} == {
        ("unusable file", ("0",)),
        ("duplicate images", ("0", "1")),
        ("empty label map", ("2",)),
        ("not classes", ("3",)),
    }


def test_images_that_no_case_uses_are_pointed_out(tmp_path):
    pictures(pictures(tmp_path) / "holdout")
    save(tmp_path / "images/9.bmp", scan(9)[0])
    save(tmp_path / "figure.png", scan(9)[0])
    (problem,) = check(tmp_path).problems
    assert "folders: holdout/images/ (4), holdout/masks/ (4), images/ (1). " in problem.text


def test_a_label_map_is_not_used_as_a_channel_unless_it_is_named_as_one(tmp_path):
    for seed in range(3):
        image, classes = scan(seed)
        for name, array in (("T1", image), ("seg", classes), ("liver", classes // 2)):
            save(tmp_path / f"{seed}/{name}.nii", array)
    assert kinds(check(tmp_path)) == {("label map as a channel", (), True)}
    assert not check(tmp_path, channels=["T1", "liver"]).problems


def test_a_table_of_colour_photos_may_start_with_a_grey_one(tmp_path):
    save(pictures(tmp_path, count=2) / "images/1.png", np.dstack([scan(seed)[0] for seed in (1, 2, 3)]))
    (tmp_path / "cases.csv").write_text("image,label\nimages/0.png,masks/0.png\nimages/1.png,masks/1.png")
    assert not check(tmp_path / "cases.csv").problems


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8_is_drawn(tmp_path):
    for kind in ("images", "masks"):
        (pictures(tmp_path / kind, count=1) / kind / "0.png").rename(tmp_path / kind / os.fsdecode(b"caf\xe9.png"))
    check(tmp_path, out=tmp_path / "out")
    assert "caf\\udce9" in (tmp_path / "out/report.html").read_text()
