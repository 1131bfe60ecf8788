"""NRRD files: .nrrd, or .nhdr beside its voxels. Their axes run fastest first, and any one may hold channels."""

from densefield.images.formats.nrrd.header import nrrd_sources
from densefield.images.formats.nrrd.reading import read_nrrd
from densefield.images.formats.nrrd.writing import nrrd_files, write_nrrd

__all__ = ["nrrd_files", "nrrd_sources", "read_nrrd", "write_nrrd"]
