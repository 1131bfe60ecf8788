"""An arm's scores on its test cases, as `evaluate` would give them.

An arm of the comparison's own predicts each split's cases, and stores their scores in its folder. Predictions that
were made elsewhere, such as nnU-Net's, are only read and scored.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from densefield.comparison.arms import Arm
from densefield.comparison.plan import PREDICTED_FOLDER, Plan
from densefield.comparison.splits import Split
from densefield.datasets.cases import Case
from densefield.datasets.folders import predictions_in
from densefield.datasets.loading import naming_case
from densefield.datasets.pairing import match_predictions
from densefield.evaluation.scoring import Scorer
from densefield.images.atomic import atomic_write, remove_folder
from densefield.images.files import write_image
from densefield.images.guards import first_few
from densefield.images.image import Image
from densefield.images.label_codes import listed
from densefield.images.sparse_labels import SCORE_NAMES, poorest
from densefield.metrics.case import CaseScores
from densefield.model.storage import reading
from densefield.outputs.ledger import noted_splits

SCORES_FILE = "scores.json"


@dataclass(frozen=True)
class ArmScores:
    """The content of an arm's scores.json."""

    cases: dict[str, CaseScores]
    distance_units: list[str] = field(default_factory=list)
    seconds_a_case: float | None = None  # the median time from a case's files to its label map
    seconds_to_tune: float = 0.0
    is_switched_off: bool = False  # for post-processing: no setting helped on the validation cases


_SCORES_ADAPTER = TypeAdapter(ArmScores)


def score_name(cases: Iterable[CaseScores]) -> str:
    """What to call the overlap, which on strokes is not a structure's Dice."""
    return SCORE_NAMES[poorest(case.reference for case in cases)]


def predict_and_score(plan: Plan, split: Split, arm: Arm, predict: Callable[[Case], Image]) -> ArmScores:
    """Write the label map that `predict` gives for each test case to the arm's folder, and score them."""
    folder = plan.folder_of(split, arm)
    predictions_folder = folder / PREDICTED_FOLDER
    (folder / SCORES_FILE).unlink(missing_ok=True)
    if predictions_folder.exists():
        remove_folder(predictions_folder)
    predictions_folder.mkdir(parents=True)

    files = {}
    durations = []
    for name in split.test:
        case = plan.cases[name]
        files[name] = plan.prediction_file(split, arm, case)
        started = time.monotonic()
        with naming_case(name):
            labels = predict(case)
        durations.append(time.monotonic() - started)
        write_image(files[name], labels, overwrite=True)
    return replace(_score_files(plan, files), seconds_a_case=statistics.median(durations))


def write_scores(folder: Path, scores: ArmScores) -> None:
    with atomic_write(folder / SCORES_FILE) as temporary:
        temporary.write_bytes(_SCORES_ADAPTER.dump_json(scores))


def read_scores(plan: Plan, split: Split, arm: Arm) -> ArmScores | None:
    """Return the arm's stored scores, or None unless it has been scored on exactly the split's test cases."""
    path = plan.folder_of(split, arm) / SCORES_FILE
    if not path.exists():
        return None
    with reading(path):
        scores = _SCORES_ADAPTER.validate_json(path.read_bytes())
    if scores.cases.keys() != set(split.test):
        return None
    has_regions = any(case.region_overlaps for case in scores.cases.values())
    if plan.data.regions and not has_regions:  # as in a comparison of version 1
        files = {name: plan.prediction_file(split, arm, plan.cases[name]) for name in split.test}
        return replace(scores, cases=_score_files(plan, files).cases)
    return scores


def score_outside_predictions(plan: Plan, arm: Arm) -> ArmScores:
    """Score predictions from elsewhere on every tested case. Nothing is stored, since their files may change."""
    scores = _score_files(plan, find_outside_predictions(plan, arm))
    predicted_labels: set[int] = set()
    for case in scores.cases.values():
        predicted_labels.update(label for label, overlap in case.overlaps.items() if overlap.predicted)
    if not predicted_labels.issubset(plan.label_values):
        raise ValueError(
            f"{arm.predictions} holds the labels {listed(sorted(predicted_labels))}, but the data set has "
            f"{listed(plan.label_values)}. Give label maps, numbered as the data set's are."
        )
    return scores


def find_outside_predictions(plan: Plan, arm: Arm) -> dict[str, Path]:
    """Return the arm's label map of each case that any split tests on."""
    folder = arm.predictions
    if folder is None or not folder.is_dir():
        raise FileNotFoundError(f"{folder}, given for {arm.title!r}, is not a folder. Check the path.")
    files = predictions_in(folder)
    cases_by_name = match_predictions(files, plan.cases)
    files_by_case = {case: files[name] for name, case in cases_by_name.items()}
    tested = plan.tested_cases
    seen = {cases_by_name.get(name) for name, split in noted_splits(folder).items() if split in ("train", "validation")}
    flattered = [name for name in tested if name in seen]
    if flattered:
        raise ValueError(
            f"The model that predicted {folder} was trained or validated on {len(flattered)} of the {len(tested)} "
            f"cases that are tested: {first_few(flattered)}. Give predictions of a cross-validation, or those for the "
            "data set's test cases with --use-test-set."
        )
    missing = [name for name in tested if name not in files_by_case]
    if missing:
        holds_test_set = any(case.name in files_by_case for case in plan.data.test_cases)
        if holds_test_set and not plan.options.use_test_set:
            advice = "It holds the data set's own test cases: pass --use-test-set to compare on those."
        else:
            advice = "Give one for each, from a model that did not train on it, as cross-validation does."
        raise ValueError(
            f"{folder} has no label map for {len(missing)} of the {len(tested)} cases that are tested: "
            f"{first_few(missing)}. {advice}"
        )
    return {name: files_by_case[name] for name in tested}


def _score_files(plan: Plan, files: Mapping[str, Path]) -> ArmScores:
    scorer = Scorer(
        labels=plan.scored_labels,
        background=plan.label_values[0],
        ignore_label=plan.settings.ignored_code,
        only_painted_slices=plan.settings.labelled == "slices" and plan.dense is None,
        protocol=plan.options.protocol,
        axes=plan.settings.axes,
        voxel_size=plan.settings.voxel_size,
        structures=plan.with_dense_masks.data.structures,
        tile=None,
        progress=False,
    )
    cases = {}
    units = set()
    for name, path in files.items():
        scored = scorer(name, path, plan.reference_of(name))
        cases[name] = scored.scores
        if scored.distance_unit:
            units.add(scored.distance_unit)
    return ArmScores(cases, sorted(units))
