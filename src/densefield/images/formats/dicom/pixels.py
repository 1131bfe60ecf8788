"""Decode a DICOM file's pixels, and turn them into intensities, colours or labels.

The JPEG family is decoded with imagecodecs, because pydicom alone lacks lossless JPEG, 12-bit JPEG and JPEG-LS.
Each frame has its own rescaling or modality table. Windows are only for display, and are ignored.
"""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space, iter_pixels

from densefield.images.formats.dicom.headers import DicomHeader, Frame, open_dataset
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import lossy_labels
from densefield.images.scaled_labels import without_scaling_error

# Photometric interpretations
_GREY = ("MONOCHROME1", "MONOCHROME2")
_PALETTE = "PALETTE COLOR"
_LUMA_AND_CHROMA = ("YBR_FULL", "YBR_FULL_422")
_COLOUR = ("RGB", *_LUMA_AND_CHROMA, "YBR_ICT", "YBR_RCT")

# Transfer syntaxes
_JPEG_FAMILY = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_LOSSY = (*_LOSSY_JPEG, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)

# JPEG markers
_START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_START_OF_SCAN = 0xDA
_JFIF = 0xE0
_ADOBE = 0xEE
_ADOBE_BYTES = 12  # the last of them names the colour space
_END_OF_IMAGE = b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"

_LOWEST_HOUNSFIELD = -1024


class PaddedFrame(NamedTuple):
    """A frame's pixels, (y, x), and which of them lie outside what the scanner measured."""

    pixels: np.ndarray
    is_padding: np.ndarray


def read_frames(header: DicomHeader, targets: list[np.ndarray], *, as_labels: bool) -> list[PaddedFrame]:
    """Fill one `(C, y, x)` target for each of the file's frames, and return those that have padding."""
    padded = []
    may_have_padding = header.photometric in _GREY and not as_labels
    with open_dataset(header.path) as dataset:
        count = 0
        for stored in _decode_frames(dataset, header):
            if count == len(targets):
                raise ValueError(f"it holds more than the {len(targets)} frame(s) that it claims")
            values = _interpret_pixels(stored, dataset, header.frames[count], as_labels=as_labels)
            values = np.atleast_3d(values).transpose(2, 0, 1)
            if values.shape != targets[count].shape:
                raise ValueError(f"its {header.photometric} pixels have {len(values)} sample(s) each")
            targets[count][...] = values
            if header.padding and may_have_padding:
                is_padding = (stored >= header.padding[0]) & (stored <= header.padding[1])
                if is_padding.any():
                    padded.append(PaddedFrame(targets[count][0], is_padding))
            count += 1
        if count < len(targets):
            raise ValueError(f"it holds {count} of its {len(targets)} frames")
    return padded


def fill_padding(data: np.ndarray, padded: list[PaddedFrame], modality: str | None) -> None:
    """Give the pixels that were not measured the lowest value that was, which is the background's.

    `padded` are views of `data`, which is changed in place.
    """
    if not padded or sum(np.count_nonzero(frame.is_padding) for frame in padded) == data.size:
        return
    is_zero = not any(frame.pixels[frame.is_padding].any() for frame in padded)
    if is_zero and data.min() == 0:
        return  # no signal, which is what a background of zeros means to every program
    highest = data.max()
    for frame in padded:
        frame.pixels[frame.is_padding] = highest  # out of the way of the minimum
    background = data.min()
    if modality == "CT" and background < _LOWEST_HOUNSFIELD:  # an artefact beside metal
        background = _LOWEST_HOUNSFIELD
    for frame in padded:
        frame.pixels[frame.is_padding] = background


