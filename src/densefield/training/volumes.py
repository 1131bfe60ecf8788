"""Preprocesses a run's cases into the volumes that patches are cut from, and checks what that leaves of the labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from densefield.checking.coverage import best_labelled
from densefield.checking.findings import CaseLoader
from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.cases import Case
from densefield.datasets.loading import naming_case
from densefield.images.guards import require_memory
from densefield.images.label_codes import as_label
from densefield.images.mask_files import undrawn_labels
from densefield.outputs.progress import TrainingDisplay, counted
from densefield.preprocessing.resampling import resample_classes, resample_sparse_classes
from densefield.training.cases import warn_user
from densefield.training.checkpoint import TrainingState
from densefield.training.patches import IGNORED, Volume
from densefield.training.planning import resampled_shapes

_COUNTED_AT_ONCE = 2**20  # bincount widens what it counts to eight bytes
_SHRINKING_ADVICE = "Check the spacings in the headers, or pass a coarser --spacing or a smaller --resize."


@dataclass(frozen=True)
class Volumes:
    """A run's preprocessed cases. With no validation cases, the training ones serve as both."""

    training: Sequence[Volume]
    validation: Sequence[Volume]
    class_voxels: list[int]  # in the training cases
    unlabelled: Sequence[Volume] = ()


@dataclass(frozen=True)
class _PartlyDrawn(Sequence[Volume]):
    """Volumes that may be on disk, with the classes that each has no mask of."""

    volumes: Sequence[Volume]
    undrawn: Sequence[tuple[int, ...]]

    def __len__(self) -> int:
        return len(self.volumes)

    def __getitem__(self, index: Any) -> Any:
        return replace(self.volumes[index], undrawn=self.undrawn[index])


class Tally(NamedTuple):
    """What preprocessing left of one case's labels."""

    class_voxels: np.ndarray
    loses_foreground: bool  # to the crop


