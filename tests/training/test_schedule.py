import pytest

from densefield.training.schedule import Progress, Schedule
from densefield.training.settings import TrainingSettings


def schedule(progress, **settings):
    return Schedule(TrainingSettings(**settings), progress)


def row(dice, loss):
    return {"validation_dice": dice, "validation_loss": loss}


def test_with_steps_the_clock_does_not_move_the_schedule():
    fast, slow = (schedule(Progress(step=30, seconds=s), steps=100, minutes=10, warm_up=0.5) for s in (1, 179))
    assert fast.rate_factor == slow.rate_factor == pytest.approx(0.7)
    assert not slow.wants_crf


def test_steps_that_will_not_fit_the_time_limit_still_leave_the_crf_its_share():
    behind = schedule(Progress(step=200, seconds=54), steps=10**6, minutes=1)
    assert behind.wants_crf
    assert behind.rate_factor == pytest.approx(0.2)


def test_the_crf_is_attached_when_the_warm_up_ends():
    attached = [schedule(Progress(step=9, seconds=s), minutes=1, warm_up=0.5).wants_crf for s in (29, 31)]
    assert attached == [False, True]


def test_a_spent_budget_still_owes_the_crf_a_step():
    late = schedule(Progress(step=3, seconds=999), steps=100, minutes=1)
    assert late.wants_crf
    assert not late.is_over
    late.progress.crf_steps = 1
    assert late.is_over


def test_stalling_ends_the_warm_up_first_and_then_the_run():
    progress = Progress(step=5)
    plan = schedule(progress, steps=1000, patience=2)
    assert [progress.record(row(dice, 1 - dice), 0, 0.02) for dice in (0.8, 0.7, 0.6)] == [True, False, False]
    assert plan.wants_crf
    assert not plan.is_over
    progress.crf_steps = 1
    progress.forget_best()
    assert [progress.record(row(dice, 1 - dice), 0, 0.02) for dice in (0.5, 0.4, 0.4)] == [True, False, False]
    assert plan.is_over


def test_a_falling_loss_is_progress_while_dice_is_not():
    progress = Progress()
    for dice, loss in ((0.1, 2.0), (0.0, 1.5), (0.0, 1.0)):
        progress.record(row(dice, loss), 0, 0.02)
    assert (progress.stale_validations, progress.best_dice) == (0, 0.1)


@pytest.mark.parametrize(
    ("minutes", "spent", "reading", "charged"), [(1, 0, 90, 90), (30, 0, 5000, 900), (30, 600, 800, 600)]
)
def test_reading_a_large_data_set_leaves_half_the_budget_for_training(minutes, spent, reading, charged):
    assert reading - schedule(Progress(seconds=spent), minutes=minutes).uncharged(reading) == charged


def test_the_latest_model_is_kept_unless_it_is_clearly_worse_than_the_highest():
    progress = Progress()
    kept = [progress.record(row(dice, 1), 0, 0.02) for dice in (0.80, 0.79, 0.785, 0.775, 0.79)]
    assert (kept, progress.best_dice, progress.stale_validations) == ([True, True, True, False, True], 0.79, 4)


def test_time_is_set_aside_for_whole_validation_up_to_a_twentieth():
    done = [schedule(Progress(step=1000, seconds=30, whole_validation_steps=n), minutes=1).done for n in (0, 20, 900)]
    assert done == pytest.approx([0.5, 0.51, 0.525])
