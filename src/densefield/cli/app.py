"""The command itself, and the options that its subcommands share."""

from typing import Annotated

from cyclopts import App, Parameter

app = App(
    name="densefield",
    help="Segment 2D and 3D images with a CNN and a fully connected CRF, trained together.",
    default_parameter=Parameter(negative=(), consume_multiple=True),
)

Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Overwrite = Annotated[bool, Parameter(help="Replace earlier results in --out.")]
