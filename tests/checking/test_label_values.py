"""Label maps whose values are not what they seem, each beside ordinary ones that are much like them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from drawn_labels import nested, rimmed, rock, scattered, spine
from small_scans import BRIEFLY, save

import densefield
from densefield.datasets.background import count_edge
from densefield.images.files import write_image
from densefield.images.labels import read_labels
from densefield.images.lazy import whole
from densefield.images.windows import split

SEEDS = range(6)
SUBSETS = [(1, 2, 3), (2, 3), (1, 3), (3,), (1, 2), (2,)]


def picture(seed, levels):
    return (60 + 40 * levels + np.random.default_rng(seed).normal(0, 8, levels.shape)).astype(np.float32)


def write(folder, masks, levels=None, names=None):
    """Without `levels`, all foreground is equally bright."""
    for seed, mask in enumerate(masks):
        level = mask != mask.flat[0] if levels is None else levels[seed]
        save(folder / f"images/case{seed}.nii", picture(seed, level))
        save(folder / f"masks/case{seed}.nii", mask.astype(np.int32))
    if names:
        (folder / "dataset.json").write_text(json.dumps({"labels": names}))
    return folder


def errors(folder, **options):
    return densefield.check(folder, progress=False, **options).errors


def fitted(masks, **options):
    pairs = [(picture(seed, mask != mask.flat[0])[None], mask) for seed, mask in enumerate(masks)]
    return densefield.fit(pairs, steps=1, **BRIEFLY, **options).description.label_values


ORDINARY = {
    "three greys": lambda seed: nested(seed, [0, 127, 255]),
    "four greys": lambda seed: scattered(seed, [85, 170, 255]),
    "three alike, anywhere": lambda seed: scattered(seed, [1, 2, 3]),
    "a gap": lambda seed: scattered(seed, [1, 2, 4]),
    "no zero": lambda seed: nested(seed, [2, 3, 1]),
    "shells": lambda seed: nested(seed, range(6)),
    "one grey in each": lambda seed: nested(seed, [0, [127, 255][seed % 2]]),
    "one number in each": lambda seed: nested(seed, [0, 1 + seed % 3]),
    "a rare class": lambda seed: nested(seed, [0, 1, 2][: 2 + (seed == 0)]),
    "neighbours in an atlas": lambda seed: spine(seed, [2, 3, 41, 42][: 3 + (seed > 1)]),
    "a far value that is no rim": lambda seed: scattered(seed, [1, 2, 100]),
    "vertebrae": lambda seed: spine(seed, range(1, 5 + seed % 4)),
    "vertebrae in other fields of view": lambda seed: spine(seed, range(17 + seed % 3, 25)),
    "rock": rock,
    "a slab of rock": lambda seed: rock(seed, (6, 48, 48)),
    "a large bright structure": lambda seed: nested(seed, [0, 255], radius=0.58),
}


@pytest.mark.parametrize("draw", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_label_maps_pass(tmp_path, draw):
    assert not densefield.check(write(tmp_path, [draw(seed) for seed in SEEDS]), progress=False).problems


@pytest.mark.parametrize(
    "classes", [SUBSETS, [range(1, 2 + seed) for seed in SEEDS], [range(1, 13)] * 6], ids=["any", "the first", "all"]
)
def test_classes_that_lie_anywhere_pass_if_they_keep_their_looks(tmp_path, classes):
    masks = [scattered(seed, values) for seed, values in enumerate(classes)]
    assert not errors(write(tmp_path, masks, levels=masks))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([0, 127, 255], [0, 128, 255]),
        ([0, 255], [0, 254]),
        ([0, 255], [0, 255, 254]),
        ([0, 255], [1, 255]),
        ([0, 255], [0, 200]),
        ([0, 127, 255], [0, 127, 1]),
        ([0, 1, 2], [0, 1, 255]),
        ([0, 1, 2, 4], [0, 1, 2, 3]),
        ([0, 255], [255, 0]),
    ],
    ids=str,
)
def test_the_one_mask_with_other_values_is_named(tmp_path, usual, odd):
    (problem,) = errors(write(tmp_path, [nested(seed, odd if seed == 2 else usual) for seed in SEEDS]))
    assert problem.cases == ("case2",)
    assert "case2" in problem.text
    names = {str(value): f"class {value}" for value in {*usual, *odd}} | {"0": "background"}
    assert not errors(write(tmp_path, [], names=names))


@pytest.mark.parametrize(("red", "is_odd"), [((254, 0, 0), True), ((237, 28, 36), True), ((255, 128, 0), False)])
def test_a_slightly_other_colour_is_named(tmp_path, red, is_odd):
    for seed in range(4):
        classes = nested(seed, [0, 1, 2])
        save(tmp_path / f"images/{seed}.tif", picture(seed, classes))
        colours = np.uint8([(0, 0, 0), red if seed < 2 else (255, 0, 0), (0, 255, 0)])
        save(tmp_path / f"masks/{seed}.png", colours[classes])
    assert ["#ff0000" in problem.text for problem in errors(tmp_path)] == [True] * is_odd


def by_size(labels):
    return np.append(0, 1 + np.argsort(np.argsort(-np.bincount(labels.ravel())[1:])))[labels]


INSTANCES = {
    "a few": lambda seed: scattered(seed, range(1, 3 + 2 * seed)),
    "three or four, numbered on": lambda seed: scattered(seed, range(1 + 4 * seed, 4 + 4 * seed + seed % 2)),
    "in reading order": lambda seed: scattered(seed, range(1, 9), in_reading_order=True),
    "by size": lambda seed: by_size(scattered(seed, range(1, 9))),
    "numbered on": lambda seed: scattered(seed, range(1 + 5 * seed, 6 + 5 * seed)),
    "volumes": lambda seed: scattered(seed, range(1, 6), (24, 24, 24)),
}


@pytest.mark.parametrize("draw", INSTANCES.values(), ids=INSTANCES)
def test_instances_are_refused_until_they_are_named_as_classes(tmp_path, draw):
    (problem,) = errors(write(tmp_path, [draw(seed) for seed in SEEDS]))
    assert "instances" in problem.text
    assert not errors(write(tmp_path, [], names={str(value): f"tooth {value}" for value in range(1, 31)}))


def test_slicers_default_names_do_not_make_instances_classes(tmp_path):
    write(tmp_path, [scattered(seed, range(1, 6), (24, 24, 24)) for seed in range(4)])
    for path in list((tmp_path / "masks").iterdir()):
        write_image(path.with_suffix(".seg.nrrd"), replace(read_labels(path), label_names={}))
        path.unlink()
    assert ["instances" in problem.text for problem in errors(tmp_path)] == [True]


@pytest.mark.parametrize(
    "classes", [SUBSETS, [(1, 2), (2, 3), (1, 4), (3, 4), (2, 4), (1, 3)], [(1, 2)] * 5 + [(2,)]], ids=str
)
def test_classes_that_are_numbered_anew_in_each_image_are_refused(tmp_path, classes):
    truths = [scattered(seed, values) for seed, values in enumerate(classes)]
    masks = [np.searchsorted(np.unique(truth), truth) for truth in truths]
    (problem,) = errors(write(tmp_path, masks, levels=truths))
    assert "anew in each image" in problem.text


@pytest.mark.parametrize(("rim", "classes"), [(255, 1), (255, 3), (99, 3), (-1, 2), (65535, 3)])
def test_a_void_rim_is_refused_until_it_is_ignored_or_named(tmp_path, rim, classes):
    write(tmp_path, [rimmed(seed, 1 + seed % classes, rim) for seed in SEEDS])
    (problem,) = errors(tmp_path)
    assert f"--ignore-label {rim}." in problem.text
    assert not errors(tmp_path, ignore_label=rim)
    assert not errors(write(tmp_path, [], names={str(rim): "wall"}))


def test_a_label_that_is_named_void_is_not_learned(tmp_path):
    write(tmp_path, [rimmed(seed, 1, 2) for seed in SEEDS], names={"0": "unlabelled", "1": "cell", "2": "Void"})
    assert ["--ignore-label 2." in problem.text for problem in errors(tmp_path)] == [True]


DARK = {
    "a disc": lambda seed: nested(seed, [255, 0]),
    "most of the picture": lambda seed: nested(seed, [255, 0], radius=0.45),
    "with a grey": lambda seed: nested(seed, [255, 128, 0]),
    "a tube through all slices": lambda seed: np.stack([nested(seed, [255, 0])] * 4),
    "a line from edge to edge": lambda seed: 255 * (np.indices((48, 48))[0] // 2 != 5 + seed),
}


@pytest.mark.parametrize("draw", DARK.values(), ids=DARK)
def test_a_dark_structure_on_white_needs_its_background_named(tmp_path, draw):
    (problem,) = errors(write(tmp_path, [draw(seed) for seed in SEEDS]))
    advice = problem.text[problem.text.index("{") : problem.text.index("}") + 1]
    result = densefield.check(write(tmp_path, [], names=json.loads(advice)), progress=False)
    assert not result.errors
    assert next(heading for heading in result.summary if heading.startswith("label")) == "label 255"


def test_scribbles_pass_with_their_ignore_label_and_not_without(tmp_path):
    masks = [np.where(np.indices((48, 48))[0] == 24, nested(seed, [0, 1]), 2) for seed in SEEDS]
    assert ["--ignore-label 2." in problem.text for problem in errors(write(tmp_path, masks))] == [True]
    assert not errors(tmp_path, ignore_label=2)


def test_without_zero_the_label_around_a_large_structure_is_the_background():
    assert fitted([nested(seed, [2, 1], radius=0.45) for seed in SEEDS]) == (2, 1)


def test_fit_refuses_as_train_does_and_has_the_same_ways_out():
    dark = [nested(seed, [255, 0]) for seed in SEEDS]
    with pytest.raises(ValueError, match="which is the background with label_names"):
        fitted(dark)
    assert fitted(dark, label_names={"255": "background"}) == (255, 0)
    with_rims = [rimmed(seed, 1, 255) for seed in SEEDS]
    with pytest.raises(ValueError, match=r"pair 0.*ignore_label=255"):
        fitted(with_rims)
    assert fitted(with_rims, ignore_label=255) == (0, 1)


def test_the_pet_layout_takes_only_its_own_labels(tmp_path):
    for seed in range(3):
        save(tmp_path / f"images/{seed}.png", np.uint8(picture(seed, nested(seed, [0, 1]))))
        save(tmp_path / f"annotations/trimaps/{seed}.png", np.uint8(nested(seed, [0, 1, 2])))
    (tmp_path / "annotations/trainval.txt").write_text("0\n1\n2\n")
    assert ["the label maps hold [0]" in problem.text for problem in errors(tmp_path)] == [True]


@pytest.mark.parametrize("shape", [(9, 14), (1, 9, 14), (7, 9, 14)])
def test_the_edges_of_windows_add_up_to_those_of_the_whole(shape):
    labels = np.random.default_rng(0).integers(0, 4, shape)
    parts = [count_edge(labels[window], window, shape) for window in split(whole(shape), (4,) * len(shape))]
    assert sum(parts[1:], parts[0]) == count_edge(labels)
    assert count_edge(np.pad(np.ones((2, 3, 4), int), 1)) == {0: 4 * (4 + 5 + 6)}


def test_noise_that_differs_between_cases_renumbers_nothing():
    pairs = []
    for seed, noise in enumerate((0.1, 0.2, 0.3)):
        labels = scattered(seed, [1, 2, 3])
        pairs.append((np.random.default_rng(seed).normal(labels, noise)[None], labels))
    assert densefield.fit(pairs, steps=1, **BRIEFLY).description.label_values == (0, 1, 2, 3)


def test_dark_vessels_that_reach_the_edges_are_not_the_background(tmp_path):
    vessels = np.full((48, 48), 255)
    vessels[:, 10:14] = 0
    (problem,) = errors(write(tmp_path, [np.roll(vessels, seed, 1) for seed in SEEDS]))
    assert "255 looks like the background" in problem.text
