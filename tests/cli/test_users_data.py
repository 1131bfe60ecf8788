"""From data as users have them, through training, to predictions and scores in the same terms."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
from dicom_files import PATIENT, write_series
from small_scans import BRIEFLY, pictures, save, scan, with_palette

import densefield
from densefield.datasets.layouts import open_dataset
from densefield.images.files import read_image, write_image
from densefield.images.labels import read_labels
from densefield.images.orientation import canonical

COLOURS = np.uint8([[0, 0, 255], [255, 255, 255], [255, 128, 0]])
SHAPE = (4, 24, 32)


def stored(path):
    if path.suffix == ".nii":
        return np.asarray(nibabel.load(path).dataobj)
    with PIL.Image.open(path) as picture:
        return np.asarray(picture)


@pytest.mark.parametrize(
    ("paint", "suffix", "labels"),
    [
        (lambda classes: COLOURS[classes], ".png", ["#ff8000", 255]),
        (lambda classes: COLOURS[classes], ".tif", ["#ff8000", 255]),
        (lambda classes: with_palette(classes, COLOURS), ".png", [1, 2]),
        (lambda classes: np.uint8([0, 127, 255])[classes], ".png", [127, 255]),
        (lambda classes: np.float32([0, 1 / 3, 1])[classes], ".nii", [0.33333334, 1]),
        (lambda classes: np.float64([3, 1000, -7])[classes], ".nii", [-7, 1000]),
    ],
    ids=["colour", "colour tiff", "palette", "grey levels", "scaled", "no zero"],
)
def test_predictions_come_back_as_the_masks_were_drawn(tmp_path, paint, suffix, labels):
    data = pictures(tmp_path / "data", paint, suffix=suffix)
    densefield.train(data, tmp_path / "run", steps=80, batch_size=2, augmentation="none", **BRIEFLY | {"filters": 16})
    written = densefield.predict(tmp_path / "run", data, out=tmp_path / "out", progress=False)
    truth = data / "masks" / written[0].name
    assert (stored(written[0]) == stored(truth)).mean() > 0.95
    if suffix == ".png":
        ours, theirs = (np.asarray(PIL.Image.open(path).convert("RGB")) for path in (written[0], truth))
        assert (ours == theirs).mean() > 0.95
    assert json.loads((tmp_path / "run/model.json").read_text())["label_values"][1:] == labels
    scores = densefield.evaluate(tmp_path / "out", data, labels=labels)
    assert list(scores.summary["labels"]) == list(map(str, labels))
    assert scores.summary["mean"]["dice"] > 0.9


def test_colour_masks_are_tuned_and_refined_in_their_colours(tmp_path):
    data = pictures(tmp_path / "data", lambda classes: COLOURS[classes])
    (tmp_path / "scores").mkdir()
    for seed in range(4):
        np.save(tmp_path / f"scores/{seed}.npy", np.moveaxis(0.1 + 0.7 * np.eye(3)[scan(seed)[1]], -1, 0))
    values = ["#0000ff", "#ffffff", "#ff8000"]
    densefield.tune(
        tmp_path / "scores", data, data, out=tmp_path / "tuned", label_values=values, trials=2, progress=False
    )
    settings = tmp_path / "tuned/settings.toml"
    refined = densefield.refine_files(
        tmp_path / "scores", data, out=tmp_path / "out", settings=settings, progress=False
    )
    assert (stored(refined[0].path) == stored(data / "masks/0.png")).mean() > 0.95


def test_interpolated_predictions_are_not_scored_as_labels(tmp_path):
    classes = scan(0)[1]
    blurred = save(tmp_path / "blurred.nii", (classes + np.roll(classes, 1, 0)).astype(np.float32) / 2)
    with pytest.raises(ValueError, match=r"fractions such as 0\.5"):
        densefield.evaluate(blurred, save(tmp_path / "truth.nii", classes))


@pytest.fixture
def study(tmp_path):
    """Five subjects of two visits each. The skull is bright, and the brain mask leaves it out."""
    rows, inside = ["case,t1,flair,label,brain mask,subject,split"], np.ones(SHAPE, np.uint8)
    inside[..., 29:] = 0
    for seed in range(10):
        image, classes = scan(seed, SHAPE)
        parts = {"t1": np.where(inside, image, 255).astype(np.uint8), "flair": 255 - image, "l": classes, "m": inside}
        paths = [str(save(tmp_path / f"{seed}/{name}.nii", part).relative_to(tmp_path)) for name, part in parts.items()]
        rows.append(",".join([f"v{seed}", *paths, f"p{seed // 2}", "test" * (seed > 7)]))
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    return tmp_path / "cases.csv"


def shifted_labels(folder, seeds):
    """Predictions for these of the study's cases, each one voxel off."""
    for seed in seeds:
        save(folder / f"predicted/v{seed}.nii", np.roll(scan(seed, SHAPE)[1], 1, -1))
    return folder / "predicted"


