"""Predictions that were made elsewhere, such as nnU-Net's."""

from pathlib import Path

from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.scores import ArmScores, score_files
from densefield.datasets.folders import predictions_in
from densefield.datasets.pairing import match_predictions
from densefield.images.guards import first_few
from densefield.images.label_codes import listed


def outside_files(plan: Plan, arm: Arm) -> dict[str, Path]:
    """The label map of each case that any split tests on."""
    folder = arm.predictions
    if folder is None or not folder.is_dir():
        raise FileNotFoundError(f"{folder}, given for {arm.title!r}, is not a folder. Check the path.")
    files, tested = predictions_in(folder), plan.tested
    partners = {case: name for name, case in match_predictions(files, plan.cases).items()}
    if missing := [name for name in tested if name not in partners]:
        is_of_test_set = any(case.name in partners for case in plan.data.test_cases) and not plan.options.use_test_set
        raise ValueError(
            f"{folder} has no label map for {len(missing)} of the {len(tested)} cases that are tested: "
            f"{first_few(missing)}. "
            + (
                "It holds the data set's own test cases: pass --use-test-set to compare on those."
                if is_of_test_set
                else "Give one for each, from a model that did not train on it, as cross-validation does."
            )
        )
    return {name: files[partners[name]] for name in tested}


def score_outside(plan: Plan, arm: Arm) -> ArmScores:
    """Anew on every call, since the files may have changed."""
    scores = score_files(plan, outside_files(plan, arm))
    found = {label for case in scores.cases.values() for label, counts in case.overlaps.items() if counts.predicted}
    if not found <= set(plan.label_values):
        raise ValueError(
            f"{arm.predictions} holds the labels {listed(sorted(found))}, but the data set has "
            f"{listed(plan.label_values)}. Give label maps, numbered as the data set's are."
        )
    return scores
