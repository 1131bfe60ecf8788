"""Write NRRD files that state their grid, and nothing else about their source."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.formats import raw, slicer
from densefield.images.formats.nrrd.header import SPELLINGS
from densefield.images.formats.text_headers import as_text, data_path, data_reference, write_with_header
from densefield.images.formats.voxel_types import is_colour
from densefield.images.image import Image
from densefield.images.names import suffix_of
from densefield.images.stated_grid import LPS, StatedGrid, stated_grid, states_nothing, steps_and_origin


def write_nrrd(path: Path, image: Image) -> None:
    voxels, grid = raw.interleaved(image), stated_grid(image)
    is_segmentation = suffix_of(path) == ".seg.nrrd" or grid.is_segmentation
    keys = slicer.segment_keys(image) if is_segmentation else {}
    lines = [
        "NRRD0004",
        f"type: {SPELLINGS[voxels.dtype.str[1:]].split(',')[0]}",
        # Slicer needs three axes, even for one slice.
        *_grid_lines(image, replace(grid, space=grid.space or LPS) if keys else grid),
        "endian: little",
        "encoding: gzip",
        *(f"{key}:=" + value.replace("\\", "\\\\").replace("\n", "\\n") for key, value in keys.items()),
    ]
    content = zlib.compress(voxels.data, 1, wbits=zlib.MAX_WBITS | 16)
    _, *beside = nrrd_files(path)
    if beside:
        write_with_header(path, [*lines, f"data file: {data_reference(beside[0])}"], content, beside=beside[0])
    else:
        write_with_header(path, [*lines, ""], content)


def nrrd_files(path: Path) -> list[Path]:
    # Not .raw, which may belong to a .mhd of the same name.
    return [path, data_path(path, ".raw.gz")] if path.suffix.lower() == ".nhdr" else [path]


def _grid_lines(image: Image, grid: StatedGrid) -> list[str]:
    steps, origin = steps_and_origin(image, grid)
    has_channels = len(image.data) > 1
    sizes = [len(image.data)] * has_channels + [*image.data.shape[:0:-1], 1][: len(steps)]
    kinds = ["RGB-color" if is_colour(image) else "list"] * has_channels + ["domain"] * len(steps)
    lines = [f"dimension: {len(sizes)}", f"sizes: {as_text(np.array(sizes))}", f"kinds: {' '.join(kinds)}"]
    if states_nothing(image):
        return lines
    unit = "pixel" if image.spacing is None and isinstance(image.header, StatedGrid) else grid.unit
    directions = ["none"] * has_channels + [f"({as_text(step, ',')})" for step in steps]
    return [
        *lines,
        f"space: {grid.space or LPS}" if len(steps) == 3 else "space dimension: 2",
        f"space directions: {' '.join(directions)}",
        f"space origin: ({as_text(origin, ',')})",
        *["space units:" + f' "{unit}"' * len(steps)] * bool(unit),
    ]