def check_encoding(header: DicomHeader, *, as_labels: bool) -> None:
    syntax = header.syntax
    if syntax not in (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *_JPEG_FAMILY):
        name = syntax.name if syntax.keyword else "an unknown transfer syntax"
        raise ValueError(f"{header.path} is stored as {name}, which cannot be decoded. Export it again uncompressed.")
    if as_labels and syntax in _LOSSY:
        raise lossy_labels(header.path, syntax.name)
    if as_labels and header.was_lossy:
        raise lossy_labels(header.path, "lossy DICOM")
    if header.photometric not in (*_GREY, _PALETTE, *_COLOUR):
        raise ValueError(
            f"{header.path} stores its colours as {header.photometric[:16]!r}, but grey, RGB, full-range YBR or a "
            "palette was expected. Export it again as RGB."
        )


def is_colour(header: DicomHeader, *, as_labels: bool) -> bool:
    return header.photometric in _COLOUR or (header.photometric == _PALETTE and not as_labels)


def value_type(header: DicomHeader, *, as_labels: bool) -> np.dtype:
    """Return the type that holds what `read_frames` gives."""
    if header.photometric == _PALETTE and not as_labels:
        return np.dtype(np.uint8)
    is_scaled = header.has_modality_table or any(frame.is_rescaled for frame in header.frames)
    if is_scaled and header.photometric in _GREY:
        return np.result_type(header.dtype, np.float32)
    return header.dtype


def _interpret_pixels(stored: np.ndarray, dataset: Dataset, frame: Frame, *, as_labels: bool) -> np.ndarray:
    """Return RGB colours, a label map's palette indices, or grey values in the modality's units."""
    photometric = dataset.PhotometricInterpretation
    if photometric == _PALETTE:
        if as_labels:
            return stored
        return _read_palette(dataset)[stored]
    if photometric in _LUMA_AND_CHROMA and dataset.file_meta.TransferSyntaxUID not in _LOSSY_JPEG:
        return convert_color_space(stored, "YBR_FULL", "RGB")
    if photometric in _COLOUR:
        return stored

    values = stored
    if dataset.get("ModalityLUTSequence"):
        values = apply_modality_lut(values, dataset)
    # Collections of radiographs mix both polarities. Left as stored, bone would be dark in some and bright in others.
    if photometric == "MONOCHROME1" and not as_labels:
        values = _invert(values, dataset)
    if frame.is_rescaled:
        values = values * frame.slope + frame.intercept
        if as_labels:
            values = without_scaling_error(values, abs(frame.slope), frame.name)
    return values


