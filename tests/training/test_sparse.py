"""Training on strokes, painted slices and unlabelled scans, and what is said of their scores."""

import csv
import json

import numpy as np
import pytest
import torch
from small_scans import BRIEFLY, save
from sparse_scans import UNLABELLED, disc, strokes_of, write_cases
from spies import spying

import densefield
from densefield.preprocessing.resampling import resample_sparse_classes
from densefield.training.patches import IGNORED, PASTED, PatchSampler, Volume
from densefield.training.schedule import Progress, Schedule
from densefield.training.settings import TrainingSettings
from densefield.training.sparse import thinning_penalty
from densefield.training.teacher import Teacher


def dice_on_a_new_disc(model, value=1, shape=(48, 48)):
    image, mask = disc(99, shape)
    found = model.predict(image[None]).labels.data[0] == value
    return 2 * (found & (mask == 1)).sum() / (found.sum() + mask.sum())


def record_of(run):
    return json.loads((run / "training.json").read_bytes())


def test_strokes_teach_the_whole_structure_and_no_score_on_them_is_called_dice(tmp_path, capsys):
    data = write_cases(tmp_path / "data", ["strokes"] * 8)
    model = densefield.train(data, tmp_path / "run", **BRIEFLY | {"progress": True}, steps=80, test_share=0.2)
    assert dice_on_a_new_disc(model) > 0.95
    assert model.description.largest_component == (1,)
    printed = " ".join("".join(capsys.readouterr()).split())
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    for text in (printed, page):
        assert "with strokes; 9" in text
        assert "the CRF loss" in text
        assert "two or three cases" in text
        assert "Dice" not in text.replace("not the Dice of a structure", "")
    (row, _) = csv.DictReader((tmp_path / "run" / "test_metrics.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["on_strokes"], row["h95"], row["avd"]) == ("True", "", "")


def test_full_masks_beside_strokes_validate(tmp_path):
    data = write_cases(tmp_path / "data", ["strokes"] * 5 + ["dense"] + ["strokes"] * 8)
    densefield.train(data, tmp_path / "run", **BRIEFLY, steps=2)
    record = record_of(tmp_path / "run")
    assert (record["validation_cases"], record["validated_on"]) == (["05"], "dense")
    assert record["recipe"]["crf_loss"] > 0


def test_full_masks_get_none_of_the_losses_for_unlabelled_voxels(trained_run):
    recipe = record_of(trained_run)["recipe"]
    assert (recipe["crf_loss"], recipe["thinning"], recipe["pasting_share"]) == (0, 0, 0)


def test_the_background_of_ilastiks_strokes_is_the_label_around_the_others():
    pairs = []
    for seed in range(3):
        image, mask = disc(seed)
        labels = np.zeros_like(mask)
        labels[18:30:2, 18:30] = 1
        labels[2, 10:30] = labels[45, 20:40] = 2
        pairs.append((image[None], labels))
    assert densefield.fit(pairs, **BRIEFLY, steps=1, ignore_label=0).description.label_values == (2, 1)


def test_with_several_channels_the_patches_take_turns_in_the_crf_loss():
    pairs = [(np.stack([image, image // 2]), strokes_of(mask)) for image, mask in map(disc, range(3))]
    sizes = []
    with spying(densefield.CRFLoss, "forward", lambda _, __, logits, *___: sizes.append(len(logits))):
        densefield.fit(pairs, **BRIEFLY, steps=2, batch_size=5, ignore_label=UNLABELLED)
    assert sizes == [3, 2]


def test_several_stroked_objects_keep_all_their_components():
    pairs = []
    for seed in range(6):
        image, mask = (np.hstack(parts) for parts in zip(disc(seed), disc(seed + 20), strict=True))
        pairs.append((image[None], strokes_of(mask, seed)))
    model = densefield.fit(pairs, **BRIEFLY, steps=60, ignore_label=UNLABELLED)
    assert dice_on_a_new_disc(model) > 0.9
    assert model.description.largest_component == ()


def test_unpainted_slices_are_not_learned_as_background(tmp_path):
    for seed in range(4):
        image, mask = disc(seed, (16, 24, 24))
        save(tmp_path / f"data/images/{seed}.nii.gz", image)
        save(tmp_path / f"data/masks/{seed}.nii.gz", mask * (np.arange(16) % 8 == 3)[:, None, None].astype(np.uint8))
    options = BRIEFLY | {"steps": 60, "labelled": "slices", "test_share": 0.25, "in_voxels": True}
    model = densefield.train(tmp_path / "data", tmp_path / "run", **options)
    assert dice_on_a_new_disc(model, shape=(16, 24, 24)) > 0.9
    (row,) = csv.DictReader((tmp_path / "run" / "test_metrics.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(row["dice"]) > 0.9


@pytest.mark.parametrize("cache", ["memory", "disk"])
def test_unlabelled_scans_change_the_weights_and_never_validate(tmp_path, cache):
    data = write_cases(tmp_path / "data", ["none"] * 5 + ["dense"] * 3)
    weights = []
    for name, options in {"with": {}, "without": {"self_training": 0}}.items():
        with pytest.warns(UserWarning, match="join the training unlabelled|ignore label"):
            model = densefield.train(data, tmp_path / name, **BRIEFLY, steps=6, cache=cache, **options)
        weights.append(next(model.parameters()))
        assert set(record_of(tmp_path / name)["validation_cases"]) < {"05", "06", "07"}
    assert not torch.equal(*weights)


@pytest.mark.filterwarnings("ignore:.*join the training unlabelled")
def test_a_run_with_a_teacher_resumes_to_the_unbroken_model(tmp_path):
    data = write_cases(tmp_path / "data", ["none"] * 3 + ["strokes"] * 3)
    options = BRIEFLY | {"steps": 30, "norm": "batch"}
    unbroken = densefield.train(data, tmp_path / "unbroken", **options)

    def interrupt(_, __, step):
        if step == 25:
            raise KeyboardInterrupt

    with spying(Teacher, "follow", interrupt), pytest.raises(KeyboardInterrupt):
        densefield.train(data, tmp_path / "broken", **options)
    resumed = densefield.train(data, tmp_path / "broken", resume=True, device="cpu", progress=False)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_folds_test_each_labelled_case_once(tmp_path):
    data = write_cases(tmp_path / "data", ["strokes"] * 4 + ["none"] * 2)
    with pytest.warns(UserWarning, match="join the training unlabelled"):
        densefield.train(data, tmp_path / "run", **BRIEFLY, steps=2, folds=2)
    rows = csv.DictReader((tmp_path / "run" / "test_metrics.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["case"] for row in rows] == ["00", "01", "02", "03"]
    assert record_of(tmp_path / "run" / "fold-1")["labels"]["unlabelled"] == 2


def test_fit_takes_none_for_an_unlabelled_scan():
    pairs = [(image[None], mask if seed < 2 else None) for seed, (image, mask) in enumerate(map(disc, range(5)))]
    assert dice_on_a_new_disc(densefield.fit(pairs, **BRIEFLY, steps=60)) > 0.95


def sampler(**options):
    return PatchSampler(patch_size=(16, 16), spacing=(1, 1), batch_size=8, seed=0, foreground_share=0.5, **options)


def test_patches_cover_the_scan_beyond_the_strokes():
    classes = np.full((200, 200), IGNORED, np.uint8)
    classes[5, :10], classes[9, :10] = 0, 1
    volumes = [Volume.of(np.zeros((1, 200, 200), np.float32), classes)]
    for covers_scan, empty_patches in ((False, 0), (True, 4)):
        batch = sampler(covers_scan=covers_scan).training_batch(volumes, 0)
        assert sum(not torch.isin(patch, torch.tensor([0, 1])).any() for patch in batch.classes) == empty_patches


def test_pasted_voxels_come_from_the_unlabelled_scan_and_have_no_label():
    labelled = Volume.of(np.zeros((1, 32, 32), np.float32), np.ones((32, 32), np.uint8))
    unlabelled = Volume.of(np.full((1, 32, 32), 7, np.float32), np.full((32, 32), IGNORED, np.uint8))
    pasting = sampler(pasting_share=0.5, augmentation="none")
    batch = pasting.training_batch([labelled], 0, [unlabelled])
    assert torch.equal(batch.images[:, 0] == 7, batch.classes == PASTED)
    assert all(patch.unique().tolist() == [PASTED, 1] for patch in batch.classes)
    assert pasting.training_batch([labelled], 1, [unlabelled]).unlabelled is None


def test_thinning_presses_on_a_thin_class_and_hardly_on_one_that_is_wide_or_loses_its_strokes():
    predicted = torch.zeros(1, 200, 60, dtype=torch.long)
    predicted[:, 5:9] = 1
    classes = torch.full_like(predicted, IGNORED)
    classes[:, 7], classes[:, 55] = 1, 0

    def pressure(classes):
        logits = torch.nn.functional.one_hot(predicted).movedim(-1, 1).mul(8.0).requires_grad_()
        thinning_penalty(logits, classes, torch.ones_like(classes, dtype=torch.bool), [0, 1]).backward()
        return logits.grad[0, 1, 5, 0]

    thin = pressure(classes)
    assert thin > 0
    predicted[:, :19] = 1
    assert 0 < pressure(classes) < 0.2 * thin
    predicted[:, :5] = predicted[:, 9:19] = 0
    classes[:, 7, 10:], classes[:, 12, 10:] = IGNORED, 1
    assert abs(pressure(classes)) < 0.05 * thin


def test_a_score_on_strokes_stops_no_run():
    progress = Progress(stale_validations=99)
    assert Schedule(TrainingSettings(), progress).has_stalled
    assert not Schedule(TrainingSettings(), progress, on_strokes=True).has_stalled


@pytest.mark.parametrize("size", [37, 41, 43])
def test_resampling_a_little_keeps_a_stroke_as_thin_as_it_was(size):
    classes = np.full((40, 40), IGNORED, np.uint8)
    classes[2::5] = 1
    resampled = resample_sparse_classes(classes, 2, (size, size), IGNORED)
    assert 8 <= np.count_nonzero(resampled[:, 0] == 1) <= 10


@pytest.mark.parametrize("tile", [None, 32])
def test_evaluate_does_not_call_a_score_on_strokes_dice(tmp_path, tile):
    data = write_cases(tmp_path / "data", ["strokes"] * 2)
    for seed in range(2):
        save(tmp_path / f"predicted/{seed:02}.png", disc(seed)[1])
    result = densefield.evaluate(tmp_path / "predicted", data, out=tmp_path / "scores", tile=tile, progress=False)
    assert result.summary["scored_on_strokes"] == ["00", "01"]
    assert result.summary["mean"]["h95"] is None
    page = (tmp_path / "scores" / "report.html").read_text(encoding="utf-8")
    assert "The mean agreement with strokes over 2 cases is 1.000" in page
