"""Voxels together with their place in the world."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

RGB = ("red", "green", "blue")
GREY = ("grey",)

Colour = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Image:
    """A 2D or 3D image with any number of channels.

    Attributes:
        data: `(C, *S)`, where `S` is slowest-first: `(z, y, x)` or `(y, x)`.
        spacing: the size of a voxel along each axis of `S`, or None if unknown.
        unit: the unit of `spacing` and `affine`, or None if the file states none.
        affine: `(4, len(S) + 1)`; maps a homogeneous index in `S` to RAS+ world coordinates.
        header: the source file's own description of its grid. Only that format's writer reads it.
        channel_names: as read: `RGB` for colour, `GREY` for a grey photo, and otherwise empty.
        label_names: the name of each value of a label map, where its file gives one.
        palette: likewise, the colour in which each value is shown, from 0 to 255.
    """

    data: np.ndarray = field(repr=False)
    spacing: tuple[float, ...] | None
    unit: str | None
    affine: np.ndarray
    header: object = field(default=None, repr=False)
    channel_names: tuple[str, ...] = ()
    label_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    palette: Mapping[int, Colour] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        axes = self.data.ndim - 1
        if axes not in (2, 3) or self.affine.shape != (4, axes + 1):
            raise ValueError(
                f"data of shape {self.data.shape} does not go with an affine of shape {self.affine.shape}. "
                "Expected (C, z, y, x) with (4, 4), or (C, y, x) with (4, 3); "
                "data[None] adds a channel axis."
            )
        if self.spacing is not None and len(self.spacing) != axes:
            raise ValueError(f"spacing is {self.spacing}, but a {axes}D image needs one number per axis.")

    def picture(self, index: int) -> "Image":
        """One slice of a volume as a 2D image, in the plane of the first."""
        return replace(
            self, data=self.data[:, index], spacing=self.spacing and self.spacing[1:], affine=self.affine[:, 1:]
        )

    def on_grid_of(self, other: "Image") -> "Image":
        """These voxels and what they mean, with the geometry and header of `other`."""
        return replace(self, spacing=other.spacing, unit=other.unit, affine=other.affine, header=other.header)
