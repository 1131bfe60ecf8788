"""Find the background of the label maps that were scored, and refuse values that would make the scores wrong."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from densefield.datasets.background import (
    LabelCounts,
    choose_background,
    describe_inverted,
    describe_rival,
    inverted_cases,
    pooled,
    rival_of_zero,
)
from densefield.datasets.cases import background_of
from densefield.datasets.label_values import (
    FEWEST_INSTANCES,
    as_argument,
    cases_with,
    describe_void,
    disagreements,
    far_values,
    highest_number,
    is_usual_void,
    kind_of,
    named_voids,
    near_groups,
)
from densefield.evaluation.scoring import Scorer
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label, listed, members_of
from densefield.metrics.case import BACKGROUND, CaseScores
from densefield.metrics.overlap import Overlap

_LIST_THEM = "If they are classes, list them all with --labels."
# The Dice of the whole foreground above which it counts as found, and the share of it that then has the right value.
_FOUND = 0.7
_LEAST_AGREEMENT = 0.4
_FEW_CLASSES = 8


class ScoredLabels:
    """The label values of some scored cases. `predicted` and `reference` name the two sides in messages."""

    def __init__(
        self,
        cases: Mapping[str, CaseScores],
        edges: Mapping[str, Counter[int]],
        scorer: Scorer,
        names: Mapping[int, str],
        predicted: str,
        reference: str,
    ) -> None:
        self._scorer = scorer
        self._names = names
        self._predicted = predicted
        self._reference = reference
        self._counts: dict[str, LabelCounts] = {}
        self._in_references: dict[str, set[int]] = {}
        self._in_predictions: dict[str, set[int]] = {}
        self._overlaps: dict[int, Overlap] = defaultdict(Overlap)
        for name, case in cases.items():
            voxels = +Counter({label: overlap.reference for label, overlap in case.overlaps.items()})
            self._counts[name] = LabelCounts(voxels, edges[name])
            self._in_references[name] = set(voxels)
            self._in_predictions[name] = {label for label, overlap in case.overlaps.items() if overlap.predicted}
            for label, overlap in case.overlaps.items():
                self._overlaps[label] += overlap
        self._total = pooled(self._counts.values())
        # The values that the user or the data set has called classes.
        self._stated = {member for label in (*names, *(scorer.labels or ())) for member in members_of(label)}
        self.background = self._find_background()

    def check(self, classes: Sequence[int] | None) -> None:
        """Refuse values that would make the scores wrong. `classes` are all the values, where those are fixed."""
        if classes is not None:
            self._check_classes(classes)
            return
        for found in disagreements(self._in_references, self.background, self._stated):
            raise ValueError(f"{self._reference}: {found.text} If those mean the same, save them alike. {_LIST_THEM}")
        if self._scorer.labels is None and background_of(self._names) != self.background:
            self._check_background()
        self._check_voids()
        self._check_predicted_values()
        self._check_instances()

    def _find_background(self) -> int:
        """Return the scorer's background if it serves, and else the one that training would take."""
        expected = self._scorer.background
        requested = set(self._scorer.labels or ())
        if expected == self._scorer.ignore_label:
            return expected
        # References of one value may be all foreground.
        is_in_use = expected in self._total.voxels or len(self._total.voxels) < 2
        if is_in_use and expected not in requested:
            return expected
        candidates = Counter({label: count for label, count in self._total.voxels.items() if label not in requested})
        if background_of(self._names) == expected:
            candidates = Counter({label: count for label, count in candidates.items() if label not in self._names})
        if not candidates:
            return expected
        return choose_background(LabelCounts(candidates, self._total.edge), {})

    def _check_classes(self, classes: Sequence[int]) -> None:
        for side, cases in ((self._reference, self._in_references), (self._predicted, self._in_predictions)):
            others = sorted({label for held in cases.values() for label in held} - set(classes))
            if others:
                raise ValueError(
                    f"The classes are {listed(classes)}, but {side} holds {listed(others)} (in "
                    f"{first_few(cases_with(cases, others))}). Renumber those label maps."
                )

    def _check_background(self) -> None:
        inverted = inverted_cases(self._counts, self.background)
        if inverted:
            raise ValueError(
                f"{self._reference}: {describe_inverted(inverted, self.background)} Invert them or, if they are "
                "right, choose the labels to score with --labels."
            )
        if self.background != BACKGROUND or self._scorer.ignore_label == BACKGROUND:
            return
        rival = rival_of_zero(self._total, self._names)
        if rival is not None:
            others = sorted({BACKGROUND, *self._total.voxels} - {rival})
            raise ValueError(
                f"{self._reference}: {describe_rival(self._total, rival)} Scoring a background would flatter. If it "
                f"is one, pass --labels {' '.join(map(as_argument, others))}. If it is a structure, list it with "
                f"--labels, and if it marks unlabelled voxels, pass --ignore-label {as_argument(rival)}."
            )

    def _check_voids(self) -> None:
        requested = self._scorer.labels
        voids = named_voids(self._total.voxels, self.background, self._names)
        for value in far_values(self._in_references, self.background):
            # A model that was trained to ignore a value never predicts it.
            is_unlearned = self._overlaps[value].is_missed
            if is_usual_void(value) and value not in self._names and (is_unlearned or requested is None):
                voids.append(value)
        for value in voids:
            if value not in (requested or ()):
                raise ValueError(
                    f"{self._reference}: {describe_void(self._in_references, value)} If it is a class, list it with "
                    "the others under --labels."
                )

    def _check_predicted_values(self) -> None:
        """Refuse a value that only predictions hold, if it is more likely another numbering than a mistake."""
        has_all_names = len(self._names) > 1 and self._names.keys() >= self._total.voxels.keys()
        for value, overlap in self._overlaps.items():
            if not overlap.is_spurious or value in self._stated or value == self.background:
                continue
            names = cases_with(self._in_predictions, [value])
            if has_all_names or self._replaces(value, names):
                raise ValueError(
                    f"{self._predicted} holds the label {as_label(value)} (in {first_few(names)}), but "
                    f"{self._reference} has only {listed(sorted(self._total.voxels))}, so it cannot match. If the two "
                    f"number the same structures differently, give them the same values. {_LIST_THEM}"
                )

    def _replaces(self, value: int, names: tuple[str, ...]) -> bool:
        """Whether a value that only these cases' predictions hold stands for a label that they lack."""
        missed = set().union(*(self._in_references[name] for name in names))
        missed.difference_update(*(self._in_predictions[name] for name in names))
        if not missed:
            return False
        predicted_foreground = set().union(*self._in_predictions.values()) - {self.background}
        if value == BACKGROUND or predicted_foreground.isdisjoint(self._total.voxels):
            return True
        highest = highest_number(self._overlaps)
        if value > highest and any(value in group and group & missed for group in near_groups(self._overlaps)):
            return True
        if all(kind_of([value], highest) != kind_of([label], highest) for label in self._total.voxels if label):
            return True
        # In one case a model may well mistake a class for another, but not wherever that class occurs.
        voxels = self._overlaps[value].predicted
        of_its_size = [label for label in missed if voxels / 2 < self._total.voxels[label] < 2 * voxels]
        return len(names) > 1 and any(cases_with(self._in_references, [label]) == names for label in of_its_size)

    def _check_instances(self) -> None:
        """Refuse references that number objects, on which the two sides agree in all but the numbers."""
        foreground = self._total.voxels.keys() - {self.background}
        counts = [len(held - {self.background}) for held in self._in_references.values()]
        if self._scorer.labels is not None or foreground <= self._stated or median(counts) < FEWEST_INSTANCES:
            return
        if len(foreground) <= _FEW_CLASSES and min(counts) == len(foreground):
            return  # a poor model is likelier than as many objects in every case
        ground = self._overlaps[self.background]
        labelled = sum((self._overlaps[label] for label in self._overlaps if label != self.background), Overlap())
        in_both = labelled.reference - (ground.predicted - ground.shared)
        found_share = 2 * in_both / (labelled.predicted + labelled.reference)
        if found_share > _FOUND and labelled.shared < _LEAST_AGREEMENT * in_both:
            raise ValueError(
                f"{self._predicted} and {self._reference} agree on the foreground, with a Dice of {found_share:.2f}, "
                f"but give only {labelled.shared / in_both:.0%} of it the same value. So the values seem to number "
                f"objects (instances), or classes in two ways. Give each class one value on both sides. {_LIST_THEM}"
            )
