"""What a case and a data set are, whatever layout they came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from densefield.images.label_codes import Label, as_code

Split = Literal["train", "validation", "test"]
ChannelFiles = Literal["one", "numbered", "named"]
"""A case's channels lie in one file, in NAME_0000, NAME_0001 and so on, or in files or columns with their names."""


@dataclass(frozen=True)
class Case:
    """A scan's image files in channel order and, if it has them, its label map and its brain mask.

    A file that the layout calls for is named here even if it is missing, so that its case alone fails.
    `subject` is a number that the cases of one subject share, and never text that could identify them.
    `axes` and `voxel_size` are what the user states for files that do not.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    mask: Path | None = None
    subject: str | None = None
    is_validation: bool = False
    axes: str | None = None
    voxel_size: tuple[float, ...] | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (*self.images, self.label, self.mask) if path]


@dataclass(frozen=True)
class Dataset:
    """The cases of a data set, and what else its file names tell. No image is read to make one.

    Attributes:
        cases: The training and validation cases.
        channel_names: Empty if the data set names no channels.
        label_names: Empty if the data set names no labels.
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