def test_a_table_trains_by_subject_inside_its_brain_masks(study, tmp_path):
    model = densefield.train(study, tmp_path / "run", steps=2, **BRIEFLY)
    first, second = json.loads((tmp_path / "run/training.json").read_text())["validation_cases"]
    assert int(first[1]) // 2 == int(second[1]) // 2 < 4

    written = densefield.predict(tmp_path / "run", study, out=tmp_path / "out", probabilities=True, progress=False)
    assert [path.name for path in written] == ["v8.nii", "v9.nii"]
    scores = read_image(tmp_path / "out/probabilities/v8.nii").data
    assert (scores[0, ..., 29:] == 1).all()
    assert densefield.evaluate(tmp_path / "out", study).summary["cases"] == 2

    channels = [tmp_path / "8/t1.nii", tmp_path / "8/flair.nii"]
    other_skull = read_image(channels[0]).data[0]
    other_skull[..., 29:] = 7
    save(channels[0], other_skull)
    again = model.predict(channels, mask=tmp_path / "8/m.nii", probabilities=True)
    np.testing.assert_array_equal(again.probabilities.data, scores)
    with pytest.raises(ValueError, match="trained inside brain masks"):
        model.predict(channels)


def test_a_tables_own_validation_cases_are_used(study, tmp_path):
    study.write_text(study.read_text().replace("p1,", "p1,val"))
    densefield.train(study, tmp_path / "run", steps=1, **BRIEFLY)
    assert json.loads((tmp_path / "run/training.json").read_text())["validation_cases"] == ["v2", "v3"]


@pytest.mark.parametrize(("seeds", "held_out"), [(range(6), None), (range(4, 10), ["v8", "v9"])])
def test_tune_holds_out_whole_subjects_or_the_test_cases_and_names_the_rest(study, tmp_path, capsys, seeds, held_out):
    predicted = shifted_labels(tmp_path, seeds)
    tuning = densefield.tune(predicted, study, study, out=tmp_path / "tuned", kind="labels", trials=2)
    first, second = found = list(tuning.summary["held_out"]["cases"])
    assert int(first[1]) // 2 == int(second[1]) // 2
    assert found == (held_out or found)
    assert f"trained the model, and are left out: v{0 if held_out else 6}" in capsys.readouterr().err


def test_nnunets_ignore_label_is_no_class(tmp_path):
    for seed in range(3):
        image, classes = scan(seed)
        save(tmp_path / f"imagesTr/a{seed}_0000.png", image)
        save(tmp_path / f"labelsTr/a{seed}.png", classes)
    labels = {"background": 0, "cell": 1, "ignore": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "EM"}, "labels": labels}))
    assert densefield.train(tmp_path, tmp_path / "run", steps=1, **BRIEFLY).description.label_values == (0, 1)
    densefield.predict(tmp_path / "run", tmp_path / "imagesTr", out=tmp_path / "out", progress=False)
    assert list(densefield.evaluate(tmp_path / "out", tmp_path).summary["labels"]) == ["1"]


def test_axes_are_asked_for_and_then_remembered(tmp_path):
    for seed in range(3):
        image, classes = scan(seed, SHAPE)
        for kind, array in (("images", np.stack([image, 255 - image]).T), ("labels", classes.T)):
            (tmp_path / kind).mkdir(exist_ok=True)
            np.save(tmp_path / f"{kind}/{seed}.npy", array)
    with pytest.raises(ValueError, match="--axes"):
        densefield.train(tmp_path, tmp_path / "run", steps=1, **BRIEFLY)
    densefield.train(tmp_path, tmp_path / "run", steps=1, axes="xyzc", **BRIEFLY)
    written = densefield.predict(tmp_path / "run", tmp_path / "images", out=tmp_path / "out", progress=False)
    assert np.load(written[0]).shape == SHAPE[::-1]


