"""The parts of a training step: Muon, deep supervision, prefetching, and what is done when memory runs out."""

import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from planned_cases import case
from spies import spying

import densefield
from densefield.training import loop
from densefield.training.deep_supervision import DeepSupervision
from densefield.training.muon import orthogonalized
from densefield.training.objective import Objective
from densefield.training.prefetch import Prefetcher
from densefield.training.sides import axes_without_sides

LABELS = np.zeros((24, 24), np.uint8)
LABELS[6:16, 4:12] = 1
PAIRS = [(LABELS[None] + np.random.default_rng(seed).normal(0, 0.3, (1, 24, 24)), LABELS) for seed in range(3)]


@pytest.mark.parametrize(("shape", "scale"), [((16, 144), 1.0), ((32, 9), 1e-12), ((8, 8), 1e6)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    matrix = left * torch.logspace(0, -1.3, min(shape)) @ right * scale
    found, _, transposed = orthogonalized([matrix, torch.ones(shape), 5 * matrix.T])
    torch.testing.assert_close(transposed.T, found, atol=1e-3, rtol=0)
    values = left.T @ found @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


def test_a_gradient_of_zeros_gives_no_update():
    assert not orthogonalized([torch.zeros(4, 9)])[0].any()


@pytest.mark.parametrize("shape", [(16, 16), (13, 21), (1, 3)])
def test_deep_supervision_scores_each_coarse_voxel_against_the_class_in_its_middle(shape):
    network = densefield.Network(1, 2, axes=2, filters=2, levels=4, cell_size=(1, 2))
    supervision, classes = DeepSupervision(network, enabled=True), torch.ones(2, *shape, dtype=torch.long)
    decoded = network.outputs(torch.randn(2, 1, *shape)).decoded
    cross_entropy = partial(densefield.segmentation_loss, kind="ce")
    loss = supervision(decoded, classes, cross_entropy)
    assert loss.item() == pytest.approx(0.75 * np.log(2))
    loss.backward()
    assert [head.bias.grad[1].item() for head in supervision.heads] == pytest.approx([-0.25, -0.125])
    assert DeepSupervision(network, enabled=False)(decoded, classes, cross_entropy) == 0


def test_later_batches_are_made_on_other_threads_before_they_are_asked_for():
    made = {number: threading.Event() for number in range(0, 20, 2)}

    def make(number):
        made[number].set()
        return number, threading.current_thread()

    with Prefetcher(make, stride=2, workers=2) as batches:
        first, thread = batches(0)
        assert made[4].wait(60)
        assert (first, batches(2)[0], batches(4)[0]) == (0, 2, 4)
    assert thread is not threading.current_thread()
    assert not made[10].is_set()


def test_prefetching_changes_no_weight(monkeypatch, thread_count):
    thread_count(2)
    alone = densefield.fit(PAIRS, steps=6, filters=4).state_dict()
    monkeypatch.setattr(loop, "spare_threads", lambda _: 2)
    torch.testing.assert_close(densefield.fit(PAIRS, steps=6, filters=4).state_dict(), alone, rtol=0, atol=0)
    assert torch.get_num_threads() == 2


def fitting(most, sizes):
    def look(_, __, batch, **___):
        sizes.append(len(batch.images))
        if len(batch.images) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return spying(Objective, "forward", look)


def test_running_out_of_memory_halves_the_batch_for_good():
    sizes = []
    with fitting(2, sizes):
        densefield.fit(PAIRS, steps=3, filters=4, batch_size=7)
    assert sizes == [7, 4, 2, 2, 2]


def test_a_halved_batch_still_has_patches_off_the_foreground():
    labels = np.zeros((200, 200), np.uint8)
    labels[20:24, 20:24] = 1
    pairs, on_foreground = [(labels[None] + PAIRS[0][0].mean() + np.eye(200), labels)], []
    with (
        fitting(1, []),
        spying(Objective, "forward", lambda _, __, batch, **k: on_foreground.append(1 in batch.classes)),
    ):
        densefield.fit(pairs, steps=40, filters=2, batch_size=2, patch_size=(16, 16), crf="none")
    assert 0.5 < np.mean(on_foreground) < 0.9


def test_a_single_patch_that_does_not_fit_names_the_way_out():
    with fitting(0, []), pytest.raises(ValueError, match="smaller --patch-size"):
        densefield.fit(PAIRS, steps=3, filters=4)


def placed(centres, seed):
    one, random = case(labels=range(len(centres) + 1)), np.random.default_rng(seed)
    for label, (centre, spread) in enumerate(centres, start=1):
        one.structures[label] = replace(one.structures[label], centre=tuple(random.normal(centre, spread)))
    return one


@pytest.mark.parametrize(
    ("centres", "free"),
    [
        ([((0.5, 0.5, 0.3), 0.02), ((0.5, 0.5, 0.7), 0.02)], (0, 1)),
        ([((0.5, 0.5, 0.3), 0.02)], (0, 1)),
        ([((0.5, 0.45, 0.5), 0.02), ((0.5, 0.55, 0.5), 0.02)], (0, 2)),
        ([((0.5, 0.5, 0.5), 0.2), ((0.5, 0.5, 0.5), 0.2)], (0, 1, 2)),
    ],
    ids=["left and right", "only the left one", "front and back", "anywhere"],
)
def test_an_axis_is_mirrored_only_if_no_label_keeps_to_a_side(centres, free):
    cases = [placed(centres, seed) for seed in range(12)]
    assert axes_without_sides(cases, range(1, len(centres) + 1), 3) == free


def test_a_mirrored_run_leaves_the_sided_axis_alone_and_stores_the_other():
    labels = np.zeros((24, 24), np.uint8)
    labels[6:18, 2:8] = 1
    labels[6:18, 16:22] = 2
    pairs = [((labels > 0) + image, labels) for image in np.random.default_rng(0).normal(0, 0.1, (3, 1, 24, 24))]
    orders = set()

    def look(_, __, batch, **___):
        for patch in batch.classes:
            left, right = (torch.nonzero(patch == index)[:, 1].float().mean() for index in (1, 2))
            orders.add(bool(left < right))

    with spying(Objective, "forward", look):
        model = densefield.fit(pairs, steps=3, filters=4, mirror=True)
    assert (model.description.mirror_axes, orders) == ((0,), {True})
