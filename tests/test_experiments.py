"""The recipes must stay valid, and keep meaning what any recorded results say that they ran."""

import csv
from pathlib import Path

import pytest

from densefield.checking.coverage import Coverage
from densefield.comparison.request import read_request

EXPERIMENTS = Path(__file__).parent.parent / "experiments"


@pytest.mark.parametrize("recipe", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_has_a_crf_and_the_arms_of_its_results(recipe):
    if recipe.stem == "scribbles":  # whose arms follow from its labels, and from the full masks of its command
        arms = read_request(None, None, {"dense": "."}, recipe, None, Coverage(strokes=1, labelled_share=0.01)).arms
    else:
        arms = read_request(None, None, {}, recipe, None).arms
    titles = [arm.title for arm in arms]
    assert any("CRF" in title for title in titles)
    results = EXPERIMENTS / "results" / recipe.stem / "results.csv"
    if results.exists():
        with results.open(encoding="utf-8") as file:
            assert titles == list(dict.fromkeys(row["method"] for row in csv.DictReader(file)))
