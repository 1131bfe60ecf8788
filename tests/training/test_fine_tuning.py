"""Training that starts from another model."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from run_folders import contents

import densefield
from densefield.training.checkpoint import read_checkpoint
from densefield.training.fine_tuning import _channel_mixing

# So low a rate leaves the weights as fine-tuning began with them.
UNCHANGED = {"steps": 1, "learning_rate": 1e-9, "crf": "none", "postprocess": False}


@pytest.fixture(scope="module")
def pairs(phantom):
    paths = sorted((phantom / "imagesTr").iterdir())
    return [(densefield.read_image(path), densefield.read_image(phantom / "labelsTr" / path.name)) for path in paths]


@pytest.fixture(scope="module")
def before(trained_run, pairs):
    return densefield.load(trained_run).predict(pairs[0][0], crf=False, postprocess=False).labels.data


def relabelled(pairs, values):
    return [(image, replace(labels, data=np.array(values, np.uint8)[labels.data])) for image, labels in pairs]


def agreement(predicted, expected):
    return np.mean((predicted == expected)[(predicted != 0) | (expected != 0)])


@pytest.mark.parametrize("values", [(0, 1, 2, 3), (0, 30, 10, 20)], ids=["same", "renumbered"])
def test_the_run_begins_by_predicting_what_the_source_does_under_the_new_labels(trained_run, pairs, before, values):
    model = densefield.fit(relabelled(pairs, values), init=trained_run, **UNCHANGED)
    assert model.description.label_values == tuple(sorted(set(values)))
    assert agreement(model.predict(pairs[0][0]).labels.data, np.array(values)[before]) > 0.95


def test_a_new_structure_starts_as_a_rare_part_of_the_background(trained_run, pairs, before):
    extended = relabelled(pairs, (0, 1, 2, 3))
    for _, labels in extended:
        labels.data[:, :3, :4, :4] = 4
    predicted = densefield.fit(extended, init=trained_run, **UNCHANGED).predict(pairs[0][0]).labels.data
    assert agreement(predicted, before) > 0.95


def test_a_new_channel_starts_unused(trained_run, pairs, before):
    noise = np.random.default_rng(0).normal(size=pairs[0][0].data.shape).astype(np.float32)
    wider = [(replace(image, data=np.concatenate([noise, image.data])), labels) for image, labels in pairs]
    names = ["noise", *densefield.load(trained_run).description.channel_names]
    model = densefield.fit(wider, init=trained_run, channel_names=names, **UNCHANGED)
    assert agreement(model.predict(wider[0][0]).labels.data, before) > 0.95


@pytest.mark.parametrize(
    ("old", "new", "mixing"),
    [
        (["T1", "FLAIR"], ["flair", "t1"], [[0, 1], [1, 0]]),
        (["a", "b"], ["c", "d"], [[1, 0], [0, 1]]),
        (["a", "b"], ["b", "c"], [[0, 1], [1, 0]]),
        (["grey"], ["red", "green"], [[0.5, 0.5]]),
        (["red", "green"], ["grey"], [[1], [1]]),
        (["T1", "FLAIR"], ["T1"], [[1], [1]]),
    ],
)
def test_channels_go_by_name_then_by_order_and_otherwise_by_their_mean(old, new, mixing):
    assert _channel_mixing(old, new).tolist() == mixing


@pytest.mark.parametrize(
    "network",
    [{"cell_size": (1, 2, 2), "normalize_logits": True}, {"decoder": "fcn8", "levels": 3}, {"encoder": "resnet34"}],
    ids=str,
)
def test_any_network_can_be_fine_tuned_with_other_labels_and_channels(pairs, tmp_path, network):
    options = {"steps": 1, "patch_size": (8, 16, 16)}
    source = densefield.fit(pairs[:2], filters=2, crf="e1", **options | network)
    source.save(tmp_path)
    doubled = [(replace(image, data=np.concatenate([image.data, -image.data])), labels) for image, labels in pairs[:2]]
    model = densefield.fit(relabelled(doubled, (0, 1, 1, 2)), init=tmp_path, **options | UNCHANGED)
    old, new = (list(one.network.encoder.parameters())[-1] for one in (source, model))
    torch.testing.assert_close(new, old)
    assert model.description.network.in_channels == 2


def test_the_source_is_only_read_and_is_not_needed_to_resume(trained_run, phantom, tmp_path):
    source = shutil.copytree(trained_run, tmp_path / "source")
    untouched = contents(source)
    for out in (source, source / "inner"):
        with pytest.raises(ValueError, match="--init only reads"):
            densefield.train(phantom, out, init=source, overwrite=True, steps=1, progress=False)
    densefield.train(phantom, tmp_path / "run", init=source, steps=2, progress=False)
    assert contents(source) == untouched
    shutil.rmtree(source)
    densefield.train(phantom, tmp_path / "run", init=source, resume=True, steps=3, progress=False)
    run, _ = read_checkpoint(tmp_path / "run")
    assert run.progress.step == 3
    assert "has already seen" in " ".join(run.caveats)


def test_scans_that_only_the_source_saw_are_not_scored_as_unseen(trained_run, phantom, tmp_path):
    for part in ("images", "labels"):
        shutil.copytree(phantom / f"{part}Ts", tmp_path / "data" / part)
    densefield.train(tmp_path / "data", tmp_path / "run", init=trained_run, steps=1, progress=False)
    densefield.predict(tmp_path / "run", phantom / "imagesTr", out=tmp_path / "out", progress=False)
    scores = densefield.evaluate(tmp_path / "out", phantom / "labelsTr", progress=False)
    assert len(scores.summary["seen_by_model"]) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slices": True}, "is 3D, but this one would be 2D"),
        ({"filters": 5}, "--init keeps its network"),
        ({"preset": "wmh"}, "cannot go with pretrained or a preset"),
    ],
)
def test_options_that_the_source_cannot_follow_are_refused(trained_run, pairs, options, message):
    with pytest.raises(ValueError, match=message):
        densefield.fit(pairs, init=trained_run, steps=1, **options)
