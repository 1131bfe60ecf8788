import csv

import numpy as np
import pytest

from densefield.evaluation.report import means_table
from densefield.metrics import score_case
from densefield.metrics.statistics import summarize
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.tables import print_table


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_csv_has_every_key_and_leaves_undefined_cells_empty(tmp_path):
    rows = [{"name": 'é, "x"', "a": None}, {"a": float("nan"), "b": np.float64(-0.25)}]
    write_csv(tmp_path / "t.csv", rows)
    assert read_csv(tmp_path / "t.csv") == [["name", "a", "b"], ['é, "x"', "", ""], ["", "", "-0.25"]]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-a", "@sum", "\t=1", " =1"])
def test_csv_text_cannot_become_a_formula(tmp_path, name):
    write_csv(tmp_path / "t.csv", [{"case": name, "label": -1}])
    assert read_csv(tmp_path / "t.csv")[1] == [f"'{name}", "-1"]


def test_json_refuses_nan_and_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "s.json"
    write_json(path, {"dice": None})
    with pytest.raises(ValueError, match="JSON"):
        write_json(path, {"dice": float("nan")})
    assert "null" in path.read_text()


def test_terminal_table_fits_80_columns_and_shows_text_literally(capsys):
    case = score_case(np.array([[1, 1, 1, 0]]), np.array([[1, 0, 0, 0]]))
    summary = {**summarize([case], [1, 2]), "distance_unit": "[/bold]"}
    print_table(means_table(summary))
    screen = capsys.readouterr().out
    rows = [line.split() for line in screen.splitlines()]
    assert ["1", "0.500", "0.333", "1.90", "200.0", "1.000", "1.000", "0", "0"] in rows
    assert ["2", "-", "-", "-", "-", "-", "1.000", "0", "1"] in rows
    assert "[/bold]" in screen


def test_a_distance_of_micrometres_keeps_two_digits():
    case = score_case(np.array([[1, 1, 1, 0]]), np.array([[1, 0, 0, 0]]), spacing=(0.002, 0.002))
    (row,) = means_table({**summarize([case], [1]), "distance_unit": "mm"}).rows
    assert row[3] == "0.0038"
