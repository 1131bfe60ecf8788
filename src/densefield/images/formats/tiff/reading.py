"""Read a TIFF's pixels as intensities, colours or labels."""

import warnings
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPageSeries, imread

from densefield.images.formats.stored import StoredArray, check_stored, read_stored
from densefield.images.formats.tiff.segments import stored_array
from densefield.images.formats.tiff.series import (
    arrange,
    find_series,
    full_size_series,
    name_axes,
    spatial_letters,
    states_no_axes,
)
from densefield.images.formats.tiff.spacing import read_resolution, read_spacing
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import check_size, decoding, lossy_labels
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_grid
from densefield.images.lazy import LazyImage, Window
from densefield.images.windows import sizes_of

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


_ROWS_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class TiffVoxels:
    """`axes` has tifffile's letter for each axis of `array`.

    Attributes:
        colours: (3, entries), if the samples are indices into it.
        has_alpha: whether the last sample is dropped.
        doubts_alpha: whether that sample may be a measurement.
        has_inks: whether four samples are CMYK.
    """

    path: Path
    array: StoredArray
    axes: str
    colours: np.ndarray | None
    has_alpha: bool
    doubts_alpha: bool
    has_inks: bool

    @property
    def samples(self) -> int:
        """How many each pixel has once it is read."""
        stored = self._size("S") - self.has_alpha
        return 3 if self.colours is not None or (self.has_inks and stored == 4) else stored

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.samples * self._size("C"), *map(self._size, spatial_letters(self.axes)))

    @property
    def dtype(self) -> np.dtype:
        is_bytes = self.colours is not None or self.array.dtype == np.bool_
        return np.dtype(np.uint8) if is_bytes else self.array.dtype.newbyteorder("=")

    @property
    def block(self) -> tuple[int, ...]:
        block = self.array.block
        return tuple(min(block[self.axes.index(one)], self._size(one)) for one in spatial_letters(self.axes))

    def read(self, window: Window) -> np.ndarray:
        sides = dict(zip(spatial_letters(self.axes), window, strict=True))
        box = tuple(sides.get(letter, slice(0, self._size(letter))) for letter in self.axes)
        if self.colours is not None:
            check_size((*sizes_of(box), 3), self.path)
        samples = arrange(read_stored(self.array, box, self.path), dict(zip(self.axes, sizes_of(box), strict=True)))
        samples = samples.astype(np.uint8) if samples.dtype == np.bool_ else samples
        if self.colours is not None:
            with decoding(self.path):
                samples = self.colours[:, samples[0]]
        if self.doubts_alpha and np.ptp(samples[-1]):
            warnings.warn(
                f"{self.path} marks its last channel as transparency, so that channel is dropped. If it is a "
                "measurement, give --axes YXC, or ZYXC for a stack.",
                stacklevel=2,
            )
        samples = samples[:-1] if self.has_alpha else samples
        if self.has_inks and len(samples) == 4:
            samples = _from_inks(samples)
        return np.require(samples.swapaxes(0, 1).reshape(-1, *samples.shape[2:]), self.dtype, ["C", "W"])

    def _size(self, letter: str) -> int:
        return self.array.shape[self.axes.index(letter)] if letter in self.axes else 1


def _from_inks(cmyk: np.ndarray) -> np.ndarray:
    """A few rows at a time: all at once, the floats would take several times the memory that was checked."""
    full, rgb = np.iinfo(cmyk.dtype).max, np.empty(cmyk[:3].shape, cmyk.dtype)
    for plane, top in product(np.ndindex(cmyk.shape[1:-2]), range(0, cmyk.shape[-2], _ROWS_AT_ONCE)):
        rows = (slice(None), *plane, slice(top, top + _ROWS_AT_ONCE))
        inks = cmyk[rows]
        rgb[rows] = np.rint((full - inks[:3]) * (1 - inks[3] / np.float32(full)))
    return rgb
