"""Turn stored pixels into intensities, colours or labels."""

import math
from collections.abc import Iterator

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space, iter_pixels

from densefield.images.formats.dicom import codestreams
from densefield.images.formats.dicom.headers import Frame, Header
from densefield.images.formats.dicom.parsing import opened
from densefield.images.formats.voxel_types import palette_bytes
from densefield.images.guards import lossy_labels

_GREY = ("MONOCHROME1", "MONOCHROME2")
_PALETTE = "PALETTE COLOR"
_LUMA_AND_CHROMA = ("YBR_FULL", "YBR_FULL_422")
_COLOUR = ("RGB", *_LUMA_AND_CHROMA, "YBR_ICT", "YBR_RCT")
_LOSSY = (*codestreams.LOSSY_JPEG, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


def check_encoding(header: Header, *, as_labels: bool) -> None:
    syntax = header.syntax
    name = syntax.name if syntax.keyword else "an unknown transfer syntax"
    if syntax not in (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *codestreams.SYNTAXES):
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
    if header.syntax in codestreams.SYNTAXES:
        return codestreams.decode_frames(dataset, header.frame_count, header.dtype)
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
    if photometric in _LUMA_AND_CHROMA and dataset.file_meta.TransferSyntaxUID not in codestreams.LOSSY_JPEG:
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
