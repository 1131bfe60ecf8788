"""Turn stored pixels into intensities, colours or labels."""

import math
import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space, iter_pixels

from densefield.images.formats.dicom.headers import Frame, Header, opened
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import lossy_labels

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

_GREY = ("MONOCHROME1", "MONOCHROME2")
_PALETTE = "PALETTE COLOR"
_LUMA_AND_CHROMA = ("YBR_FULL", "YBR_FULL_422")
_COLOUR = ("RGB", *_LUMA_AND_CHROMA, "YBR_ICT", "YBR_RCT")
_LOSSY = (*LOSSY_JPEG, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


def check_encoding(header: Header, *, as_labels: bool) -> None:
    syntax = header.syntax
    name = syntax.name if syntax.keyword else "an unknown transfer syntax"
    if syntax not in (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *SYNTAXES):
        raise ValueError(f"{header.path} is stored as {name}, which cannot be decoded. Export it again uncompressed.")
    if as_labels and (syntax in _LOSSY or header.was_lossy):
        raise lossy_labels(header.path, name if syntax in _LOSSY else "lossy DICOM")
    if header.photometric not in (*_GREY, _PALETTE, *_COLOUR):
        raise ValueError(
            f"{header.path} stores its colours as {header.photometric[:16]!r}, but grey, RGB, full-range YBR or a "
            "palette was expected. Export it again as RGB."
        )


def is_colour(header: Header, *, as_labels: bool) -> bool:
    return header.photometric in _COLOUR or (header.photometric == _PALETTE and not as_labels)


def value_type(header: Header, *, as_labels: bool) -> np.dtype:
    """The type that holds what `read_frames` gives."""
    if header.photometric == _PALETTE and not as_labels:
        return np.dtype(np.uint8)
    is_scaled = header.has_modality_table or any(map(_is_rescaled, header.frames))
    return np.result_type(header.dtype, np.float32) if is_scaled and header.photometric in _GREY else header.dtype


def read_frames(header: Header, targets: list[np.ndarray], *, as_labels: bool) -> None:
    """Fill one `(C, y, x)` target for each of the file's frames."""
    with opened(header.path) as dataset:
        decoded = 0
        for decoded, stored in enumerate(_stored_frames(dataset, header), start=1):
            if decoded > len(targets):
                raise ValueError(f"it holds more than the {len(targets)} frame(s) that it claims")
            values = _values(stored, dataset, header.frames[decoded - 1], as_labels=as_labels)
            values, target = np.atleast_3d(values).transpose(2, 0, 1), targets[decoded - 1]
            if values.shape != target.shape:
                raise ValueError(f"its {header.photometric} pixels have {len(values)} sample(s) each")
            target[...] = values
        if decoded < len(targets):
            raise ValueError(f"it holds {decoded} of its {len(targets)} frames")


def _stored_frames(dataset: Dataset, header: Header) -> Iterator[np.ndarray]:
    if header.syntax in SYNTAXES:
        return decode_frames(dataset, header.frame_count, header.dtype)
    if not header.syntax.is_encapsulated and "PixelData" in dataset:
        samples = 2 if header.photometric == "YBR_FULL_422" else dataset.SamplesPerPixel
        expected = math.ceil(header.frame_count * math.prod(header.shape) * samples * dataset.BitsAllocated / 8)
        found = len(dataset.PixelData)
        # pydicom drops any surplus as padding, though it may mean that the stated size is wrong.
        if found < expected or found > expected + header.shape[1] * header.dtype.itemsize:
            raise ValueError(f"it has {found:,} bytes of pixels, but its tags call for {expected:,}")
    return iter_pixels(dataset, raw=True)


def _values(stored: np.ndarray, dataset: Dataset, frame: Frame, *, as_labels: bool) -> np.ndarray:
    photometric = dataset.PhotometricInterpretation
    if photometric == _PALETTE:
        return stored if as_labels else _palette(dataset)[stored]
    if photometric in _LUMA_AND_CHROMA and dataset.file_meta.TransferSyntaxUID not in LOSSY_JPEG:
        return convert_color_space(stored, "YBR_FULL", "RGB")
    if photometric in _COLOUR:
        return stored
    values = apply_modality_lut(stored, dataset) if dataset.get("ModalityLUTSequence") else stored
    # Collections of radiographs mix both polarities. Left as stored, bone would be dark in some and bright in others.
    if photometric == "MONOCHROME1" and not as_labels:
        values = _inverted(values, dataset)
    return values * frame.slope + frame.intercept if _is_rescaled(frame) else values


def _is_rescaled(frame: Frame) -> bool:
    return (frame.slope, frame.intercept) != (1, 0)


def _inverted(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Mirror the values within the range that their bits can hold."""
    if values.dtype.kind != "u":
        return -1 - values
    tables = dataset.get("ModalityLUTSequence")
    highest = 2 ** (tables[0].LUTDescriptor[2] if tables else dataset.BitsStored) - 1
    return highest - np.minimum(values, highest)


def _palette(dataset: Dataset) -> np.ndarray:
    """(entries, 3) of uint8."""
    indices = np.arange(2**dataset.BitsAllocated if dataset.BitsAllocated <= 16 else 0, dtype=np.uint16)
    return palette_bytes(apply_color_lut(indices, dataset)[:, :3])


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
