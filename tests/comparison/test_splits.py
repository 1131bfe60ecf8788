from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densefield.checking.fingerprint import Fingerprint
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.schedule import Timetable
from densefield.comparison.splits import draw_splits
from densefield.training.settings import TrainingSettings


def case(number, labels=(0, 1), **ties):
    return Fingerprint(f"{number:03}", (8, 8), None, None, np.zeros(1), dict.fromkeys(labels), 0, **ties)


def draw(cases, test_set=(), seed=0, **options):
    return draw_splits(cases, test_set, ComparisonOptions(**options), TrainingSettings(seed=seed))


@given(st.integers(3, 60), st.integers(0, 5))
def test_five_splits_test_every_case_and_never_one_that_was_learned(count, seed):
    cases = [case(number) for number in range(count)]
    splits = draw(cases, seed=seed)
    for split in splits:
        assert all((split.training, split.validation, split.test))
        assert sorted(split.training + split.validation + split.test) == [one.name for one in cases]
    assert len({name for split in splits for name in split.test}) == count


def test_a_subjects_cases_and_copies_of_an_image_stay_on_one_side():
    cases = [case(number, subject=str(number // 3)) for number in range(24)]
    cases += [case(number, digest=b"same") for number in (30, 31)]
    group = {one.name: one.subject or "copy" for one in cases}
    for split in draw(cases, splits=12):
        sides = [{group[name] for name in side} for side in (split.training, split.validation, split.test)]
        assert max(Counter(subject for side in sides for subject in side).values()) == 1


@pytest.mark.parametrize("seed", range(4))
def test_empty_cases_and_uneven_subjects_get_their_turn_too(seed):
    with_empty = [case(number, (0, 1)[: 1 + number % 2]) for number in range(20)]
    uneven = [case(number, subject=str(int((3 * number) ** 0.5))) for number in range(30)]
    for cases in (with_empty, uneven):
        assert len({name for split in draw(cases, seed=seed) for name in split.test}) == len(cases)


def test_a_count_of_training_cases_is_met_with_whole_subjects():
    cases = [case(number, subject=str(number // 10)) for number in range(60)]
    assert {(len(one.training), len(one.test)) for one in draw(cases, train_cases=10)} == {(10, 40)}


def test_a_labels_only_case_always_trains():
    cases = [case(0, (0, 1, 2)), *map(case, range(1, 10))]
    assert all("000" in split.training for split in draw(cases, splits=10, train_cases=2))


def test_counts_are_kept_and_neither_more_splits_nor_other_test_cases_change_what_is_learned():
    cases, counts = [case(number) for number in range(50)], {"train_cases": 10, "validation_cases": 5}
    splits = draw(cases, splits=5, test_cases=7, **counts)
    assert {(len(one.training), len(one.validation), len(one.test)) for one in splits} == {(10, 5, 7)}
    assert len({one.training for one in splits}) == 5
    assert draw(cases, splits=2, test_cases=7, **counts) == splits[:2]
    own = draw([*cases, case(70), case(71)], {"070", "071"}, **counts)
    assert [(one.training, one.validation, ("070", "071")) for one in splits] == [
        (one.training, one.validation, one.test) for one in own
    ]


def test_a_subject_of_the_test_set_is_not_learned():
    cases = [case(number, subject=str(number % 6)) for number in range(7)]
    for split in draw(cases, {"006"}):
        assert sorted(split.training + split.validation) == ["001", "002", "003", "004", "005"]


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([case(0), case(1)], {}, "there are 2 to split"),
        ([case(number, subject="one") for number in range(9)], {}, "there are 1 to split"),
        ([case(number) for number in range(9)], {"train_cases": 8}, "too few for 8 to train on"),
        ([case(0), case(1, (0,)), case(2, (0,)), case(3, (0,))], {}, "validation needs foreground"),
    ],
)
def test_too_few_cases_are_refused(cases, options, message):
    with pytest.raises(ValueError, match=message):
        draw(cases, **options)


@pytest.mark.parametrize(
    ("turn", "warm_up", "steps"), [(700, 0.7, 1000), (350, 0.7, 500), (351, 0.7, 502), (1000, 0, 1000), (400, 0, 400)]
)
def test_a_warm_up_that_stalls_keeps_its_share_of_the_steps(turn, warm_up, steps):
    timetable = Timetable.after(turn, 1000, warm_up)
    assert (timetable.steps, timetable.has_stalled) == (steps, steps < 1000)
    done = [timetable.done(step) for step in range(steps + 1)]
    assert done[: turn + 1] == [step / 1000 for step in range(turn + 1)]
    assert done == sorted(done)
    assert done[-1] == (1 if warm_up else turn / 1000)


@pytest.mark.parametrize("seed", range(4))
def test_every_split_trains_and_validates_on_a_rare_label(seed):
    cases = [case(number, (0, 1, 2)[: 2 + (number < 3)]) for number in range(15)]
    for split in draw(cases, seed=seed, splits=10):
        assert split.training[0] < "003"
        assert split.validation[0] < "003"
