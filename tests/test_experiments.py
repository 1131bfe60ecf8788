"""The recipes must keep meaning what the recorded results say that they ran."""

import csv
from pathlib import Path

import pytest

from densefield.comparison.request import read_request

EXPERIMENTS = Path(__file__).parent.parent / "experiments"


@pytest.mark.parametrize("recipe", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_has_the_arms_of_its_results(recipe):
    arms = read_request(None, None, {}, recipe, None).arms
    with (EXPERIMENTS / "results" / recipe.stem / "results.csv").open(encoding="utf-8") as file:
        recorded = dict.fromkeys(row["method"] for row in csv.DictReader(file))
    assert [arm.title for arm in arms] == list(recorded)
