"""Image files and their geometry."""

from densefield.images.atomic import atomic_write
from densefield.images.files import output_suffix, read_image, write_image
from densefield.images.image import GREY, RGB, Image
from densefield.images.labels import read_labels
from densefield.images.names import SUFFIXES, is_image, split_name, without_extras
from densefield.images.orientation import align, canonical, for_model

__all__ = [
    "GREY",
    "RGB",
    "SUFFIXES",
    "Image",
    "align",
    "atomic_write",
    "canonical",
    "for_model",
    "is_image",
    "output_suffix",
    "read_image",
    "read_labels",
    "split_name",
    "without_extras",
    "write_image",
]