def _invert(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Mirror the values within the range that their bits can hold."""
    if values.dtype.kind != "u":
        return -1 - values
    bits = dataset.BitsStored
    if dataset.get("ModalityLUTSequence"):
        bits = dataset.ModalityLUTSequence[0].LUTDescriptor[2]
    highest = 2**bits - 1
    return highest - np.minimum(values, highest)


def _read_palette(dataset: Dataset) -> np.ndarray:
    """Return the colour of each index, as (entries, 3) of uint8."""
    entries = 0  # DICOM has no palettes of over 16 bits, so any index is then an error
    if dataset.BitsAllocated <= 16:
        entries = 2**dataset.BitsAllocated
    colours = apply_color_lut(np.arange(entries, dtype=np.uint16), dataset)
    return palette_bytes(colours[:, :3])


def _decode_frames(dataset: Dataset, header: DicomHeader) -> Iterator[np.ndarray]:
    """Yield each frame's stored values, as (y, x) or (y, x, samples)."""
    if header.syntax in _JPEG_FAMILY:
        for stream in generate_frames(dataset.PixelData, number_of_frames=header.frame_count):
            yield _decode_stream(stream, dataset, header.dtype)
        return
    if not header.syntax.is_encapsulated and "PixelData" in dataset:
        _check_pixel_bytes(dataset, header)
    yield from iter_pixels(dataset, raw=True)


def _check_pixel_bytes(dataset: Dataset, header: DicomHeader) -> None:
    samples = 2 if header.photometric == "YBR_FULL_422" else dataset.SamplesPerPixel
    expected = math.ceil(header.frame_count * math.prod(header.shape) * samples * dataset.BitsAllocated / 8)
    actual = len(dataset.PixelData)
    # pydicom drops any surplus as padding, though more than a row may mean that the stated size is wrong.
    row_bytes = header.shape[1] * header.dtype.itemsize
    if not expected <= actual <= expected + row_bytes:
        raise ValueError(f"it has {actual:,} bytes of pixels, but its tags call for {expected:,}")


def _decode_stream(stream: bytes, dataset: Dataset, dtype: np.dtype) -> np.ndarray:
    """Decode one frame of the JPEG family. Lossy JPEG and JPEG 2000 undo their own colour transforms."""
    # libjpeg would fill the rest of the picture with grey.
    if _END_OF_IMAGE not in stream:
        raise ValueError("its compressed pixels break off")

    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.JPEG2000TransferSyntaxes:
        bits, stream_shape = _jpeg_2000_bits_and_shape(stream)
    else:
        bits, stream_shape = _jpeg_bits_and_shape(stream)
    # This comes before decoding, because only the size in the tags was checked against the limits.
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    if stream_shape != shape:
        raise ValueError(f"its tags claim pixels of shape {shape}, but the compressed ones have {stream_shape}")

    if syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(stream, planar=False)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(stream)
    else:
        pixels = _decode_jpeg(stream, dataset)
    if pixels.itemsize > dtype.itemsize:
        raise ValueError(f"its tags claim {8 * dtype.itemsize} bits a value, but the compressed ones have {bits}")

    # Most of these formats know no sign, so the tags say which bit holds it. Shifting up and back extends that bit.
    if pixels.dtype.kind == "u" and dtype.kind == "i":
        bits = min(bits, dataset.BitsStored)
    unused_bits = 8 * dtype.itemsize - bits
    return pixels.astype(dtype) << unused_bits >> unused_bits


def _decode_jpeg(stream: bytes, dataset: Dataset) -> np.ndarray:
    if dataset.SamplesPerPixel == 1:
        return imagecodecs.jpeg8_decode(stream)
    # Where no marker names the colour space, libjpeg assumes YCbCr, but in DICOM the tag decides.
    segments = _jpeg_segments(stream)
    names_colours = segments.get(_JFIF, b"").startswith(b"JFIF") or len(segments.get(_ADOBE, b"")) >= _ADOBE_BYTES
    is_lossy = dataset.file_meta.TransferSyntaxUID in _LOSSY_JPEG
    if is_lossy and (names_colours or dataset.PhotometricInterpretation != "RGB"):
        return imagecodecs.jpeg8_decode(stream, outcolorspace="RGB")
    return imagecodecs.jpeg8_decode(stream, colorspace="RGB", outcolorspace="RGB")


def _jpeg_segments(stream: bytes) -> dict[int, bytes]:
    """Return the content of each segment before the first scan, by its marker."""
    segments: dict[int, bytes] = {}
    offset = 2
    while True:
        marker = stream[offset + 1]
        if marker == _START_OF_SCAN:
            return segments
        if marker == 0xFF:  # padding
            offset += 1
            continue
        if stream[offset] != 0xFF or (marker in segments and marker in _START_OF_FRAME):
            raise ValueError("its JPEG header is invalid")
        end = offset + 2 + int.from_bytes(stream[offset + 2 : offset + 4])
        segments[marker] = stream[offset + 4 : end]
        offset = end


def _jpeg_bits_and_shape(stream: bytes) -> tuple[int, tuple[int, int, int]]:
    """Read the bits a value and (rows, columns, samples) from a JPEG or JPEG-LS header."""
    for marker, segment in _jpeg_segments(stream).items():
        if marker in _START_OF_FRAME:
            bits, rows, columns, samples = struct.unpack_from(">BHHB", segment)
            return bits, (rows, columns, samples)
    raise ValueError("its JPEG header states no size")


def _jpeg_2000_bits_and_shape(stream: bytes) -> tuple[int, tuple[int, int, int]]:
    start = stream.index(_JPEG_2000_START)
    right, bottom, left, top, samples, depth = struct.unpack_from(">8x4I16xHB", stream, start)
    bits = (depth & 0x7F) + 1  # the highest bit says whether values are signed
    return bits, (bottom - top, right - left, samples)
