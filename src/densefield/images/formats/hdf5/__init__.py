"""HDF5 files: one data set as the image, with the axes and voxel size that ilastik, Fiji or ITK attach to it."""

from densefield.images.formats.hdf5.reading import open_hdf5
from densefield.images.formats.hdf5.writing import write_hdf5

__all__ = ["open_hdf5", "write_hdf5"]
