"""The command itself, and the options that its subcommands share."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter

app = App(
    name="densefield",
    help="Segment 2D and 3D images with a CNN and a fully connected CRF, trained together.",
    default_parameter=Parameter(negative=(), consume_multiple=True),
)

Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Overwrite = Annotated[bool, Parameter(help="Replace earlier results in --out.")]
LabelFile = Annotated[
    str | None, Parameter(help="The name of the label map in each subject's folder, or its column in a CSV.")
]
Channels = Annotated[
    list[str] | None, Parameter(help="The names of the files or columns to use as channels, in order.")
]
Axes = Annotated[
    str | None, Parameter(help="The order of the axes of arrays that do not name theirs, such as CZYX or YXC.")
]
Format = Annotated[
    str | None, Parameter(help="Write zarr (OME-Zarr), hdf5, tiff, ome-tiff or nifti, and not the input's format.")
]
Tile = Annotated[
    int | None,
    Parameter(help="Work in tiles of this many voxels a side. By default only if memory is short."),
]
Scheduler = Annotated[
    str | None, Parameter(help="Run the tiles on the Dask cluster at this address, such as tcp://node:8786.")
]
Split = Literal["train", "validation", "test", "all"] | None
Typed = Annotated[Collection[str], Parameter(parse=False)]
"""The names of the options on the command line, which `main` fills in."""


def heading(title: str) -> Parameter:
    """Spreads a dataclass's fields as options. A file or preset may switch one on, so each switch has a --no- form."""
    return Parameter(name="*", group=Group.create_ordered(title), negative=None, negative_iterable=())


def only_typed(typed: Collection[str], *groups: object) -> dict[str, Any]:
    """What was typed, and not what differs from its default, since a file or a resumed run has defaults of its own."""
    options = {name: value for group in groups for name, value in vars(group).items()}
    return {name: value for name, value in options.items() if name in typed or f"no_{name}" in typed}
