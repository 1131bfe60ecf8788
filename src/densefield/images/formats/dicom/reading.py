"""Check every header of a series, and only then decode its pixels."""

from pathlib import Path

import numpy as np

from densefield.images.formats.dicom.geometry import Grid, find_grid
from densefield.images.formats.dicom.headers import Frame
from densefield.images.formats.dicom.pixels import check_encoding, is_colour, read_frames, value_type
from densefield.images.formats.dicom.series import check_slices, find_series
from densefield.images.guards import check_size
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.stated_grid import DicomSlice, normal


def read_dicom(path: Path, *, as_labels: bool) -> Image:
    """Read a file, or the one series whose files lie directly in a folder. The result carries no tags."""
    headers = find_series(path)
    for header in headers:
        check_encoding(header, as_labels=as_labels)
    channel_names = RGB if is_colour(headers[0], as_labels=as_labels) else ()
    shape = (len(channel_names) or 1, sum(header.frame_count for header in headers), *headers[0].shape)
    dtype = np.result_type(*{value_type(header, as_labels=as_labels) for header in headers})
    check_size(shape, path, itemsize=dtype.itemsize)
    check_slices(headers, path)
    frames = [frame for header in headers for frame in header.frames]
    grid = find_grid(frames, path)

    data = np.empty(shape, dtype)
    depths = iter(grid.depths if grid else [0])
    for header in headers:
        read_frames(header, [data[:, next(depths)] for _ in header.frames], as_labels=as_labels)
    data = data[:, 0] if len(frames) == 1 else data
    if grid:
        alone = _slice_grid(grid, frames[0]) if len(frames) == 1 else None
        return Image(data, grid.spacing, "mm", grid.affine, alone, channel_names)
    spacing = frames[0].pixel_size
    return unoriented_image(
        data, UnorientedHeader(), spacing=spacing, unit="mm" if spacing else None, channel_names=channel_names
    )


def _slice_grid(grid: Grid, frame: Frame) -> DicomSlice:
    return DicomSlice("mm", slice_step=tuple(normal(grid.affine) * frame.thickness))
