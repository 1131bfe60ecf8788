"""What all pictures share: their colours, and how they reach the disk."""

from pathlib import Path

from matplotlib.figure import Figure

from densefield.images import atomic_write

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
ORANGE, SKY, GREEN, YELLOW, BLUE, VERMILION, PURPLE = PALETTE = (
    "#E69F00",
    "#56B4E9",
    "#009E73",
    "#F0E442",
    "#0072B2",
    "#D55E00",
    "#CC79A7",
)


def save_figure(path: Path, figure: Figure) -> None:
    """Write a figure whole or not at all, in the format that the suffix of `path` names."""
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=path.suffix.removeprefix(".") or "png", dpi=130)
