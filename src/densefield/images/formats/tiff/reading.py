"""Read a TIFF's pixels as intensities, colours or labels."""

import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, imread

from densefield.images.formats.tiff.axes import arrange, name_axes, states_no_axes
from densefield.images.formats.tiff.pages import find_series
from densefield.images.formats.tiff.spacing import read_resolution, read_spacing
from densefield.images.guards import check_size, decoding, lossy_labels
from densefield.images.image import RGB, Image
from densefield.images.unplaced import Unplaced, unplaced_image

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_READABLE = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MASK)
_ROWS_AT_ONCE = 32


def is_tiff(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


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


def read_tiff(path: Path, *, as_labels: bool = False, axes: str | None = None) -> Image:
    """Read the one image in a TIFF. With `as_labels`, a palette's indices are not looked up."""
    with decoding(path):
        tiff = TiffFile(path)
    with tiff:
        found = find_series(tiff, path)
        page = found[0].keyframe
        _check_encoding(page, path, as_labels=as_labels)
        sizes = name_axes(tiff, found, path, as_labels=as_labels, axes=axes)
        # In microscopy a palette is a look-up table for display, over measured intensities.
        is_indexed = page.photometric == PHOTOMETRIC.PALETTE and not (as_labels or tiff.is_imagej or tiff.is_ome)
        if is_indexed:
            check_size((*sizes.values(), 3), path)
        spacing, unit = read_spacing(tiff, page, sizes, path)
        with decoding(path):
            parts = [series.asarray() for series in found]
            samples = arrange(parts[0] if len(parts) == 1 else np.stack(parts), sizes)
            samples = samples.astype(np.uint8) if samples.dtype == np.bool_ else samples
            if is_indexed:
                samples = _palette(page)[:, samples[0]]
            palette = _palette(page).T.tolist() if as_labels and page.photometric == PHOTOMETRIC.PALETTE else []
            orientation, resolution = page.tags.valueof("Orientation"), read_resolution(page)
        if "S" in sizes and not is_indexed:
            samples = _without_alpha(samples, page, path, is_guess=states_no_axes(tiff))

    is_colour = is_indexed or page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
    if page.photometric == PHOTOMETRIC.SEPARATED and len(samples) == 4:
        samples = _from_inks(samples)
    order = "".join(letter for letter in sizes if letter in "ZYX")
    image = unplaced_image(
        samples.swapaxes(0, 1).reshape(-1, *samples.shape[2:]),
        Unplaced(
            tiff_orientation=int(orientation) if orientation in range(1, 9) else 1,
            tiff_order="" if "ZYX".endswith(order) else order,
            tiff_resolution=resolution,
        ),
        spacing=spacing,
        unit=unit,
        channel_names=RGB if is_colour and samples.shape[:2] == (3, 1) else (),
    )
    return replace(image, palette={value: tuple(colour) for value, colour in enumerate(palette)})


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
    """(3, entries) of uint8. The standard asks for 16-bit entries, but some programs write 8."""
    colours = page.colormap
    if colours is None:
        raise ValueError("its palette is missing")
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _without_alpha(samples: np.ndarray, page: TiffPage, path: Path, *, is_guess: bool) -> np.ndarray:
    """`is_guess` is for files of tifffile, which marks the last of any four samples as alpha."""
    extras = page.extrasamples
    if len(extras) != 1 or extras[0] == EXTRASAMPLE.UNSPECIFIED or len(samples) != page.samplesperpixel:
        return samples
    if is_guess and samples.dtype.name not in ("uint8", "uint16"):
        return samples
    if is_guess and samples.dtype.name == "uint16" and np.ptp(samples[-1]):
        warnings.warn(
            f"{path} marks its last channel as transparency, so that channel is dropped. If it is a measurement, "
            "give --axes YXC, or ZYXC for a stack.",
            stacklevel=2,
        )
    return samples[:-1]


def _from_inks(cmyk: np.ndarray) -> np.ndarray:
    """A few rows at a time: all at once, the floats would take several times the memory that was checked."""
    full, rgb = np.iinfo(cmyk.dtype).max, np.empty(cmyk[:3].shape, cmyk.dtype)
    for plane, top in product(np.ndindex(cmyk.shape[1:-2]), range(0, cmyk.shape[-2], _ROWS_AT_ONCE)):
        rows = (slice(None), *plane, slice(top, top + _ROWS_AT_ONCE))
        inks = cmyk[rows]
        rgb[rows] = np.rint((full - inks[:3]) * (1 - inks[3] / np.float32(full)))
    return rgb
