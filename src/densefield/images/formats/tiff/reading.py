"""Read a TIFF's pixels as intensities, colours or labels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPageSeries, imread

from densefield.images.formats.stored import StoredArray, check_stored
from densefield.images.formats.tiff.axes import name_axes, states_no_axes
from densefield.images.formats.tiff.pages import find_series, full_size_series
from densefield.images.formats.tiff.segments import stored_array
from densefield.images.formats.tiff.spacing import read_resolution, read_spacing
from densefield.images.formats.tiff.voxels import TiffVoxels
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import check_size, decoding, lossy_labels
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_grid
from densefield.images.lazy import LazyImage, Window

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_READABLE = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MASK)
_PICTURE_TYPES = ("uint8", "uint16")


def is_tiff(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff_volume(path: Path) -> bool:
    """Tell from the tags whether this is a TIFF of several slices."""
    if not (path.is_file() and is_tiff(path)):
        return False
    try:
        with decoding(path), TiffFile(path) as tiff:
            found = full_size_series(tiff)
            sizes = dict(zip(found[0].axes, found[0].shape, strict=True))
            # tifffile stores three or four slices as the planes of a colour image.
            are_planes_slices = found[0].axes == "SYX" and states_no_axes(tiff)
    except ValueError:  # reading it will name the damage
        return False
    return len(found) > 1 or are_planes_slices or any(size > 1 for axis, size in sizes.items() if axis not in "CSYX")


def unnamed_shape(path: Path) -> tuple[int, ...]:
    """The shape of the array, if tifffile wrote this file from one whose axes were not named. Otherwise ()."""
    if not (path.is_file() and is_tiff(path)):
        return ()
    with decoding(path), TiffFile(path) as tiff:
        return tiff.series[0].shape if states_no_axes(tiff) and len(tiff.series) == 1 else ()


def read_unnamed(path: Path) -> np.ndarray:
    """Such a file's array, as it was written."""
    with decoding(path), TiffFile(path) as tiff:
        series = tiff.series[0]
    check_size(series.shape, path, itemsize=series.dtype.itemsize)
    with decoding(path):
        return imread(path)


def read_tiff(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    """Read the one image in a TIFF. With `as_labels`, a palette's indices are not looked up."""
    with _open(path) as tiff:
        found, sizes = _find_image(tiff, path, as_labels=as_labels, axes=axes, whole=True)
        array = _WholeSeries(found, tuple(sizes.values()), found[0].dtype)
        return _image(tiff, found[0].keyframe, array, sizes, path, as_labels=as_labels).read()


def open_tiff(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage | None:
    """None for a variant that can only be read whole."""
    with _open(path) as tiff:
        found, sizes = _find_image(tiff, path, as_labels=as_labels, axes=axes, whole=False)
        with decoding(path):
            array = stored_array(tiff, found, tuple(sizes.values()), path)
        if array is None:
            return None
        check_stored(array, path)
        return _image(tiff, found[0].keyframe, array, sizes, path, as_labels=as_labels)


@dataclass(frozen=True)
class _WholeSeries:
    """Decoded by tifffile, which knows every variant and uses several threads. Only good while the file is open."""

    found: list[TiffPageSeries]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def block(self) -> tuple[int, ...]:
        return self.shape

    def read(self, box: Window) -> np.ndarray:
        parts = [series.asarray() for series in self.found]
        return (parts[0] if len(parts) == 1 else np.stack(parts)).reshape(self.shape)[box]


def _open(path: Path) -> TiffFile:
    with decoding(path):
        return TiffFile(path)


def _find_image(
    tiff: TiffFile, path: Path, *, as_labels: bool, axes: str | None, whole: bool
) -> tuple[list[TiffPageSeries], dict[str, int]]:
    found = find_series(tiff, path, whole=whole)
    _check_encoding(found[0].keyframe, path, as_labels=as_labels)
    return found, name_axes(tiff, found, path, as_labels=as_labels, axes=axes)


def _image(
    tiff: TiffFile, page: TiffPage, array: StoredArray, sizes: dict[str, int], path: Path, *, as_labels: bool
) -> LazyImage:
    has_palette = page.photometric == PHOTOMETRIC.PALETTE
    # In microscopy a palette is a look-up table for display, over measured intensities.
    is_indexed = has_palette and not (as_labels or tiff.is_imagej or tiff.is_ome)
    spacing, unit = read_spacing(tiff, page, "".join(sizes), path)
    with decoding(path):
        colours = _palette(page) if is_indexed else None
        palette = _palette(page).T.tolist() if as_labels and has_palette else []
        orientation, resolution = page.tags.valueof("Orientation"), read_resolution(page)
    # tifffile marks the last of any four samples as alpha.
    is_guess = states_no_axes(tiff)
    has_alpha = not is_indexed and _marks_alpha(page, sizes) and (not is_guess or array.dtype.name in _PICTURE_TYPES)
    voxels = TiffVoxels(
        path,
        array,
        "".join(sizes),
        colours,
        has_alpha=has_alpha,
        doubts_alpha=has_alpha and is_guess and array.dtype.name == "uint16",
        has_inks=page.photometric == PHOTOMETRIC.SEPARATED,
    )
    is_colour = is_indexed or page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
    order = "".join(letter for letter in sizes if letter in "ZYX")
    grid = unoriented_grid(
        voxels.shape,
        voxels.dtype,
        UnorientedHeader(
            tiff_orientation=int(orientation) if orientation in range(1, 9) else 1,
            tiff_order="" if "ZYX".endswith(order) else order,
            tiff_resolution=resolution,
        ),
        spacing=spacing,
        unit=unit,
        channel_names=RGB if is_colour and voxels.samples == voxels.shape[0] == 3 else (),
    )
    return LazyImage(replace(grid, palette={value: tuple(colour) for value, colour in enumerate(palette)}), voxels)


def _check_encoding(page: TiffPage, path: Path, *, as_labels: bool) -> None:
    if as_labels and page.compression in _JPEG:
        raise lossy_labels(path, "JPEG")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise ValueError(
            f"{path} is compressed as {getattr(page.compression, 'name', page.compression)}, which cannot be decoded. "
            "Export it again with LZW, Deflate or no compression."
        )
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise ValueError(
            f"{path} holds {page.dtype or f'{page.bitspersample}-bit'} voxels, but real numbers of a usual size were "
            "expected. Save it as integers or floats, or save its magnitude."
        )
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED and page.dtype.kind == "u" and page.samplesperpixel >= 4
    is_decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG
    if not (page.photometric in _READABLE or is_cmyk or is_decoded_to_rgb):
        raise ValueError(
            f"{path} stores its colours as {getattr(page.photometric, 'name', page.photometric)}, "
            "but grey, RGB, CMYK or a palette was expected. Export it again as RGB."
        )


def _palette(page: TiffPage) -> np.ndarray:
    """(3, entries) of uint8."""
    colours = page.colormap
    if colours is None:
        raise ValueError("its palette is missing")
    return palette_bytes(colours)


def _marks_alpha(page: TiffPage, sizes: dict[str, int]) -> bool:
    extras = page.extrasamples
    return len(extras) == 1 and extras[0] != EXTRASAMPLE.UNSPECIFIED and sizes.get("S") == page.samplesperpixel
