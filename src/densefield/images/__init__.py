"""Image files and their geometry."""

from densefield.images.atomic import atomic_write
from densefield.images.files import SUFFIXES, is_image, read_image, split_name, write_image
from densefield.images.image import Image
from densefield.images.labels import read_labels
from densefield.images.orientation import align, canonical

__all__ = [
    "SUFFIXES",
    "Image",
    "align",
    "atomic_write",
    "canonical",
    "is_image",
    "read_image",
    "read_labels",
    "split_name",
    "write_image",
]