class Preparation:
    """The work of preprocessing a run's cases. `in_memory` does it all, and `Cache.prepare` may use the disk.

    Args:
        cases: The training and validation cases. Validation uses only its best labelled ones.
        fingerprints: Theirs, in the same order.
    """

    def __init__(
        self,
        run: TrainingState,
        cases: Sequence[Case],
        fingerprints: Sequence[Fingerprint],
        loader: CaseLoader,
        display: TrainingDisplay,
    ) -> None:
        self.run = run
        self._validation_names = set(run.validation_cases)
        held_out = [case for case in fingerprints if case.name in self._validation_names]
        unused = self._validation_names - {case.name for case in best_labelled(held_out)}
        self.cases = [case for case in cases if case.name not in unused]
        self.fingerprints = [case for case in fingerprints if case.name not in unused]
        self.display = display
        self._loader = loader
        unlabelled = {case.name for case in fingerprints if case.labelling == "none"}
        others = self._validation_names | unlabelled
        self.training_cases = [case for case in self.cases if case.name not in others]
        self.validation_cases = [case for case in self.cases if case.name in self._validation_names]
        self.unlabelled_cases = [case for case in self.cases if case.name in unlabelled]
        self.sizes = self._checked_sizes()

    def in_memory(self) -> Volumes:
        advice = self._loader.reword(f"Pass --cache disk. {_SHRINKING_ADVICE}")
        require_memory([[sum(self.sizes)]], 1, "The data set", advice)
        volumes = {}
        tallies = []
        for case in counted(self.cases, "Preparing cases", show=self.display.show):
            volumes[case.name], tally = self.prepare(case)
            tallies.append(tally)
        return self.finish(lambda cases: [volumes[case.name] for case in cases], tallies)

    def prepare(self, case: Case) -> tuple[Volume, Tally]:
        """Load one case, and bring it to the model's grid, intensities and class indices."""
        preprocessing = self.run.description.preprocessing
        label_values = self.run.description.label_values
        loaded = self._loader.load(case).for_model(slices=preprocessing.slices)
        ignored_code = self.run.settings.ignored_code
        loaded = loaded.as_labelled(self.run.settings.labelled, ignored_code)
        image = loaded.image
        if loaded.mask is not None:
            image = replace(image, data=image.data * loaded.mask)
        with naming_case(case.name):
            intensities = preprocessing(preprocessing.channels_of(image), image.spacing)

        whole = np.full(image.data.shape[1:], IGNORED, np.uint8)
        if loaded.labels is not None:
            labels = loaded.labels.data[0]
            if loaded.mask is not None:
                labels = np.where(loaded.mask, labels, np.int64(label_values[0]))
            whole = _class_indices(labels, label_values, ignored_code)
        cropped = np.ascontiguousarray(whole[preprocessing.window(whole.shape)])
        loses_foreground = _count_foreground(cropped) < _count_foreground(whole)
        if (cropped == IGNORED).any():
            classes = resample_sparse_classes(cropped, len(label_values), intensities.shape[1:], IGNORED)
        else:
            classes = resample_classes(cropped, len(label_values), intensities.shape[1:])
        tally = Tally(_count_classes(classes, len(label_values)), loses_foreground)
        return Volume.of(intensities, classes), tally

    def finish(self, volumes_of: Callable[[Sequence[Case]], Sequence[Volume]], tallies: Sequence[Tally]) -> Volumes:
        """Check the prepared cases as a whole. There is a tally for each of `cases`, in their order."""
        class_voxels = self._training_voxels(tallies)
        self._warn_of_unused_ignore_label()
        self._warn_of_cropped_foreground(tallies)
        training = self._with_undrawn(volumes_of(self.training_cases), self.training_cases)
        validation = self._with_undrawn(volumes_of(self.validation_cases), self.validation_cases)
        if validation:
            self.display.note(f"Training on {len(training)} cases and validating on {len(validation)}.")
        else:
            self.display.note("No case is kept for validation, so the scores below are on training cases and flatter.")
            validation = training
        return Volumes(training, validation, class_voxels, volumes_of(self.unlabelled_cases))

    def _with_undrawn(self, volumes: Sequence[Volume], cases: Sequence[Case]) -> Sequence[Volume]:
        values = self.run.description.label_values
        undrawn = []
        for case in cases:
            undrawn.append(tuple(values.index(label) for label in undrawn_labels(case.structures) if label in values))
        if any(undrawn):
            return _PartlyDrawn(volumes, undrawn)
        return volumes

    def _checked_sizes(self) -> list[int]:
        """The bytes of each case once prepared. One that would not fit in memory is refused."""
        preprocessing = self.run.description.preprocessing
        shapes = resampled_shapes(self.fingerprints, preprocessing)
        advice = self._loader.reword(_SHRINKING_ADVICE)
        sizes = []
        for case, shape in zip(self.fingerprints, shapes, strict=True):
            size = Volume.bytes_for(shape, len(preprocessing.normalization), len(case.structures))
            subject = f"Case {case.name}"
            if preprocessing.spacing:
                subject = f"At a spacing of {preprocessing.spacing}, case {case.name}"
            require_memory([[size]], 1, self._loader.reword(subject), advice)
            sizes.append(size)
        return sizes

    def _training_voxels(self, tallies: Sequence[Tally]) -> list[int]:
        """The voxels of each class in the training cases. A class that has none left is refused."""
        label_values = self.run.description.label_values
        class_voxels = np.zeros(len(label_values), np.int64)
        for case, tally in zip(self.cases, tallies, strict=True):
            if case.name not in self._validation_names:
                class_voxels += tally.class_voxels
        for value, count in zip(label_values, class_voxels, strict=True):
            if count == 0:
                message = (
                    f"After cropping and resampling, no training voxel is left of label {as_label(value)}. "
                    "Pass a finer --spacing, or a larger --resize or --crop."
                )
                raise ValueError(self._loader.reword(message))
        return class_voxels.tolist()

    def _warn_of_unused_ignore_label(self) -> None:
        ignore_label = self.run.settings.ignore_label
        if ignore_label is None or self.run.settings.labelled == "all":
            return
        for case in self.fingerprints:
            labelled_voxels = sum(structure.voxels for structure in case.structures.values())
            if labelled_voxels < math.prod(case.shape):
                return
        warn_user(f"no label map holds the ignore label {ignore_label}.")

    def _warn_of_cropped_foreground(self, tallies: Sequence[Tally]) -> None:
        names = [case.name for case, tally in zip(self.cases, tallies, strict=True) if tally.loses_foreground]
        if not names:
            return
        message = (
            f"the central crop of {self.run.description.preprocessing.crop} cuts off foreground in {len(names)} "
            f"case(s), among them {', '.join(names[:5])}. The model will call everything beyond it background: "
            "pass a larger --crop."
        )
        warn_user(self._loader.reword(message))


def _class_indices(labels: np.ndarray, label_values: Sequence[int], ignored_code: int | None) -> np.ndarray:
    """Replace each label value by its place in `label_values`, and the ignore label by `IGNORED`."""
    index_of = {value: index for index, value in enumerate(label_values)}
    if ignored_code is not None:
        index_of[ignored_code] = IGNORED
    sorted_values = sorted(index_of)
    indices = np.array([index_of[value] for value in sorted_values], np.uint8)
    return indices[np.searchsorted(sorted_values, labels)]


def _count_foreground(classes: np.ndarray) -> int:
    return int(np.count_nonzero((classes != 0) & (classes != IGNORED)))


def _count_classes(classes: np.ndarray, class_count: int) -> np.ndarray:
    counts = np.zeros(IGNORED + 1, np.int64)
    for part in np.array_split(classes.ravel(), classes.size // _COUNTED_AT_ONCE + 1):
        counts += np.bincount(part, minlength=len(counts))
    return counts[:class_count]
