"""The recipes must keep meaning what the recorded results say that they ran."""

import csv
from pathlib import Path

import pytest

from densefield.checking.coverage import Coverage
from densefield.comparison.request import read_request

EXPERIMENTS = Path(__file__).parent.parent / "experiments"


@pytest.mark.parametrize("recipe", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_has_the_arms_of_its_results(recipe):
    if recipe.stem == "scribbles":  # whose arms follow from its labels, and from the full masks of its command
        arms = read_request(None, None, {"dense": "."}, recipe, None, Coverage(strokes=1, labelled_share=0.01)).arms
    else:
        arms = read_request(None, None, {}, recipe, None).arms
    with (EXPERIMENTS / "results" / recipe.stem / "results.csv").open(encoding="utf-8") as file:
        recorded = dict.fromkeys(row["method"] for row in csv.DictReader(file))
    assert [arm.title for arm in arms] == list(recorded)
