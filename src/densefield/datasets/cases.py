"""What a case and a data set are, whatever layout they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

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
        left_out: channels that were spare, and were not asked for.
        ignore_label: the value that the data set itself calls unlabelled.
        faults: what is wrong with the listing itself, such as two cases of one name.
        label_home: where label maps were looked for, for a message.
    """

    cases: tuple[Case, ...]
    channel_names: tuple[str, ...] = ()
    label_names: dict[int, str] = field(default_factory=dict)
    test_cases: tuple[Case, ...] = ()
    channel_files: ChannelFiles = "one"
    spare_channels: tuple[str, ...] = ()
    ignore_label: int | None = None
    faults: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    label_home: str = field(default="", compare=False)

    @property
    def every_case(self) -> tuple[Case, ...]:
        return (*self.cases, *self.test_cases)

    @property
    def files(self) -> list[Path]:
        return [path for case in self.every_case for path in case.files]


def background_of(label_names: Mapping[int, str]) -> int | None:
    """The label that is named so."""
    return next((value for value, name in label_names.items() if name.strip().lower() == "background"), None)
