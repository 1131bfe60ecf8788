"""`fit`: training on arrays."""

import builtins
import dataclasses
import io
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from small_scans import save, scan
from spies import spying

import densefield
from densefield import Image, read_image
from densefield.images.orientation import canonical
from densefield.training import loop, pairs

TINY = {"filters": 4, "levels": 2, "batch_size": 2, "device": "cpu"}
QUICK = TINY | {"steps": 1, "crf": "none"}
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)


def make_pairs(count=3, depth=()):
    """Cases of different widths."""
    scans = [scan(seed, (*depth, 24, 32 + seed % 3)) for seed in range(count)]
    return [(image[None], labels) for image, labels in scans]


def write_dataset(folder, cases, suffix, affine=None):
    for index, (image, labels) in enumerate(cases):
        save(folder / f"images/{index:02}{suffix}", np.moveaxis(image, 0, -1).squeeze(), affine)
        save(folder / f"masks/{index:02}{suffix}", labels, affine)
    return folder


def read_pairs(folder):
    return [(read_image(path), read_image(folder / "masks" / path.name)) for path in sorted(folder.glob("images/*"))]


def assert_same_model(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert one.description.preprocessing == other.description.preprocessing
    assert one.description.label_values == other.description.label_values


def train(folder, **options):
    return densefield.train(folder, folder.parent / "run", progress=False, **options)


@pytest.mark.parametrize("slices", [False, True])
def test_volumes_give_the_model_that_train_gives(tmp_path, slices):
    cases, options = make_pairs(12, depth=(6,)), TINY | {"steps": 3, "seed": 3, "slices": slices}
    data = write_dataset(tmp_path / "data", cases, ".nii.gz", np.diag([0.5, 0.75, 3.0, 1.0]))
    trained = train(data, **options)
    assert_same_model(trained, densefield.load(tmp_path / "run"))
    fitted = densefield.fit(iter(cases), voxel_size=(3, 0.75, 0.5), **options)
    assert fitted.description.preprocessing.spacing[-2:] == (0.75, 0.5)
    assert not fitted.training
    # The files state no unit.
    fitted.description = replace(fitted.description, preprocessing=replace(fitted.description.preprocessing, unit=None))
    assert_same_model(fitted, trained)


@pytest.mark.parametrize("channels", [1, 3])
def test_photos_give_the_model_that_train_gives(tmp_path, channels):
    cases = [(np.concatenate([image, image // 2, 255 - image])[:channels], labels) for image, labels in make_pairs(12)]
    options = TINY | {"steps": 3, "crf": "intensity"}
    trained = train(write_dataset(tmp_path / "data", cases, ".png"), **options)
    fitted = densefield.fit(cases, **options)
    assert_same_model(fitted, trained)
    assert fitted.description == trained.description
    assert fitted.description.preprocessing.colour == (channels == 3)


def test_images_are_turned_and_aligned_as_their_files_are(tmp_path):
    affine = np.array([[0, -0.75, 0, 9], [0.5, 0, 0, 2], [0, 0, -3, 4], [0, 0, 0, 1]])
    data = write_dataset(tmp_path / "data", make_pairs(depth=(6,)), ".nii.gz", affine)
    trained = train(data, **QUICK)
    images = read_pairs(data)
    turned = [(image, canonical(labels)) for image, labels in images]
    assert_same_model(densefield.fit(turned, voxel_size=(3, 0.75, 0.5), **QUICK), trained)
    assert_same_model(densefield.fit([(image, labels.data) for image, labels in images], **QUICK), trained)
    with pytest.raises(ValueError, match=r"pair 0: voxel_size is \(1.0, 1.0, 1.0\), but the image states .* \(3.0,"):
        densefield.fit(images, voxel_size=(1, 1, 1), **QUICK)
    with pytest.raises(ValueError, match="pair 1: the label map does not match the image: the grids differ"):
        densefield.fit([images[0], (images[1][0], images[2][1])], **QUICK)


def test_colour_masks_are_read_as_their_files_are(tmp_path):
    data = write_dataset(tmp_path / "data", [(image, COLOURS[labels]) for image, labels in make_pairs()], ".png")
    assert_same_model(densefield.fit(read_pairs(data), **QUICK), train(data, **QUICK))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        lambda image, labels: (torch.tensor(image).float().requires_grad_(), torch.tensor(labels).long()[None]),
        lambda image, labels: (torch.tensor(image).bfloat16(), labels.astype(np.float16)),
        lambda image, labels: (np.asfortranarray(image.astype(">f8")), np.asfortranarray(labels.astype(">u2"))),
        lambda image, labels: (read_only(image.astype(np.float32)), read_only(labels)),
        lambda image, labels: [Image.from_array(image), Image.from_array(labels[None] == 1)],
    ],
)
def test_any_kind_of_array_gives_the_same_model(convert):
    cases = [(image, labels % 2) for image, labels in make_pairs()]
    assert_same_model(densefield.fit([convert(*case) for case in cases], **QUICK), densefield.fit(cases, **QUICK))


def test_each_pair_may_have_its_own_voxel_size():
    sizes = [(1, 1), np.array([2.0, 2.0]), (2, 2), (2, 2)]
    cases = make_pairs(4)
    cases[2] = cases[3]
    with pytest.warns(UserWarning, match="pair 2, pair 3 are duplicates") as caught:
        model = densefield.fit(cases, voxel_size=sizes, validation_share=0, **QUICK)
    assert caught[0].filename == __file__
    assert (model.description.preprocessing.spacing, model.description.preprocessing.unit) == ((2, 2), "mm")


def test_names_count_as_in_a_dataset_json():
    names = {0: "bone", 1: "background", 2: "fat"}
    model = densefield.fit(make_pairs(), channel_names=["CT"], label_names=names, **QUICK)
    assert model.description.preprocessing.normalization[0].kind == "clipped"
    assert model.description.label_names == ("background", "bone", "fat")


def test_it_writes_prints_and_changes_nothing(monkeypatch, capfd):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    def refuse(*_, **__):
        raise AssertionError

    cases = [(image.astype(np.float32), labels) for image, labels in make_pairs()]
    options = TINY | {"steps": 2, "intensities": "raw"}
    densefield.fit(cases, **options)  # so that all is imported and compiled
    before = state()
    with monkeypatch.context() as patch:
        patch.setattr("densefield.training.cache.memory_limit", lambda: 1)
        for owner, name in ((builtins, "open"), (io, "open"), (os, "open"), (os, "mkdir")):
            patch.setattr(owner, name, refuse)
        densefield.fit(cases, **options)
    assert state() == before
    assert tuple(capfd.readouterr()) == ("", "")
    for (image, labels), (same_image, same_labels) in zip(cases, make_pairs(), strict=True):
        assert np.array_equal(image, same_image)
        assert np.array_equal(labels, same_labels)


def test_it_shows_its_progress_if_asked(capfd):
    densefield.fit(make_pairs(), progress=True, **QUICK)
    assert "Kept the model of step 1" in capfd.readouterr().err


def test_it_imports_no_pages_or_plots():
    code = "import sys, densefield; densefield.fit; print({'matplotlib', 'densefield.reports'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_it_works_in_threads_and_without_gradients():
    def fit_in(mode):
        with mode():
            model = densefield.fit(make_pairs(), steps=3, **TINY)
            return model, torch.is_grad_enabled()

    expected, _ = fit_in(torch.enable_grad)
    with ThreadPoolExecutor(2) as pool:
        for model, has_gradients in pool.map(fit_in, [torch.no_grad, torch.inference_mode]):
            assert not has_gradients
            assert_same_model(model, expected)


def test_every_step_is_reported_and_only_false_stops():
    seen, answers = [], [None, True, 0, "", np.True_]

    def on_step(progress):
        seen.append(progress)
        return answers[progress.step % len(answers)]

    densefield.fit(make_pairs(), on_step=on_step, steps=24, warm_up=0.9, **TINY)
    assert [progress.step for progress in seen] == list(range(1, 25))
    assert [progress.step for progress in seen if progress.validation_dice is not None] == [20, 21, 22, 23, 24]
    assert [progress.step for progress in seen if progress.best_dice is not None] == [20, 21, 22, 24]
    assert (seen[11].done, seen[-1].done, seen[-1].seconds_left) == (0.5, 1, 0)
    assert 0 < seen[0].seconds < seen[-1].seconds
    assert len({progress.loss for progress in seen}) == 24
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].step = 0


@pytest.mark.parametrize(("no", "warm_up"), [(False, 0.7), (np.False_, 0)])
def test_a_stopped_run_returns_the_model_that_it_validated(no, warm_up, tmp_path):
    cases, validations = make_pairs(), []
    with spying(loop, "validate", lambda *call: validations.append(call)):
        model = densefield.fit(cases, on_step=lambda progress: progress.step < 3 or no, warm_up=warm_up, **TINY)
    ((scores, _, *arguments),) = validations
    assert loop.validate(model, *arguments) == scores
    model.save(tmp_path / "run")
    assert densefield.load(tmp_path / "run").predict(cases[0][0]).labels.data.shape == (1, 24, 32)


def test_an_error_in_the_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        densefield.fit(make_pairs(), on_step=lambda _: 1 / 0, **QUICK)


def test_a_run_that_diverges_in_its_last_step_returns_no_model():
    def spoil(_, optimizer, __):
        next(iter(optimizer._parameters.values())).data.fill_(torch.nan)

    with spying(loop.Optimizer, "step", spoil), pytest.raises(ValueError, match="diverged at step 1"):
        densefield.fit(make_pairs(), **QUICK)


GOOD = IMAGE, LABELS = make_pairs(1)[0]
VOLUME, VOLUME_LABELS = make_pairs(1, depth=(4,))[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "pairs is empty"),
        (None, "pairs is None"),
        ("data", "the path data.*densefield.train"),
        (IMAGE, "pairs is one ndarray"),
        (GOOD, r"pair 0: found one array of shape \(1, 24, 32\).*fit\(\[\(image, labels\)\]\)"),
        ([GOOD, {"image": IMAGE, "label": LABELS}], "pair 1: found a dict"),
        ([GOOD, (*GOOD, LABELS)], "pair 1: found 3 item"),
        ([GOOD, (Path("a.png"), "b.png")], "pair 1: the image is the path a.png.*read_image"),
        (["a.png", "b.png"], "pair 0: found the path a.png.*read_image"),
        ([GOOD, (IMAGE, 3)], "pair 1: the label map is a int"),
        ([GOOD, (IMAGE[0], LABELS)], r"pair 1: the image has shape \(24, 32\).*Expected.*image\[None\]"),
        ([(VOLUME[0], VOLUME_LABELS)], r"pair 0: .*no channel axis"),
        ([(COLOURS[LABELS], LABELS)], r"pair 0: the image has shape \(24, 32, 3\).*moveaxis"),
        ([(VOLUME[None], VOLUME_LABELS[None])], r"pair 0: .*\(1, 1, 4, 24, 32\).*a batch"),
        ([(np.stack([IMAGE] * 2), np.stack([LABELS] * 2))], r"pair 0: .*a batch"),
        ([(IMAGE[None], LABELS[None])], r"pair 0: .*more than one slice.*a batch"),
        ([(IMAGE, LABELS.T)], r"pair 0: .*its labels \(32, 24\).*share a grid"),
        ([(IMAGE, np.stack([LABELS == 0, LABELS == 1]))], "pair 0: .*argmax"),
        ([(IMAGE[:, :0], LABELS[:0])], "pair 0: .*empty"),
        ([GOOD, (np.where(LABELS == 1, np.nan, IMAGE), LABELS)], "pair 1: the image has NaN .* in 80 of 768"),
        ([GOOD, (IMAGE, np.where(LABELS, LABELS, np.nan))], "pair 1: the label map holds NaN"),
        ([GOOD, (IMAGE, LABELS / 2)], "pair 1: the label map holds fractions such as 0.5"),
        ([GOOD, (IMAGE, LABELS.astype(complex))], "pair 1: the label map has dtype complex128; expected"),
        ([GOOD, (VOLUME, VOLUME_LABELS)], r"^pair 1 is 3D with 1 channel\(s\), but pair 0 is 2D"),
        ([(IMAGE, 0 * LABELS)], "1 different value.*the right arrays"),
        ([(IMAGE, np.arange(768).reshape(24, 32))], "^pair 0: the label map holds 768 different values"),
        ([(IMAGE, np.arange(768).reshape(24, 32) // 16)], "name them with label_names"),
    ],
)
def test_a_bad_pair_is_named_with_what_was_expected(given, message):
    with pytest.raises(ValueError, match=message) as caught:
        densefield.fit(given, **QUICK)
    assert not re.search(r"dataset\.json|densefield check|case pair", str(caught.value))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"voxel_size": (1, 1, 1)}, "pair 0: the voxel size is .* Expected 2 sizes"),
        ({"voxel_size": 1}, "Expected 2 sizes"),
        ({"voxel_size": [(1, 1)] * 2}, "2 voxel size.*3 pair"),
        ({"spacing": (1, 1)}, "Give that as voxel_size"),
        ({"voxel_size": (1, 1), "spacing": (30, 30)}, "Pass a finer spacing"),
        ({"channel_names": ["T1", "T2"]}, "each of the 1 channel"),
        ({"label_names": ["air", "bone"]}, "names by label value"),
        ({"on_step": 5}, "on_step is 5"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"epochs": 3}, "no setting 'epochs'"),
        ({"out": "run"}, "cannot take out='run'.*model.save"),
        ({"resume": True}, "cannot take resume"),
        ({"cache": "disk"}, "cannot take cache"),
        ({"devices": 2}, "cannot take devices"),
        ({"label_file": "mask"}, "cannot take label_file"),
        ({"channels": ["T1"]}, "cannot take channels"),
        ({"axes": "YXC"}, "cannot take axes"),
        ({"test_share": 0.3}, "cannot take test_share"),
    ],
)
def test_an_option_that_cannot_work_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        densefield.fit(make_pairs(), **QUICK | option)


def test_a_file_of_settings_is_read_and_checked_too(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text("iterations = 2\nsteps = 500")
    assert densefield.fit(make_pairs(), config=config, steps=1, **TINY).description.crf.iterations == 2
    config.write_text("test_share = 0.3")
    with pytest.raises(ValueError, match="cannot take test_share"):
        densefield.fit(make_pairs(), config=config, **QUICK)


def test_duplicates_are_named_by_index():
    with pytest.warns(UserWarning, match="^pair 0, pair 3 are duplicates"):
        densefield.fit([*make_pairs(), GOOD], **QUICK)


def test_no_advice_about_files_has_drifted_from_its_rewording():
    """The phrases belong to other modules, which would otherwise change them unnoticed."""
    package = Path(densefield.__file__).parent
    files = [path for name in ("checking", "model", "training") for path in (package / name).glob("*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in files if path.name != "pairs.py")
    text = re.sub(r'"\s*\n\s*f?"', "", text)  # join the parts of long strings
    assert [pattern for pattern in pairs._REWORDINGS if "pair" not in pattern and not re.search(pattern, text)] == []
