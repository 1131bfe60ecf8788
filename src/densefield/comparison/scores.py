"""An arm's scores on the test cases of one split, as `evaluate` would give them."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from densefield.comparison.arms import Arm
from densefield.comparison.plan import PREDICTED_FOLDER, Plan
from densefield.comparison.splits import Split
from densefield.datasets.cases import Case
from densefield.datasets.loading import naming_case
from densefield.evaluation.scoring import Scorer
from densefield.images.atomic import atomic_write, remove_folder
from densefield.images.files import write_image
from densefield.images.image import Image
from densefield.metrics.case import CaseScores
from densefield.model.storage import reading

SCORES_FILE = "scores.json"


@dataclass(frozen=True)
class ArmScores:
    """`seconds_a_case` is the median time from a case's files to its label map."""

    cases: dict[str, CaseScores]
    distance_units: list[str] = field(default_factory=list)
    seconds_a_case: float | None = None
    seconds_to_tune: float = 0.0
    is_switched_off: bool = False  # post-processing that no setting made worth it on the validation cases


_SCORES = TypeAdapter(ArmScores)


def score_files(plan: Plan, files: Mapping[str, Path]) -> ArmScores:
    score = Scorer(
        labels=plan.scored_labels,
        background=plan.label_values[0],
        ignore_label=plan.settings.ignored_code,
        protocol=plan.options.protocol,
        axes=plan.settings.axes,
        tile=None,
        progress=False,
    )
    cases, units = {}, set()
    for name, path in files.items():
        scored = score(name, path, plan.cases[name].label or Path())
        cases[name] = scored.scores
        units.add(scored.distance_unit)
    return ArmScores(cases, sorted(filter(None, units)))


def predict_and_score(plan: Plan, split: Split, arm: Arm, predict: Callable[[Case], Image]) -> ArmScores:
    """`predict` gives a case's label map, which is kept in the arm's folder."""
    folder, files, seconds = plan.folder_of(split, arm), {}, []
    (folder / SCORES_FILE).unlink(missing_ok=True)
    if (folder / PREDICTED_FOLDER).exists():
        remove_folder(folder / PREDICTED_FOLDER)
    (folder / PREDICTED_FOLDER).mkdir(parents=True)
    for case in (plan.cases[name] for name in split.test):
        files[case.name], started = plan.prediction_file(split, arm, case), time.monotonic()
        with naming_case(case.name):
            labels = predict(case)
        seconds.append(time.monotonic() - started)
        write_image(files[case.name], labels)
    return replace(score_files(plan, files), seconds_a_case=statistics.median(seconds))


def write_scores(folder: Path, scores: ArmScores) -> None:
    with atomic_write(folder / SCORES_FILE) as temporary:
        temporary.write_bytes(_SCORES.dump_json(scores))


def read_scores(plan: Plan, split: Split, arm: Arm) -> ArmScores | None:
    """None unless the arm has been scored on just these test cases."""
    if not (path := plan.folder_of(split, arm) / SCORES_FILE).exists():
        return None
    with reading(path):
        scores = _SCORES.validate_json(path.read_bytes())
    return scores if scores.cases.keys() == set(split.test) else None
