"""The command itself, and the options that its subcommands share."""

from collections.abc import Collection
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

app = App(
    name="densefield",
    help="Segment 2D and 3D images with a CNN and a fully connected CRF, trained together.",
    default_parameter=Parameter(negative=(), consume_multiple=True),
)

Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Overwrite = Annotated[bool, Parameter(help="Replace earlier results in --out.")]
Typed = Annotated[Collection[str], Parameter(parse=False)]
"""The names of the options on the command line, which `main` fills in."""


def heading(title: str) -> Parameter:
    """Spreads a dataclass's fields as options. A file or preset may switch one on, so each switch has a --no- form."""
    return Parameter(name="*", group=Group.create_ordered(title), negative=None, negative_iterable=())


def only_typed(typed: Collection[str], *groups: object) -> dict[str, Any]:
    """What was typed, and not what differs from its default, since a file or a resumed run has defaults of its own."""
    options = {name: value for group in groups for name, value in vars(group).items()}
    return {name: value for name, value in options.items() if name in typed or f"no_{name}" in typed}
