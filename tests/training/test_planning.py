from dataclasses import replace

import numpy as np
import pytest
import torch
from planned_cases import case, planned
from torch.utils.flop_counter import FlopCounterMode

from densefield import Network
from densefield.checking.labels import label_order
from densefield.training import costs, sizing
from densefield.training.costs import step_operations
from densefield.training.settings import TrainingSettings
from densefield.training.splits import choose_test, choose_validation


def test_the_ct_window_spans_the_foreground():
    (window,) = planned(case(), channel="CT").preprocessing.normalization
    assert (window.low, window.high, window.mean) == pytest.approx((101.5, 398.5, 250))


@pytest.mark.parametrize(
    ("share", "options", "norm"),
    [(0.02, {}, "instance"), (0.2, {}, "batch"), (0.02, {"slices": True}, "batch"), (0.2, {"norm": "group"}, "group")],
)
def test_instance_normalisation_is_kept_for_small_structures_in_3d(share, options, norm):
    sized = {
        value: replace(case().structures[value], voxels=round(1000 * n)) for value, n in enumerate((1 - share, share))
    }
    assert planned(replace(case(), structures=sized), **options).network.norm == norm


def test_a_case_with_no_spacing_does_not_move_the_median():
    assert planned(case(spacing=(0.002,) * 3), case("b", spacing=None)).preprocessing.spacing == (0.002,) * 3


def test_the_spacing_is_the_median():
    cases = [case(name, spacing=(size, 1.0, 1.0)) for name, size in zip("abc", (1.0, 1.2, 5.0), strict=True)]
    assert planned(*cases).preprocessing.spacing == (1.2, 1, 1)


def test_thick_slices_are_pooled_and_convolved_last():
    network = planned(case(shape=(20, 200, 176), spacing=(7.0, 0.9, 0.9), radius=1), steps=1, minutes=60000).network
    assert network.strides[:3] == ((1, 2, 2),) * 3
    assert network.kernel_sizes[:4] == ((1, 3, 3), (1, 3, 3), (1, 3, 3), (3, 3, 3))
    assert network.strides[3] == (2, 2, 2)


def test_a_longer_budget_buys_a_wider_network_and_a_larger_patch(thread_count):
    thread_count(2)
    short, long = (planned(case(shape=(300, 512, 512)), steps=1, minutes=minutes) for minutes in (0.2, 600))
    assert short.network.filters[0] < long.network.filters[0]
    assert np.prod(short.patch_size) < np.prod(long.patch_size)
    assert not (np.array(long.patch_size) % np.prod(long.network.strides[:-1], axis=0)).any()


def test_what_the_user_sets_is_kept():
    description = planned(case(), filters=5, levels=2, patch_size=(9, 20, 30), spacing=(2, 2, 2), position_sigma=11)
    assert description.network.filters == (5, 10)
    assert description.patch_size == (9, 20, 30)
    assert description.preprocessing.spacing == (2, 2, 2)
    assert description.crf.kernels[0].position_sigma == 11


def test_the_crfs_reach_follows_the_structures_size_and_the_unit():
    reach = [
        planned(case(radius=r, spacing=(s,) * 3)).crf.kernels[0].position_sigma
        for r, s in ((3, 1), (6, 1), (0.03, 0.01))
    ]
    assert reach == pytest.approx([3, 6, 0.03])


def test_validation_leaves_a_labels_only_case_to_training_and_holds_foreground():
    cases = [case("rare", labels=(0, 1, 2)), case("b"), *(case(f"empty{n}", labels=(0,)) for n in range(4))]
    for seed in range(20):
        chosen = choose_validation(cases, TrainingSettings(seed=seed))
        assert chosen == ("b",)


def test_a_subject_and_the_copies_of_an_image_stay_on_one_side():
    cases = [replace(case(f"{subject}{visit}"), subject=subject) for subject in "abcdef" for visit in (1, 2, 3)]
    cases = [replace(one, digest=b"copy") if one.name in ("a1", "b1") else one for one in cases]
    draws = {choose_validation(cases, TrainingSettings(seed=seed)) for seed in range(30)}
    assert {"".join(sorted({name[0] for name in draw})) for draw in draws} == {"ab", "c", "d", "e", "f"}
    assert all(len(draw) % 3 == 0 for draw in draws)


@pytest.mark.parametrize(
    ("labels", "names", "ordered"),
    [((-1, 0, 5), {}, (0, -1, 5)), ((1, 2, 3), {}, (3, 1, 2)), ((0, 1, 2), {1: "Background"}, (1, 0, 2))],
)
def test_the_background_is_the_label_so_named_else_zero_else_the_commonest(labels, names, ordered):
    assert label_order([case(labels=labels)], names) == ordered


