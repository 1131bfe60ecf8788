"""What a layout is asked, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from densefield.datasets.cases import Dataset
from densefield.datasets.folders import image_files


@dataclass(frozen=True)
class DatasetSource:
    """A file or a folder that a user gave, with what they said about it.

    Attributes:
        label_file: The name of the label map in each subject's folder, or its column in a table.
        subject: The column that gives each case's subject, or a pattern for the names, or "none".
        must_be_dataset: False for commands that also take a plain folder of images, as `predict` does.
        wants_labels: False for commands that need only the scans.
        pairs_by_name: False if each subject's files are known to be channels, and so are no cases of their own.
    """

    path: Path
    label_file: str | None = None
    subject: str | None = None
    must_be_dataset: bool = True
    wants_labels: bool = True
    pairs_by_name: bool = True

    @cached_property
    def loose_images(self) -> list[Path]:
        """The images that lie directly in the folder, if the user may have meant those and not a data set."""
        if self.must_be_dataset:
            return []
        return image_files(self.path)


@dataclass(frozen=True)
class Layout:
    """One way to lay out a data set. It goes by names and tables, and reads a few files only where those leave doubt.

    Attributes:
        description: Completes "A data set is ...", in the message for a path that no layout matches.
        matches: Tells whether the source has this layout. It may be a file or a folder.
        open: Lists the cases of a source that matches, in any order, with all their channels.
    """

    description: str
    matches: Callable[[DatasetSource], bool]
    open: Callable[[DatasetSource], Dataset]
