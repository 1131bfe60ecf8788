"""Read a TIFF's pixels as intensities, colours or labels: look up a palette, drop alpha, and mix inks.

Grey values stay as stored, even where white is zero. As in ImageJ, the Orientation tag is not applied.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPageSeries, imread

from densefield.images.embedded import KEY, with_embedded
from densefield.images.formats.stored import StoredArray, check_stored, read_stored
from densefield.images.formats.tiff.intensities import Calibration, read_calibration
from densefield.images.formats.tiff.segments import stored_array
from densefield.images.formats.tiff.series import (
    SLICE_AXES,
    find_series,
    full_size_series,
    name_axes,
    states_no_axes,
)
from densefield.images.formats.tiff.spacing import read_description, read_resolution, read_side_spacing, read_spacing
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import check_size, decoding, lossy_labels
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_grid
from densefield.images.lazy import LazyImage, Window
from densefield.images.windows import sizes_of

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_READABLE = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MASK)
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
_PICTURE_TYPES = ("uint8", "uint16")
_ROWS_AT_ONCE = 32


def read_tiff(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    """Read the one image in a TIFF. With `as_labels`, a palette's indices are not looked up."""
    with _open_file(path) as tiff:
        all_series, sizes = _find_image(tiff, path, as_labels=as_labels, axes=axes, whole=True)
        array = _WholeSeries(all_series, tuple(sizes.values()), all_series[0].dtype)
        return _lazy_image(tiff, all_series[0].keyframe, array, sizes, path, as_labels=as_labels).read()


