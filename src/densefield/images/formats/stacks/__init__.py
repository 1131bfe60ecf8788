"""Folders of 2D TIFF, PNG or JPEG files that are the slices of one volume."""

from densefield.images.formats.stacks.finding import holds_slices
from densefield.images.formats.stacks.opening import open_stack
from densefield.images.formats.stacks.reading import read_stack

__all__ = ["holds_slices", "open_stack", "read_stack"]
