"""Decode the JPEG family with imagecodecs. pydicom alone lacks lossless JPEG, 12-bit JPEG and JPEG-LS."""

import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)

_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_JFIF, _ADOBE, _START_OF_SCAN = 0xE0, 0xEE, 0xDA
_ADOBE_BYTES = 12  # the last of them names the colour space
_END_OF_IMAGE = b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"


def decode_frames(dataset: Dataset, count: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield (y, x) or (y, x, samples). Lossy JPEG and JPEG 2000 undo their own colour transforms."""
    syntax = dataset.file_meta.TransferSyntaxUID
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    for stream in generate_frames(dataset.PixelData, number_of_frames=count):
        # libjpeg would fill the rest of the picture with grey.
        if _END_OF_IMAGE not in stream:
            raise ValueError("its compressed pixels break off")
        is_2000 = syntax in uid.JPEG2000TransferSyntaxes
        bits, *stated = _jpeg_2000_layout(stream) if is_2000 else _jpeg_layout(stream)
        # Before decoding: the size that was checked against the limits is the tags', not the stream's.
        if tuple(stated) != shape:
            raise ValueError(f"its tags claim pixels of shape {shape}, but the compressed ones have {tuple(stated)}")
        if is_2000:
            pixels = imagecodecs.jpeg2k_decode(stream, planar=False)
        elif syntax in uid.JPEGLSTransferSyntaxes:
            pixels = imagecodecs.jpegls_decode(stream)
        else:
            pixels = _decode_jpeg(stream, dataset)
        if pixels.itemsize > dtype.itemsize:
            raise ValueError(f"its tags claim {8 * dtype.itemsize} bits a value, but the compressed ones have {bits}")
        if (pixels.dtype.kind, dtype.kind) == ("u", "i"):  # most of these formats know no sign
            bits = min(bits, dataset.BitsStored)
        unused = 8 * dtype.itemsize - bits
        yield pixels.astype(dtype) << unused >> unused


def _decode_jpeg(stream: bytes, dataset: Dataset) -> np.ndarray:
    if dataset.SamplesPerPixel == 1:
        return imagecodecs.jpeg8_decode(stream)
    # Where no marker names the colour space, libjpeg assumes YCbCr, but in DICOM the tag decides.
    segments = _jpeg_segments(stream)
    names_colours = segments.get(_JFIF, b"").startswith(b"JFIF") or len(segments.get(_ADOBE, b"")) >= _ADOBE_BYTES
    is_lossy = dataset.file_meta.TransferSyntaxUID in LOSSY_JPEG
    if is_lossy and (names_colours or dataset.PhotometricInterpretation != "RGB"):
        return imagecodecs.jpeg8_decode(stream, outcolorspace="RGB")
    return imagecodecs.jpeg8_decode(stream, colorspace="RGB", outcolorspace="RGB")


def _jpeg_segments(stream: bytes) -> dict[int, bytes]:
    segments, at = {}, 2
    while (marker := stream[at + 1]) != _START_OF_SCAN:
        if marker == 0xFF:  # padding
            at += 1
            continue
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        if stream[at] != 0xFF or (marker in segments and marker in _FRAME_MARKERS):
            raise ValueError("its JPEG header is invalid")
        segments[marker], at = stream[at + 4 : end], end
    return segments


def _jpeg_layout(stream: bytes) -> tuple[int, ...]:
    """Bits, rows, columns and samples, of JPEG or JPEG-LS."""
    for marker, segment in _jpeg_segments(stream).items():
        if marker in _FRAME_MARKERS:
            return struct.unpack_from(">BHHB", segment)
    raise ValueError("its JPEG header states no size")


def _jpeg_2000_layout(stream: bytes) -> tuple[int, ...]:
    right, bottom, left, top, samples, depth = struct.unpack_from(">8x4I16xHB", stream, stream.index(_JPEG_2000_START))
    return (depth & 0x7F) + 1, bottom - top, right - left, samples
