from dataclasses import replace
from pathlib import Path

import pytest

from densefield import Kernel
from densefield.comparison.request import read_request

ALWAYS = ["CNN", "Reseeded CNN", "Largest component"]


def arms(methods=None, predictions=None, config=None, **shared):
    return {arm.title: arm for arm in read_request(methods, predictions, shared, config, None).arms}


def test_the_default_is_the_papers_five_beside_the_two_rivals():
    assert list(arms()) == [*ALWAYS, "Postproc-CRF", "Spatial-CRF", "Intensity-CRF", "Posterior-CRF"]


@pytest.mark.parametrize(
    "typed",
    [
        ["posterior", "e1"],
        "posterior,e1",
        "posterior e1",
        "cnn + posterior unet+e1",
        ["posterior,", "e1"],
        " posterior; e1 ",
        ["Posterior-CRF", "FL-CRF-e-1"],
        ["POSTERIOR_CRF", "fl-e1", "cnn", "none", "posterior", "unet", "Reseeded CNN", "Largest component"],
        [{"crf": "Posterior-CRF"}, {"crf": "e1"}],
    ],
)
def test_methods_mean_the_same_however_they_are_typed(typed):
    assert arms(typed) == arms(["posterior", "e1"])
    assert list(arms(typed)) == [*ALWAYS, "Posterior-CRF", "FL-CRF-e1"]


def test_options_join_with_a_plus():
    *_, arm = arms(["intensity+position-sigma=1,2,2+learn-sigmas+crf_learning_rate=1e+0+iterations=5"]).values()
    assert arm.title == "Intensity-CRF, position sigma 1×2×2, learn sigmas, crf learning rate 1, iterations 5"
    settings = arm.settings
    assert (settings.position_sigma, settings.learn_sigmas, settings.iterations) == ((1, 2, 2), True, 5)


def test_a_crf_on_another_network_brings_that_network_as_its_baseline():
    found = arms(["resnet50+intensity", "postproc+resnet50", "posterior+loss=ce"])
    assert {title: arm.baseline for title, arm in list(found.items())[3:]} == {
        "CNN, resnet50": "CNN",
        "Intensity-CRF, resnet50": "CNN, resnet50",
        "Postproc-CRF, resnet50": "CNN, resnet50",
        "CNN, loss ce": "CNN",
        "Posterior-CRF, loss ce": "CNN, loss ce",
    }
    assert replace(found["Posterior-CRF, loss ce"].settings, crf="none") == found["CNN, loss ce"].settings


def test_shared_options_reach_the_arms_that_can_use_them():
    own = {"name": "Mine", "kernels": [Kernel(reference="image"), Kernel()]}
    found = arms(["spatial", "posterior", own], position_sigma=4, iterations=2, preset="wmh")
    assert (found["Posterior-CRF"].settings.position_sigma, found["Posterior-CRF"].settings.iterations) == ((4,), 2)
    assert found["Spatial-CRF"].settings.smoothness_sigma == (0.11,)
    assert (len(found["Mine"].settings.kernels), found["Mine"].settings.iterations) == (2, 2)
    assert {arm.settings.loss for arm in found.values()} == {"dice"}


def test_a_name_given_to_the_plain_cnn_is_its_title():
    found = arms([{"name": "With", "crf": "posterior"}, {"name": "U-Net"}])
    assert list(found) == ["U-Net", *ALWAYS[1:], "With"]
    assert found["With"].baseline == "U-Net"


def test_a_file_keeps_the_case_of_names_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "c.toml").write_text(
        'Splits = 2\nMethods = ["Posterior", {Name = "nnU-Net", Predictions = "Out/X"}, {name = "A b", CRF = "E1"}]'
    )
    request = read_request(None, None, {"splits": 3}, tmp_path / "c.toml", None)
    assert request.options.splits == 3
    assert [arm.title for arm in request.arms[3:]] == ["Posterior-CRF", "nnU-Net", "A b"]
    assert request.arms[4].predictions == tmp_path.resolve() / "Out" / "X"


@pytest.mark.parametrize("given", ["a/nnU-Net", ["nnU-Net=a/nnU-Net"], {"nnU-Net": Path("a/nnU-Net")}])
def test_outside_predictions_take_their_folders_name_or_the_given_one(given):
    assert arms(["cnn"], given)["nnU-Net"].predictions == Path("a/nnU-Net").resolve()


@pytest.mark.parametrize(
    ("methods", "shared", "message"),
    [
        (["posterier"], {}, "Did you mean posterior"),
        (["posterior+intensity"], {}, "sets crf twice"),
        (["posterior+iteration=3"], {}, "Did you mean iterations"),
        (["posterior+iterations=many"], {}, "iterations is 'many'"),
        (["posterior+steps=3"], {}, "steps must be the same for every arm"),
        (["posterior+seed=3"], {}, "seed must be the same for every arm"),
        (["cnn+iterations=3"], {}, "trains no CRF"),
        (["postproc+position-sigma=3"], {}, "trains no CRF"),
        ([{"name": "a", "crf": "e1"}, {"name": "A", "crf": "e2"}], {}, "Give one another name"),
        ([{"name": "../..", "crf": "e1"}], {}, "cannot name a folder"),
        ([{"predictions": "x", "crf": "e1"}], {}, "no option but a name"),
        ([3], {}, "methods holds 3"),
        (None, {"crf": "intensity"}, "in methods"),
        (["timm:resnet18"], {"pretrained": True}, r"resnet18\+pretrained"),
        (None, {"use_test_set": True, "test_cases": 3}, "Leave test_cases out"),
        (None, {"split": 3}, "Did you mean splits"),
        (None, {"splits": 0}, "splits is 0"),
        (None, {"splits": 10**6}, "the limit is 100"),
    ],
)
def test_a_mistake_is_named(methods, shared, message):
    with pytest.raises(ValueError, match=message):
        arms(methods, **shared)