@pytest.mark.parametrize(
    "suffix", [".NII", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd", ".tif", ".h5", ".mrc", ".npy", ".ome.zarr"]
)
def test_a_scan_gives_the_same_labels_in_every_format_and_gets_its_own_back(trained_run, phantom, tmp_path, suffix):
    source = min((phantom / "imagesTs").iterdir())
    (tmp_path / "in").mkdir()
    write_image(tmp_path / f"in/скан 1{suffix}", read_image(source))
    for overwrite in (False, True):
        options = {"probabilities": True, "overwrite": overwrite, "progress": False}
        (written,) = densefield.predict(trained_run, tmp_path / "in", out=tmp_path / "out", **options)
    assert written.name == f"скан 1{suffix}"
    np.testing.assert_array_equal(read_labels(written).data, densefield.load(trained_run).predict(source).labels.data)
    assert read_labels(written).spacing == read_image(tmp_path / f"in/скан 1{suffix}").spacing
    assert len(densefield.refine_files(tmp_path / "out/probabilities", tmp_path / "in", out=tmp_path / "refined")) == 1


def test_a_cropped_slicer_segmentation_is_scored_on_the_whole_scan(phantom, tmp_path):
    whole = read_labels(min((phantom / "labelsTs").iterdir()))
    data = np.zeros_like(whole.data)
    data[:, 2:6, 2:6, 2:6] = data[:, 10:14, 2:6, 2:6] = 1
    write_image(tmp_path / "guess.nii", replace(whole, data=data))
    write_image(tmp_path / "truth.seg.nrrd", replace(whole, data=data[:, :8]))
    assert densefield.evaluate(tmp_path / "guess.nii", tmp_path / "truth.seg.nrrd").rows[0]["iou"] == 0.5


def test_dicom_series_train_and_give_nifti_with_no_patient_tags(tmp_path):
    for seed in range(3):
        image, classes = scan(seed, SHAPE)
        series = tmp_path / f"data/{seed}/CT"
        write_series(series, image.astype(np.int16), (2.5, 0.8, 0.8), names=[f"IM{9 - n}" for n in range(SHAPE[0])])
        write_image(series.with_name("seg.nrrd"), canonical(replace(read_image(series), data=classes[None])))
    densefield.check(tmp_path / "data", out=tmp_path / "out/check", progress=False)
    densefield.train(tmp_path / "data", tmp_path / "out/run", steps=1, **BRIEFLY)
    for number, (source, name) in enumerate([("data", "0"), ("data/0", "0"), ("data/0/CT", "CT")]):
        out = tmp_path / f"out/{number}"
        written = densefield.predict(
            tmp_path / "out/run", tmp_path / source, out=out, probabilities=True, progress=False
        )
        assert written[0].name == f"{name}.nii.gz"
        np.testing.assert_allclose(read_image(written[0]).affine, read_image(series).affine, atol=1e-4)
    assert densefield.evaluate(tmp_path / "out/0", tmp_path / "data", split="all").summary["cases"] == 3
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not any(str(tag).encode() in content for tag in PATIENT.values())


def test_a_folder_of_slices_is_one_scan_to_a_3d_model_and_many_to_a_2d_one(tmp_path):
    for seed in range(3):
        for kind, volume in zip(("images", "labels"), scan(seed, (11, 24, 32)), strict=True):
            for number, picture in enumerate(volume):
                save(tmp_path / f"data/{kind}/core {seed}/z{number}.png", picture)
    densefield.train(tmp_path / "data", tmp_path / "3d", steps=1, **BRIEFLY)
    densefield.train(pictures(tmp_path / "flat"), tmp_path / "2d", steps=1, **BRIEFLY)
    stack = tmp_path / "data/images/core 1"
    assert len(densefield.predict(tmp_path / "2d", stack, out=tmp_path / "many", progress=False)) == 11
    (written,) = densefield.predict(tmp_path / "3d", stack, out=tmp_path / "one", progress=False)
    assert (written.name, read_labels(written).data.shape) == ("core 1.tif", (1, 11, 24, 32))
    assert densefield.evaluate(written, tmp_path / "data/labels/core 1").summary["cases"] == 1
    densefield.predict(tmp_path / "3d", tmp_path / "data/images", out=tmp_path / "all", progress=False)
    assert densefield.evaluate(tmp_path / "all", tmp_path / "data/labels").summary["cases"] == 3


@pytest.mark.parametrize("name", ["lesions", "sandstone"])
def test_real_data_sets_train_predict_and_score_as_they_lie(real_data, tmp_path, name):
    patch = {"lesions": (8, 32, 32), "sandstone": (64, 64)}[name]
    model = densefield.train(real_data / name, tmp_path / "run", steps=2, patch_size=patch, **BRIEFLY)
    case = open_dataset(real_data / name).cases[0]
    write_image(tmp_path / case.label.name, model.predict(case.images).labels)
    assert densefield.evaluate(tmp_path / case.label.name, case.label, labels=model.description.label_names[1:]).rows
    assert len(read_image(tmp_path / case.label.name).data) == len(read_image(case.label).data)


def test_results_never_replace_a_data_sets_label_maps_or_an_inputs_voxels(trained_run, phantom, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data")
    with pytest.raises(ValueError, match="would destroy the input"):
        densefield.predict(trained_run, data, out=data / "labelsTs", overwrite=True, progress=False)
    predicted = shutil.copytree(data / "labelsTs", tmp_path / "predicted")
    with pytest.raises(ValueError, match="would destroy the input"):
        densefield.refine_files(predicted, data, kind="labels", out=data / "labelsTs", overwrite=True)
    case = open_dataset(data).cases[0]
    write_image(tmp_path / "scan.mhd", read_image(case.images[0]))
    header = (tmp_path / "scan.mhd").rename(tmp_path / "ct.mhd")
    with pytest.raises(ValueError, match="would destroy the input"):
        densefield.refine_files(case.label, header, kind="labels", out=tmp_path / "scan.mhd", overwrite=True)


def test_refining_takes_the_tuned_channels_by_name(study, tmp_path):
    predicted = shifted_labels(tmp_path, range(3))
    tuning = densefield.tune(predicted, study, study, out=tmp_path / "tuned", kind="labels", trials=2, progress=False)
    assert tuning.settings.channel_names == ("t1", "flair")
    options = {"kind": "labels", "settings": tuning.settings, "out": tmp_path / "out"}
    with pytest.raises(ValueError, match="tuned on the channels t1, flair"):
        densefield.refine_files(predicted, study, channels=["flair", "t1"], **options)
    study.write_text(study.read_text().replace("case,t1,flair", "case,flair,t1"))
    assert len(densefield.refine_files(predicted, study, progress=False, **options)) == 3


def test_an_uncalibrated_prediction_is_refined_on_its_scans_grid(tmp_path):
    image, classes = scan(0, (6, 24, 32))
    affine = np.diag([0.7, 0.9, 2.5, 1])
    tifffile.imwrite(tmp_path / "guess.tif", classes)
    scan_file = save(tmp_path / "scan.nii", image, affine)
    densefield.refine_files(tmp_path / "guess.tif", scan_file, kind="labels", out=tmp_path / "out.nii")
    np.testing.assert_allclose(nibabel.load(tmp_path / "out.nii").affine, affine)


def test_a_dicom_series_is_one_scan_to_a_2d_model_too(tmp_path):
    densefield.train(pictures(tmp_path / "flat"), tmp_path / "run", steps=1, **BRIEFLY)
    write_series(tmp_path / "CT", scan(0, SHAPE)[0], (2, 1, 1), names=[f"{n}.dcm" for n in range(SHAPE[0])])
    (written,) = densefield.predict(tmp_path / "run", tmp_path / "CT", out=tmp_path / "out", progress=False)
    assert (written.name, read_labels(written).data.shape) == ("CT.nii.gz", (1, *SHAPE))


def test_tune_does_not_guess_the_channels_where_the_background_is_not_zero(tmp_path):
    data = pictures(tmp_path / "data", lambda classes: 255 * (classes == 0).astype(np.uint8))
    (data / "dataset.json").write_text('{"labels": {"0": "pore", "255": "background"}}')
    for seed in range(4):
        save(tmp_path / f"scores/{seed}.png", np.uint8([20, 230, 230])[scan(seed)[1]] + scan(seed)[0] % 20)
    options = {"out": tmp_path / "tuned", "trials": 2, "progress": False}
    with pytest.raises(ValueError, match="label_values"):
        densefield.tune(tmp_path / "scores", data, **options)
    summary = densefield.tune(tmp_path / "scores", data, label_values=[255, 0], **options).summary
    assert (summary["labels"], summary["searched"]["no_crf"]) == ((0,), 1)


def test_a_single_tuned_channel_is_found_again_by_name(study, tmp_path):
    predicted = shifted_labels(tmp_path, range(3))
    options = {"kind": "labels", "progress": False}
    tuning = densefield.tune(predicted, study, study, out=tmp_path / "t", channels=["flair"], trials=2, **options)
    (tmp_path / "0/t1.nii").unlink()
    assert densefield.refine_files(predicted, study, out=tmp_path / "out", settings=tuning.settings, **options)
