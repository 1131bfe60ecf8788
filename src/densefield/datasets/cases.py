"""What a case and a data set are, whatever layout they came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from densefield.images.label_codes import Label, as_code
from densefield.images.labels import MOST_LABELS
from densefield.images.mask_files import MaskFile, MaskFiles

Split = Literal["train", "validation", "test"]
ChannelFiles = Literal["one", "numbered", "named"]
"""A case's channels lie in one file, in NAME_0000, NAME_0001 and so on, or in files or columns with their names."""


@dataclass(frozen=True)
class Case:
    """A scan's image files in channel order and, if it has them, its label map and its brain mask.

    A file that the layout calls for is named here even if it is missing, so that its case alone fails.
    `subject` is a number that the cases of one subject share, and never text that could identify them.
    `axes` and `voxel_size` are what the user states for files that do not.
    If the label map is a mask for each structure, `structures` has them all, and `label` is the first that exists.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    mask: Path | None = None
    subject: str | None = None
    is_validation: bool = False
    axes: str | None = None
    voxel_size: tuple[float, ...] | None = None
    structures: MaskFiles = ()

    @property
    def files(self) -> list[Path]:
        labels = [self.label]
        if self.label and self.structures:
            labels = [structure.path for structure in self.structures]
        return [path for path in (*self.images, *labels, self.mask) if path]

    def with_structures(self, structures: MaskFiles) -> "Case":
        paths = [structure.path for structure in structures if structure.path]
        if not paths:
            return self
        return replace(self, label=paths[0], structures=structures)


@dataclass(frozen=True)
class Dataset:
    """The cases of a data set, and what else its file names tell. Images are read only where names leave doubt.

    Attributes:
        cases: The training and validation cases.
        channel_names: Empty if the data set names no channels.
        label_names: Empty if the data set names no labels.
        regions: The name of each region, by its code, if the labels are to be learned and scored as regions.
        structure: What the label maps are named after, if the user chose them among others.
        spare_channels: Those of `channel_names` that are used only if they are asked for.
        ignore_label: The value that the data set itself calls unlabelled.
        faults: What is wrong with the listing itself, such as two cases of one name.
        split_faults: What is unclear about the splits. These stop only a new run.
        doubts: What may be wrong with the listing. These become warnings.
        left_out: The spare channels that were dropped. None if the channels were chosen by name.
        classes: Every label value, if the layout fixes them.
        set_aside: Files that the layout knows of, even if no case uses them. No result may replace them.
        folder: The folder in which every image is expected to belong to a case.
        label_home: Where the label maps were looked for, as a phrase for messages.
        takes_label_file: Whether --label-file chooses among its files, though they are no named channels.
        reading: Which file or column was taken for what, as a phrase for messages.
    """

    cases: tuple[Case, ...]
    channel_names: tuple[str, ...] = ()
    label_names: dict[int, str] = field(default_factory=dict)
    test_cases: tuple[Case, ...] = ()
    channel_files: ChannelFiles = "one"
    spare_channels: tuple[str, ...] = ()
    ignore_label: int | None = None
    faults: tuple[str, ...] = ()
    split_faults: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    left_out: tuple[str, ...] | None = ()
    classes: tuple[int, ...] | None = None
    regions: dict[int, str] = field(default_factory=dict)
    structure: str = field(default="", compare=False)
    takes_label_file: bool = field(default=False, compare=False)
    set_aside: tuple[Path, ...] = field(default=(), compare=False)
    folder: Path | None = field(default=None, compare=False)
    label_home: str = field(default="", compare=False)
    reading: str = field(default="", compare=False)

    @property
    def every_case(self) -> tuple[Case, ...]:
        return (*self.cases, *self.test_cases)

    @property
    def by_split(self) -> list[tuple[Split, Case]]:
        """Every case with its split, in the order of `every_case`."""
        pairs: list[tuple[Split, Case]] = []
        for case in self.cases:
            split: Split = "validation" if case.is_validation else "train"
            pairs.append((split, case))
        for case in self.test_cases:
            pairs.append(("test", case))
        return pairs

    @property
    def files(self) -> list[Path]:
        return [path for case in self.every_case for path in case.files]

    @property
    def names(self) -> dict[int, str]:
        """Of the labels and the regions."""
        return self.label_names | self.regions

    @property
    def has_pairs(self) -> bool:
        return any(case.images and case.label for case in self.every_case)

    @property
    def structures(self) -> dict[Path, MaskFiles]:
        """The masks of each case that has one for each structure, by its `label`."""
        return {case.label: case.structures for case in self.every_case if case.label and case.structures}

    def numbered_as(self, label_names: Mapping[int, str]) -> "Dataset":
        """Give structures that are files the labels that a model has for their names, if it has any of them."""
        known = {name.casefold(): label for label, name in label_names.items() if 0 < label <= MOST_LABELS}
        if self.structure.casefold() in known and len(known) > 1:
            alone = self.with_each(lambda case: case.with_structures((MaskFile(self.structure, case.label),)))
            return replace(alone, structure="", label_names={1: self.structure}).numbered_as(label_names)
        own = [name for label, name in self.label_names.items() if label]
        if not self.structures or known.keys().isdisjoint(name.casefold() for name in own):
            return self
        names = [label_names.get(label, str(label)) for label in range(1, max(known.values()) + 1)]
        names += [name for name in own if name.casefold() not in known]

        def renumbered(case: Case) -> Case:
            paths = {structure.name.casefold(): structure.path for structure in case.structures}
            if not paths:
                return case
            return replace(case, structures=tuple(MaskFile(name, paths.get(name.casefold())) for name in names))

        return replace(self.with_each(renumbered), label_names=dict(enumerate(["background", *names])))

    def ignored(self, given: Label | None) -> int | None:
        """Return the code of the label to ignore: the user's if one is given, or else the data set's own."""
        if given is None:
            return self.ignore_label
        return as_code(given)

    def with_each(self, change: Callable[[Case], Case]) -> "Dataset":
        """Return a copy with `change` applied to every case, the test cases too."""
        cases = tuple(change(case) for case in self.cases)
        test_cases = tuple(change(case) for case in self.test_cases)
        return replace(self, cases=cases, test_cases=test_cases)


def background_of(label_names: Mapping[int, str]) -> int | None:
    """Return the value of the label that is named "background", if there is one."""
    for value, name in label_names.items():
        if name.strip().lower() == "background":
            return value
    return None