def test_cases_that_cannot_share_a_model_are_named():
    with pytest.raises(ValueError, match=r"case c: .* times finer"):
        planned(case(), case("b"), case("c", spacing=(1e-3,) * 3))
    with pytest.raises(ValueError, match="give 3 numbers"):
        planned(case(), patch_size=(8, 8))


def test_validation_holds_every_label_that_training_can_spare_and_the_test_cases_leave_it_one():
    cases = [case(f"{n:02}", labels=(0, 1, *(2,) * (n < 3), *(3,) * (n > 16))) for n in range(20)]
    for seed in range(20):
        settings = TrainingSettings(seed=seed, test_share=0.4)
        test = choose_test(cases, settings)
        validation = choose_validation([one for one in cases if one.name not in test], settings)
        for rare in ({"00", "01", "02"}, {"17", "18", "19"}):
            assert rare & set(validation)
            assert rare - {*validation, *test}
        assert (len(validation), len(test)) == (2, 8)


def test_a_draw_that_holds_every_label_is_that_of_earlier_releases():
    cases = [case(f"{n:02}") for n in range(20)]
    drawn = np.random.default_rng(7).permutation(20)[:3]
    assert choose_validation(cases, TrainingSettings(seed=7)) == tuple(f"{n:02}" for n in sorted(drawn))


HEART = {"shape": (10, 220, 260), "spacing": (10.0, 1.5, 1.5), "radius": 8.0}


def test_a_faster_machine_gets_a_larger_network_unless_the_run_is_by_steps(monkeypatch):
    def cost(speed, **budget):
        monkeypatch.setattr(sizing, "measured_speed", lambda *_: speed)
        description = planned(case(shape=(300, 512, 512)), minutes=10, **budget)
        return step_operations(description.patch_size, description.network, 2)

    assert cost(1e12) > 5 * cost(1e10)
    assert cost(1e12, steps=100) == cost(1e10, steps=100)


def test_the_measured_speed_is_the_operations_of_the_fastest_pass(monkeypatch):
    network = planned(case(), steps=1, filters=2, levels=2).network
    monkeypatch.setattr(costs.time, "perf_counter", iter([0, 9, 10, 12, 20, 23]).__next__)
    speed = costs.measured_speed((8, 8, 8), network, 2, torch.device("cpu"), None)
    assert speed == step_operations((8, 8, 8), network, 2) / 2


def test_the_count_of_operations_is_near_torchs():
    description = planned(case(**HEART), steps=1)
    network, patch = Network(**vars(description.network)).to("meta"), description.patch_size
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(2, 1, *patch, device="meta")).sum().backward()
    assert step_operations(patch, description.network, 2) == pytest.approx(counter.get_total_flops(), rel=0.3)


def test_many_classes_get_a_patch_that_fits_in_memory(monkeypatch):
    monkeypatch.setattr(sizing, "device_memory", lambda _: 2 * 10**9)
    few, many = (planned(case(shape=(200,) * 3, labels=range(count)), steps=1, minutes=6000) for count in (2, 100))
    assert np.prod(many.patch_size) * 5 < np.prod(few.patch_size)
    assert costs.step_bytes(many.patch_size, many.network, 2) < 2 * 10**9


def test_a_patch_of_thick_slices_is_thin_and_wide(thread_count):
    thread_count(2)
    slices, height, width = planned(case(**HEART), steps=1).patch_size
    assert slices <= 5
    assert height * width > 220 * 260 / 3


def test_slices_too_few_to_pool_do_not_narrow_the_kernels_within_them():
    network = planned(case(**HEART), patch_size=(3, 512, 512)).network
    assert {kernel[1:] for kernel in network.kernel_sizes} == {(3, 3)}


@pytest.mark.parametrize(
    ("data", "options", "cell"),
    [
        (HEART, {}, (1, 2, 2)),
        ({"shape": (200,) * 3}, {}, (2, 2, 2)),
        ({"shape": (200,) * 3, "radius": 1.5}, {}, (1, 1, 1)),
        ({"shape": (20,) * 3}, {}, (1, 1, 1)),
        (HEART, {"filters": 8}, (1, 1, 1)),
        (HEART, {"encoder": "resnet34"}, (1, 1, 1)),
        (HEART, {"cell_size": (1, 1, 3)}, (1, 1, 3)),
    ],
)
def test_cells_buy_context_unless_a_structure_is_thin_or_the_user_has_chosen(data, options, cell):
    assert planned(case(**data), steps=1, **options).network.cell_size == cell
