"""The command itself, and the options that its subcommands share."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter

_COMMON = Group.create_ordered("Common options", sort_key=1)
_HEADINGS = 2  # the place of a command's own groups
_FILES = Group.create_ordered("Reading the files", sort_key=3)
_LARGE = Group.create_ordered("Large images", sort_key=3)
LARGE = Parameter(group=_LARGE)
HARDWARE = Parameter(group=Group.create_ordered("Hardware", sort_key=3))
COMMON = Parameter(group=_COMMON)
"""Lifts one field of a dataclass out of its heading."""

app = App(
    name="densefield",
    help="""Segment 2D and 3D images with a CNN and a fully connected CRF, trained together.

    Example: densefield demo

    Each command has its own --help.
    """,
    help_format="plaintext",  # Markdown's parser is slow to import
    default_parameter=Parameter(negative=(), consume_multiple=True),
    group_arguments=Group.create_ordered("Arguments", sort_key=0),
    group_parameters=_COMMON,
)

Device = Annotated[
    str | None, Parameter(help="Where to compute: cpu, cuda or cuda:N. By default a GPU, if there is one.")
]
Switch = Annotated[bool, Parameter(show_default=False)]
Overwrite = Annotated[Switch, Parameter(help="Replace densefield's earlier results in --out.")]
LabelFile = Annotated[
    str | None,
    Parameter(
        group=_FILES,
        help="The name of the label map, or its CSV column, if a case has several. "
        "For a mask for each structure, give a list or a pattern, such as liver,spleen or 'rib_*'.",
    ),
]
Subject = Annotated[
    str | None,
    Parameter(
        group=_FILES,
        help="How to tell whose scan a case is, so that no subject is in two splits. "
        "Give a CSV's column, a regular expression for the names, or 'none'. "
        "By default the table and names are searched.",
    ),
]
Channels = Annotated[
    list[str] | None,
    Parameter(
        group=_FILES,
        help="The names of the files or CSV columns to use as channels, in order. By default they are found for you.",
    ),
]
Axes = Annotated[
    str | None,
    Parameter(
        group=_FILES,
        help="The order of the axes in files that do not state it, such as CZYX or YXC, where C is the channels.",
    ),
]
VoxelSize = Annotated[
    list[float] | None,
    Parameter(
        group=_FILES, help="The size of a voxel in millimetres, slowest axis first (z y x), for files that state none."
    ),
]
Format = Annotated[
    str | None,
    Parameter(
        help="The results' format: zarr, hdf5, tiff, ome-tiff, nifti, seg.nrrd or any suffix. By default the input's."
    ),
]
Tile = Annotated[
    int | None,
    Parameter(group=_LARGE, help="Work in tiles of this many voxels a side. By default only if memory is short."),
]
Scheduler = Annotated[
    str | None,
    Parameter(group=_LARGE, help="Run the tiles on the Dask cluster at this address, such as tcp://node:8786."),
]
Split = Literal["train", "validation", "test", "all"] | None
Typed = Annotated[Collection[str], Parameter(parse=False)]
"""The names of the options on the command line, which `main` fills in."""


def heading(title: str) -> Parameter:
    """Spreads a dataclass's fields as options. A file or preset may switch one on, so each switch has a --no- form."""
    group = Group.create_ordered(title, sort_key=_HEADINGS)
    return Parameter(name="*", group=group, negative=None, negative_iterable=())


def only_typed(typed: Collection[str], *groups: object) -> dict[str, Any]:
    """The options that were typed, even with their default value: a file or a resumed run has defaults of its own."""
    options = {}
    for group in groups:
        for name, value in vars(group).items():
            if name in typed or f"no_{name}" in typed:
                options[name] = value
    return options


@contextmanager
def resumable(*, tell: bool = True) -> Iterator[None]:
    """On Ctrl-C, add a note on how to resume, which `main` prints."""
    try:
        yield
    except KeyboardInterrupt as stop:
        if tell:
            stop.add_note("Add --resume to go on from what was last saved.")
        raise
