"""Write one compressed data set, with the name, axes and voxel size of its source."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from densefield.images.atomic import atomic_write
from densefield.images.formats.hdf5 import itk
from densefield.images.formats.hdf5.reading import ELEMENT_SIZE, Hdf5Header
from densefield.images.formats.hdf5.shield import shielded_file
from densefield.images.formats.pieces import Job, cubic_chunks, deflated_chunks, stored_pieces, stored_shape
from densefield.images.formats.stored import output_layout
from densefield.images.formats.voxel_types import portable_type
from densefield.images.image import Image, spacing_in_millimetres
from densefield.images.lazy import LazyImage, Window

_AXIS_TYPES = {"c": 1, "x": 2, "y": 2, "z": 2, "t": 8}  # ilastik's typeFlags
# At four bytes a voxel, these fill the megabyte that other programs' HDF5 keeps of decoded chunks.
_CHUNK_SIDES = {2: 512, 3: 64}


def write_hdf5(path: Path, image: LazyImage, job: Job) -> None:
    grid, header = image.grid, image.grid.header
    if isinstance(header, itk.ItkGrid):
        name, layout = itk.VOXELS, itk.itk_layout(grid, header)
    else:
        name, layout = (header if isinstance(header, Hdf5Header) else Hdf5Header()).dataset, output_layout(grid)
    chunk, dtype = cubic_chunks(grid, layout, _CHUNK_SIDES[grid.data.ndim - 1]), portable_type(grid.data.dtype)

    def create(file: Any) -> None:
        dataset = file.create_dataset(name, stored_shape(grid, layout), dtype, chunks=chunk, compression="gzip")
        if isinstance(header, itk.ItkGrid):
            itk.describe_for_itk(dataset, grid, header)
        else:
            _describe(dataset, grid, layout)

    with atomic_write(path, job.scratch) as temporary, shielded_file(temporary) as run:
        run(create)
        for box, values in stored_pieces(image, layout, chunk, job):
            run(partial(_add_chunks, name, deflated_chunks(box, values, chunk, dtype, padded=True)))


def _add_chunks(name: str, chunks: list[tuple[Window, bytes]], file: Any) -> None:
    dataset = file[name]
    for box, content in chunks:
        dataset.id.write_direct_chunk([side.start for side in box], content)


def _describe(dataset: Any, image: Image, layout: str) -> None:
    for dimension, letter in zip(dataset.dims, layout.lower(), strict=True):
        dimension.label = letter
    if "q" not in layout:
        tags = [
            {"key": key, "typeFlags": _AXIS_TYPES[key], "resolution": 0, "description": ""} for key in layout.lower()
        ]
        dataset.attrs["axistags"] = json.dumps({"axes": tags})
    if spacing := spacing_in_millimetres(image):
        # Fiji expects three sizes for a 2D image too.
        dataset.attrs[ELEMENT_SIZE] = [1.0, *(float(f"{step * 1000:.9g}") for step in spacing)][-3:]
