"""OME-Zarr images at full resolution, and plain Zarr arrays, in local folders."""

from densefield.images.formats.ome_zarr.reading import open_zarr
from densefield.images.formats.ome_zarr.writing import check_zarr, remove_zarr, write_ome_zarr

__all__ = ["check_zarr", "open_zarr", "remove_zarr", "write_ome_zarr"]