def open_tiff(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage | None:
    """Open the image to be read in parts, or return None for a variant of TIFF that can only be read whole."""
    with _open_file(path) as tiff:
        all_series, sizes = _find_image(tiff, path, as_labels=as_labels, axes=axes, whole=False)
        with decoding(path):
            array = stored_array(tiff, all_series, tuple(sizes.values()), path)
        if array is None:
            return None
        check_stored(array, path)
        return _lazy_image(tiff, all_series[0].keyframe, array, sizes, path, as_labels=as_labels)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff_volume(path: Path) -> bool:
    """Tell from the tags whether this is a TIFF of several slices."""
    if not (path.is_file() and is_tiff(path)):
        return False
    try:
        with decoding(path), TiffFile(path) as tiff:
            all_series = full_size_series(tiff)
            first = all_series[0]
            sizes = dict(zip(first.axes, first.shape, strict=True))
            # tifffile stores three or four slices as the planes of a colour image.
            planes_are_slices = first.axes == "SYX" and states_no_axes(tiff)
    except ValueError:  # reading it will name the damage
        return False
    has_slice_axis = any(size > 1 for letter, size in sizes.items() if letter not in "CSYX")
    return len(all_series) > 1 or planes_are_slices or has_slice_axis


def unnamed_shape(path: Path) -> tuple[int, ...]:
    """Return the array's shape if tifffile wrote this file from one whose axes were not named, and otherwise ()."""
    if not (path.is_file() and is_tiff(path)):
        return ()
    with decoding(path), TiffFile(path) as tiff:
        if states_no_axes(tiff) and len(tiff.series) == 1:
            return tiff.series[0].shape
    return ()


def read_unnamed(path: Path) -> np.ndarray:
    """Read the array of a file that has an `unnamed_shape`, just as it was written."""
    with decoding(path), TiffFile(path) as tiff:
        series = tiff.series[0]
    check_size(series.shape, path, itemsize=series.dtype.itemsize)
    with decoding(path):
        return imread(path)


def _open_file(path: Path) -> TiffFile:
    with decoding(path):
        return TiffFile(path)


def _find_image(
    tiff: TiffFile, path: Path, *, as_labels: bool, axes: str | None, whole: bool
) -> tuple[list[TiffPageSeries], dict[str, int]]:
    """Return the image's series, and the size of each of its axes."""
    all_series = find_series(tiff, path, whole=whole)
    _check_encoding(all_series[0].keyframe, path, as_labels=as_labels)
    return all_series, name_axes(tiff, all_series, path, as_labels=as_labels, axes=axes)


def _check_encoding(page: TiffPage, path: Path, *, as_labels: bool) -> None:
    if as_labels and page.compression in _JPEG:
        raise lossy_labels(path, "JPEG")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise ValueError(
            f"{path} is compressed as {getattr(page.compression, 'name', page.compression)}, which cannot be decoded. "
            "Export it again with LZW, Deflate or no compression."
        )
    if page.dtype is None or page.dtype.kind not in "biuf":
        type_name = page.dtype or f"{page.bitspersample}-bit"
        raise ValueError(
            f"{path} holds {type_name} voxels, but real numbers of a usual size were expected. "
            "Save it as integers or floats, or save its magnitude."
        )
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED and page.dtype.kind == "u" and page.samplesperpixel >= 4
    is_decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG
    if not (page.photometric in _READABLE or is_cmyk or is_decoded_to_rgb):
        raise ValueError(
            f"{path} stores its colours as {getattr(page.photometric, 'name', page.photometric)}, "
            "but grey, RGB, CMYK or a palette was expected. Export it again as RGB."
        )


def _lazy_image(
    tiff: TiffFile, page: TiffPage, array: StoredArray, sizes: dict[str, int], path: Path, *, as_labels: bool
) -> LazyImage:
    letters = "".join(sizes)
    side_spacing = read_side_spacing(tiff, page, letters, path, as_labels=as_labels)
    if side_spacing:
        spacing: tuple[float, ...] | None = side_spacing
        unit: str | None = "mm"
    else:
        spacing, unit = read_spacing(tiff, page, letters, path)

    label_colours = {}
    lookup_table = None
    with decoding(path):
        if page.photometric == PHOTOMETRIC.PALETTE:
            if as_labels:
                colours = _read_palette(page).T.tolist()
                label_colours = {value: tuple(colour) for value, colour in enumerate(colours)}
            # In microscopy's formats a palette is only for display, over measured intensities.
            elif not (tiff.is_imagej or tiff.is_ome):
                lookup_table = _read_palette(page)
        header = replace(_read_header(page, letters), is_unit_assumed=bool(side_spacing))
        text = _read_embedded_text(tiff)

    has_alpha = lookup_table is None and _marks_alpha(page, sizes)
    alpha_may_be_data = False
    if has_alpha and states_no_axes(tiff):
        # tifffile marks the last of any four samples as alpha, so only the type tells whether this is a picture.
        has_alpha = array.dtype.name in _PICTURE_TYPES
        alpha_may_be_data = array.dtype.name == "uint16"
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    calibration = read_calibration(tiff, array.dtype, path, as_labels=as_labels)
    voxels = _TiffVoxels(path, array, letters, lookup_table, has_alpha, alpha_may_be_data, is_cmyk, calibration)

    is_colour = lookup_table is not None or page.photometric in _COLOUR
    channel_names: tuple[str, ...] = ()
    if is_colour and voxels.sample_count == voxels.shape[0] == 3:
        channel_names = RGB
    grid = unoriented_grid(voxels.shape, voxels.dtype, header, spacing=spacing, unit=unit, channel_names=channel_names)
    return LazyImage(with_embedded(replace(grid, palette=label_colours), text, path), voxels)


def _read_embedded_text(tiff: TiffFile) -> object:
    if tiff.ome_metadata:
        return ElementTree.fromstring(tiff.ome_metadata).findtext("{*}Image/{*}Description")
    return read_description(tiff).get(KEY)


def _read_header(page: TiffPage, letters: str) -> UnorientedHeader:
    """Read what outputs must keep, so that they overlay this file in other programs."""
    orientation = page.tags.valueof("Orientation")
    if orientation not in range(1, 9):
        orientation = 1
    order = "".join(letter for letter in letters if letter in "ZYX")
    if "ZYX".endswith(order):  # only an unusual order is recorded
        order = ""
    return UnorientedHeader(tiff_orientation=int(orientation), tiff_order=order, tiff_resolution=read_resolution(page))


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return the colour of each index, as (3, entries) of uint8."""
    colours = page.colormap
    if colours is None:
        raise ValueError("its palette is missing")
    return palette_bytes(colours)


def _marks_alpha(page: TiffPage, sizes: dict[str, int]) -> bool:
    extras = page.extrasamples
    return len(extras) == 1 and extras[0] != EXTRASAMPLE.UNSPECIFIED and sizes.get("S") == page.samplesperpixel


@dataclass(frozen=True)
class _WholeSeries:
    """An array that tifffile decodes, since it knows every variant and uses several threads.

    It can be read only while the file is open.
    """

    all_series: list[TiffPageSeries]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def block(self) -> tuple[int, ...]:
        return self.shape

    def read(self, box: Window) -> np.ndarray:
        if len(self.all_series) == 1:
            array = self.all_series[0].asarray()
        else:
            array = np.stack([series.asarray() for series in self.all_series])
        return array.reshape(self.shape)[box]


@dataclass(frozen=True, eq=False)
class _TiffVoxels:
    """Turns the samples and channels of a stored array into the channels of an image.

    Attributes:
        letters: tifffile's letter for each axis of `array`.
        lookup_table: colours as (3, entries), if the samples are indices into it.
        has_alpha: whether the last sample is dropped.
        alpha_may_be_data: whether that sample may be a measurement, so that it is dropped only if it is constant.
        is_cmyk: whether four samples are inks.
        calibration: what gives the intensities, if the samples are not those.
    """

    path: Path
    array: StoredArray
    letters: str
    lookup_table: np.ndarray | None
    has_alpha: bool
    alpha_may_be_data: bool
    is_cmyk: bool
    calibration: Calibration | None

    @property
    def sample_count(self) -> int:
        """How many samples each pixel has once it is read."""
        count = self._size("S")
        if self.has_alpha:
            count -= 1
        if self.lookup_table is not None or (self.is_cmyk and count == 4):
            return 3
        return count

    @property
    def shape(self) -> tuple[int, ...]:
        spatial_shape = [self._size(letter) for letter in self._spatial_letters]
        return (self.sample_count * self._size("C"), *spatial_shape)

    @property
    def dtype(self) -> np.dtype:
        if self.calibration:
            return self.calibration.dtype
        if self.lookup_table is not None or self.array.dtype == np.bool_:
            return np.dtype(np.uint8)
        return self.array.dtype.newbyteorder("=")

    @property
    def block(self) -> tuple[int, ...]:
        sides = dict(zip(self.letters, self.array.block, strict=True))
        return tuple(min(sides[letter], self._size(letter)) for letter in self._spatial_letters)

    def read(self, window: Window) -> np.ndarray:
        samples = self._read_samples(window)
        if samples.dtype == np.bool_:
            samples = samples.astype(np.uint8)
        if self.lookup_table is not None:
            with decoding(self.path):
                samples = self.lookup_table[:, samples[0]]
        if self.alpha_may_be_data and np.ptp(samples[-1]):
            raise ValueError(
                f"{self.path} has a fourth 16-bit channel that varies. It is marked as transparency, but tifffile "
                "marks any fourth channel so. If it is a measurement, give --axes YXC, or ZYXC for a stack. "
                "Otherwise save the image without it."
            )
        if self.calibration:
            check_size(samples.shape, self.path, itemsize=self.dtype.itemsize)
            samples = self.calibration(samples)
        if self.has_alpha:
            samples = samples[:-1]
        if self.is_cmyk and len(samples) == 4:
            samples = _cmyk_to_rgb(samples)
        channels = samples.swapaxes(0, 1).reshape(-1, *samples.shape[2:])
        return np.require(channels, self.dtype, ["C", "W"])

    def _read_samples(self, window: Window) -> np.ndarray:
        """Return the stored values as (samples, channels, *window)."""
        sides = dict(zip(self._spatial_letters, window, strict=True))
        box = tuple(sides.get(letter, slice(0, self._size(letter))) for letter in self.letters)
        if self.lookup_table is not None:
            check_size((*sizes_of(box), 3), self.path)
        stored = read_stored(self.array, box, self.path).reshape(sizes_of(box))
        order = [self.letters.index(letter) for letter in ("S", "C", *self._spatial_letters) if letter in self.letters]
        return stored.transpose(order).reshape(self._size("S"), self._size("C"), *sizes_of(window))

    @property
    def _spatial_letters(self) -> list[str]:
        return [letter for letter in SLICE_AXES + "YX" if letter in self.letters]

    def _size(self, letter: str) -> int:
        if letter not in self.letters:
            return 1
        return self.array.shape[self.letters.index(letter)]


def _cmyk_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    """Convert a few rows at a time: all at once, the floats would take several times the memory that was checked."""
    full = np.iinfo(cmyk.dtype).max
    rgb = np.empty(cmyk[:3].shape, cmyk.dtype)
    for plane in np.ndindex(cmyk.shape[1:-2]):
        for top in range(0, cmyk.shape[-2], _ROWS_AT_ONCE):
            rows = (slice(None), *plane, slice(top, top + _ROWS_AT_ONCE))
            inks = cmyk[rows]
            rgb[rows] = np.rint((full - inks[:3]) * (1 - inks[3] / np.float32(full)))
    return rgb
