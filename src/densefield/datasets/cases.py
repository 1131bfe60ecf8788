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
    """Image files in channel order and, if the case has them, a label map and a brain mask.

    A file that the layout calls for is named here even if it is missing, so that its case alone fails.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    mask: Path | None = None
    subject: str | None = None
    is_validation: bool = False
    axes: str | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (*self.images, self.label, self.mask) if path]


@dataclass(frozen=True)
class Dataset:
    """What a layout holds, known from names alone. The names are empty where the data set gives none.

    Attributes:
        cases: for training and validation.
        spare_channels: those of `channel_names` that are used only if they are asked for.
        ignore_label: the value that the data set itself calls unlabelled.
        classes: every label value, where the layout fixes them.
        faults: what is wrong with the listing itself, such as two cases of one name.
        doubts: what may be wrong with it.
        left_out: the spare channels, once they were not asked for. None if the channels were chosen by name.
        set_aside: files that the layout knows of, though no case may use them.
        folder: the one in which every image is expected to belong to a case.
        label_home, reading: where label maps were looked for, and what was taken from where, for messages.
    """

    cases: tuple[Case, ...]
    channel_names: tuple[str, ...] = ()
    label_names: dict[int, str] = field(default_factory=dict)
    test_cases: tuple[Case, ...] = ()
    channel_files: ChannelFiles = "one"
    spare_channels: tuple[str, ...] = ()
    ignore_label: int | None = None
    faults: tuple[str, ...] = ()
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
        training: list[tuple[Split, Case]] = [("validation" if c.is_validation else "train", c) for c in self.cases]
        return training + [("test", case) for case in self.test_cases]

    @property
    def files(self) -> list[Path]:
        return [path for case in self.every_case for path in case.files]

    def ignored(self, given: Label | None) -> int | None:
        """The code of the label that the user says to ignore, or else of the one that the data set does."""
        return self.ignore_label if given is None else as_code(given)

    def with_each(self, change: Callable[[Case], Case]) -> "Dataset":
        return replace(self, cases=tuple(map(change, self.cases)), test_cases=tuple(map(change, self.test_cases)))


def background_of(label_names: Mapping[int, str]) -> int | None:
    """The label that is named so."""
    return next((value for value, name in label_names.items() if name.strip().lower() == "background"), None)
