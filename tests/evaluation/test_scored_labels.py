"""Label values that would give a wrong or a flattering score."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_labels import nested, rimmed, rock, scattered
from small_scans import save

from densefield import evaluate
from densefield.images.files import write_image
from densefield.images.labels import read_labels

SEEDS = range(4)


@pytest.fixture(params=[None, 16], ids=["whole", "in chunks"])
def score(tmp_path, request):
    def score(predictions, references, **options):
        for side, maps in {"predicted": predictions, "true": references}.items():
            for seed, labels in enumerate(maps):
                save(tmp_path / f"{side}/case{seed}.nii", labels.astype(np.int32))
        return evaluate(
            tmp_path / "predicted", tmp_path / "true", tile=request.param, progress=False, **options
        ).summary

    return score


def shells(values, seeds=SEEDS, **options):
    return [nested(seed, values, **options) for seed in seeds]


def test_a_white_background_is_not_scored_as_the_structure(score):
    references = shells([255, 0], radius=0.25)
    nothing_found = [np.full_like(labels, 255) for labels in references]
    with pytest.raises(ValueError, match=r"255 looks like the background.*--labels 0\."):
        score(nothing_found, references)
    summary = score(nothing_found, references, labels=[0])
    assert (summary["background"], summary["mean"]["dice"]) == (255, 0)
    assert list(score(references, references, labels=[255])["labels"]) == ["255"]


@pytest.mark.parametrize("references", [[rock(seed) for seed in SEEDS], shells([0, 255], radius=0.58)])
def test_rock_and_large_structures_are_scored(score, references):
    assert list(score(references, references)["labels"]) == ["255"]


@pytest.mark.parametrize(("values", "radius"), [([2, 3, 1], 0.3), ([2, 1], 0.45)])
def test_where_no_mask_holds_zero_the_background_is_the_one_that_training_takes(score, values, radius):
    references = shells(values, radius=radius)
    summary = score([np.full_like(labels, 2) for labels in references], references)
    assert (summary["background"], summary["mean"]["dice"]) == (2, 0)
    assert "2" in summary["pooled_iou"]


@pytest.mark.parametrize(
    ("predicted", "true", "cases"),
    [
        ([0, 1], [0, 255], 1),
        ([0, 255], [0, 1], 1),
        ([0, 1], [1, 2], 1),
        ([1, 2, 0], [2, 3, 1], 1),
        ([0, 128, 255], [0, 127, 255], 1),
        ([0, 1, 2, 3], [0, 1, 2, 4], 2),
    ],
    ids=str,
)
def test_predictions_in_another_numbering_are_refused(score, predicted, true, cases):
    maps = shells(predicted, range(cases)), shells(true, range(cases))
    with pytest.raises(ValueError, match="cannot match"):
        score(*maps)
    with pytest.raises(ValueError, match="cannot match"):
        score(*maps, labels=true[1:])
    assert score(*maps, labels={*predicted, *true})["mean"]["dice"] < 1


@pytest.mark.parametrize("predicted", [[0, 0, 0], [0, 1, 1], [0, 1, 3], [0, 2, 1]], ids=str)
def test_a_models_mistakes_are_scored(score, predicted):
    assert score(shells(predicted, [0]), shells([0, 1, 2], [0]))["mean"]["dice"] < 0.6


@pytest.mark.parametrize("odd", [[0, 254], [0, 1], [255, 0]], ids=str)
def test_one_reference_with_other_values_is_named(score, odd):
    with pytest.raises(ValueError, match=r"case3\b(?!,)"):
        score(shells([0, 255]), shells([0, 255], range(3)) + shells(odd, [3]))


@pytest.mark.parametrize("rim", [255, -1])
@pytest.mark.parametrize("labels", [None, [1, 2]])
def test_a_void_rim_is_not_scored_as_a_class(score, rim, labels):
    references = [rimmed(seed, 1 + seed % 2, rim) for seed in SEEDS]
    predictions = [rimmed(seed, 1 + seed % 2, 1 + seed % 2) for seed in SEEDS]
    with pytest.raises(ValueError, match=f"--ignore-label {rim}"):
        score(predictions, references, labels=labels)
    assert score(predictions, references, labels=labels, ignore_label=rim)["mean"]["dice"] == 1
    assert score(references, references, labels=[1, 2, rim])["mean"]["dice"] == 1


def test_instances_are_not_scored_as_classes(score):
    references = [scattered(seed, range(1, 6 + seed)) for seed in SEEDS]
    with pytest.raises(ValueError, match="instances"):
        score([labels > 0 for labels in references], references)
    assert score([0 * labels for labels in references], references)["mean"]["dice"] == 0


def test_a_poor_model_gets_its_poor_score(score):
    references = [scattered(seed, [1, 2, 50]) for seed in SEEDS]
    assert score([labels % 50 for labels in references], references)["mean"]["dice"] == pytest.approx(2 / 3)
    assert score([labels > 0 for labels in references], references)["mean"]["dice"] < 0.3


def test_segments_of_one_name_must_have_one_value(tmp_path):
    labels = read_labels(save(tmp_path / "a.nii", nested(0, [0, 1, 2], shape=(8, 8, 8)).astype(np.uint8)))
    write_image(tmp_path / "a.seg.nrrd", replace(labels, label_names={1: "aorta", 2: "cava"}))
    write_image(tmp_path / "b.seg.nrrd", replace(labels, label_names={1: "cava", 2: "aorta"}))
    with pytest.raises(ValueError, match="'cava' has the label value 1"):
        evaluate(tmp_path / "a.seg.nrrd", tmp_path / "b.seg.nrrd")
