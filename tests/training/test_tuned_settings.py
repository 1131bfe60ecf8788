"""A settings file of format version 1, in `refine` and in `train`."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from speckle import ball, noisy_image, speckled

import densefield
from densefield.refinement.settings import read_settings

FILE = Path(__file__).parents[1] / "saved" / "tuned_version1.toml"
TRUTH = ball((8, 16, 16))
PROBABILITIES, IMAGE, SPACING = speckled(TRUTH), noisy_image(TRUTH, 2), (2.0, 0.5, 0.5)
WEIGHTS = {"appearance_weight": 3, "smoothness_weight": 2, "iterations": 4}


def changed(folder, *replacements):
    text = FILE.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (folder / "settings.toml").write_text(text)
    return folder / "settings.toml"


def test_refine_takes_the_sigmas_in_their_units():
    in_voxels = {"position_sigma": (2, 8, 8), "smoothness_sigma": (0.75, 3, 3), "feature_sigma": (0.5, 1.5)}
    expected = densefield.refine(PROBABILITIES, IMAGE, feature_unit="sd", **in_voxels, **WEIGHTS)
    np.testing.assert_allclose(
        densefield.refine(PROBABILITIES, 256.0 * IMAGE, spacing=SPACING, settings=FILE), expected, atol=1e-3
    )
    with pytest.raises(ValueError, match="in mm"):
        densefield.refine(PROBABILITIES, IMAGE, settings=FILE)


def test_refine_does_not_compare_probabilities_by_a_width_in_intensity():
    with pytest.raises(ValueError, match="there is no image"):
        densefield.refine(PROBABILITIES, spacing=SPACING, settings=FILE)
    expected = densefield.refine(PROBABILITIES, spacing=SPACING, position_sigma=4, smoothness_sigma=1.5, **WEIGHTS)
    assert np.array_equal(
        densefield.refine(PROBABILITIES, spacing=SPACING, settings=FILE, reference="posterior"), expected
    )


def test_a_file_as_people_type_it_is_the_same_and_a_newer_one_is_refused(tmp_path):
    typed = [("position_sigma = [4.0]", "Position-Sigma = 4"), ('"mm"', '"MM"'), ("format_version = 1", "# mine")]
    assert read_settings(changed(tmp_path, *typed)) == read_settings(FILE)
    with pytest.raises(ValueError, match=r"settings\.toml: it has format version 2"):
        read_settings(changed(tmp_path, ("version = 1", "version = 2")))
    with pytest.raises(ValueError, match=r"settings\.toml: iterations is 'many'"):
        read_settings(changed(tmp_path, ("iterations = 4", 'iterations = "many"')))
    with pytest.raises(ValueError, match="holds no settings"):
        read_settings(changed(tmp_path, (FILE.read_text(), "")))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for part, data in (("images", IMAGE), ("labels", TRUTH)):
        (folder / part).mkdir()
        nibabel.save(nibabel.Nifti1Image(data.T, np.diag([*SPACING[::-1], 1])), folder / part / "a.nii")
    return folder


IN_VOXELS, ON_POSTERIOR = [('"mm"', '"voxels"')], [('"image"', '"posterior"'), ("[0.5, 1.5]", "0.7")]


@pytest.mark.parametrize(
    ("changes", "options", "position_sigma", "feature_sigma"),
    [
        ([], {}, 4, 0.3),
        ([], {"crf": "intensity"}, 4, (0.5, 1.5)),
        ([], {"crf": "intensity", "intensities": "raw"}, 4, (5, 30)),
        ([('"sd"', '"raw"')], {"crf": "intensity"}, 4, (0.05, 0.075)),
        ([], {"preset": "wmh", "levels": 2}, (2, 8, 8), 1.0),
        ([], {"slices": True, "in_voxels": True, "patch_size": (16, 16)}, 8, 0.3),
        ([], {"position_sigma": 9, "feature_sigma": 0.1}, 9, 0.1),
        ([("use_crf = true", "use_crf = false")], {}, 4, 0.3),
        (IN_VOXELS, {}, (8, 2, 2), 0.3),
        (ON_POSTERIOR, {}, 4, 0.7),
        (ON_POSTERIOR, {"crf": "intensity"}, 4, 0.5),
    ],
)
def test_train_starts_from_the_file_in_its_own_units(
    dataset, tmp_path, changes, options, position_sigma, feature_sigma
):
    options = {"steps": 1, "filters": 2, "patch_size": (8, 16, 16), "progress": False} | options
    crf = densefield.train(dataset, tmp_path / "run", config=changed(tmp_path, *changes), **options).description.crf
    appearance, smoothness = crf.kernels
    assert (appearance.weight, smoothness.weight, crf.iterations) == (3, 2, 4)
    assert appearance.position_sigma == pytest.approx(position_sigma)
    assert appearance.feature_sigma == pytest.approx(feature_sigma)
    if "position_sigma" not in options:
        assert smoothness.position_sigma == pytest.approx(np.multiply(position_sigma, 1.5 / 4).tolist())


def test_a_run_from_the_file_resumes_with_it(dataset, tmp_path):
    options = {"config": FILE, "filters": 2, "progress": False}
    first = densefield.train(dataset, tmp_path, steps=1, **options)
    assert densefield.train(dataset, tmp_path, steps=2, resume=True, **options).description == first.description


def test_a_quoted_version_is_the_same_version(tmp_path):
    assert read_settings(changed(tmp_path, ("format_version = 1", 'format_version = "1"'))) == read_settings(FILE)
