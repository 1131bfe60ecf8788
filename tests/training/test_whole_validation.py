"""What is chosen and said from whole validation cases."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from planned_cases import case, planned

import densefield
from densefield.model.model import build_model
from densefield.training.checkpoint import TrainingState, WholeScores, read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.patches import Volume
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings
from densefield.training.volumes import Volumes
from densefield.training.whole_validation import closing_remarks, validate_whole, whole_remarks

CONFIG = planned(case(shape=(32, 32), spacing=(1.0, 1.0), labels=(0, 5, 9)), steps=1, filters=2)


def volume(*, island=None, second_piece=None):
    """Two squares. The image is what the model predicts, and it may show an `island` that the labels lack."""
    classes = np.zeros((32, 32), np.uint8)
    classes[2:10, 2:10] = 1
    classes[2:10, 20:28] = 2
    if second_piece:
        classes[14:18, 14:18] = second_piece
    image = classes.astype(np.float32)
    if island:
        image[24:29, 24:29] = island
    return Volume(image[None], classes)


def validated(validation, training=None, step=1, **settings):
    model = build_model(CONFIG, 0).eval()
    model.unaries = lambda images: (-20 * (images - torch.arange(3)[:, None, None]).abs(), None)
    run = TrainingState(
        settings=TrainingSettings(**settings),
        description=CONFIG,
        checksums={},
        validation_cases=("a",),
        progress=Progress(step=step),
    )
    return validate_whole(run, model, Volumes(training or [volume()], validation, []), Ranks())


def test_the_largest_component_is_chosen_only_for_the_label_that_it_helps():
    run = validated([volume(island=2), volume()])
    assert run.description.largest_component == (9,)
    assert run.whole_scores.dice == 1
    assert run.whole_scores.before_postprocessing == pytest.approx((3 + 128 / 153) / 4)
    assert "only the largest component of 9" in " ".join(whole_remarks(run))


def test_it_is_not_chosen_for_a_label_that_is_truly_in_pieces_in_other_cases():
    run = validated([volume(island=2)], [volume(), volume(second_piece=2)])
    assert run.description.largest_component == ()
    assert run.whole_scores.dice == run.whole_scores.before_postprocessing < 1


def test_it_can_be_turned_off():
    assert validated([volume(island=2)], postprocess=False).description.largest_component == ()


def test_a_case_that_would_take_longer_than_training_did_is_left_out():
    large = Volume(np.zeros((1, 1200, 1200), np.float32), np.zeros((1200, 1200), np.uint8))
    assert validated([large, volume()]).whole_scores.cases == 1
    assert "no post-processing was chosen" in whole_remarks(validated([large]))[0]


@pytest.mark.parametrize(("before", "words"), [(0.9, "does not help"), (0.7995, "does not help"), (0.75, "adds 0.05")])
def test_the_remarks_say_whether_the_crf_helped(before, words):
    scores = WholeScores(cases=3, dice=0.8, before_postprocessing=0.8, before_crf=before)
    assert words in whole_remarks(replace(validated([volume()]), whole_scores=scores))[-1]


def test_only_a_model_that_has_learned_little_is_said_to_have():
    run = validated([volume()], step=9)
    assert "learned little in 9 step(s)" in closing_remarks(run)[-1]
    run.progress.best_dice = 0.7
    assert closing_remarks(run) == whole_remarks(run)


def test_a_run_reports_the_dice_that_its_saved_model_gives(trained_run, phantom, tmp_path):
    record = json.loads((trained_run / "training.json").read_text())
    (name,) = record["validation_cases"]
    (path,) = densefield.predict(trained_run, phantom / f"imagesTr/{name}.nii.gz", out=tmp_path, progress=False)
    predicted, truth = (densefield.read_image(file).data for file in (path, phantom / "labelsTr" / path.name))
    dice = [
        2 * np.sum((predicted == n) & (truth == n)) / (np.sum(predicted == n) + np.sum(truth == n)) for n in (1, 2, 3)
    ]
    assert record["whole_validation"]["dice"] == pytest.approx(np.mean(dice))
    assert whole_remarks(read_checkpoint(trained_run)[0])[0] in (trained_run / "report.html").read_text()
