from densefield.training.curves import draw_curves, plot_curves


def row(step, *, attached=False, **changes):
    return {
        "step": step,
        "crf_attached": int(attached),
        "training_loss": 1 / step,
        "validation_loss": 2 / step,
        "validation_dice": 0.8,
        "validation_dice_cnn": 0.7 if attached else None,
        **changes,
    }


def lines(panel):
    return {line.get_label(): line.get_xydata().tolist() for line in panel.lines}


def test_curves_show_each_series_and_where_the_crf_was_attached():
    loss, dice = map(lines, draw_curves([row(10), row(20, attached=True), row(40, attached=True)], 14).axes)
    assert loss["training"] == [[10, 0.1], [20, 0.05], [40, 0.025]]
    assert dice["CNN, before the CRF"] == [[20, 0.7], [40, 0.7]]
    assert loss["CRF attached"][0][0] == dice["CRF attached"][0][0] == 14


def test_a_last_epoch_of_a_few_steps_has_no_training_loss():
    loss = lines(draw_curves([row(20), row(40), row(41)], None).axes[0])
    assert [[step for step, _ in loss[name]] for name in ("training", "validation")] == [[20, 40], [20, 40, 41]]


def test_a_model_without_a_crf_mentions_none():
    assert list(lines(draw_curves([row(10), row(20)], None).axes[1])) == ["whole model"]


def test_one_row_without_validation_makes_a_picture(tmp_path):
    plot_curves(tmp_path / "curves.png", [row(1, validation_loss=float("inf"), validation_dice=None)], None)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in tmp_path.iterdir()] == ["curves.png"]
