"""The files that one case's label map and probabilities go to."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from densefield.images import names
from densefield.images.files import WRITABLE, output_suffix, remove_image, write_image, written_files
from densefield.images.formats.dicom import segmentation
from densefield.images.image import Image
from densefield.images.label_codes import COLOURS, mask_of
from densefield.images.labels import as_label_map
from densefield.images.names import split_name, suffix_of

Paths = str | Path | Sequence[str | Path] | None

# A subfolder, so that the folder above holds label maps alone and can go straight to `evaluate`.
PROBABILITIES_FOLDER = "probabilities"
DICOM_SEG = "dicom-seg"
MASKS = "masks"  # the format, and its subfolder
_LONGEST_MASK_NAME = 60
_PNG_VALUES = range(2**16)
_FORMATS = {
    "zarr": names.ZARR,
    "ome-zarr": names.ZARR,
    "hdf5": names.HDF5,
    "tiff": (*names.TIFF, *names.OME_TIFF),
    "ome-tiff": names.OME_TIFF,
    "nifti": names.NIFTI[::-1],
}


@dataclass(frozen=True)
class ResultFiles:
    """`probabilities` is set if they are wanted or an earlier run left some, and `series` for a DICOM segmentation.

    `masks` has the file of each label or region, if one for each is wanted beside the label map.
    """

    labels: Path
    probabilities: Path | None
    series: Path | None = None
    masks: Mapping[int, Path] = field(default_factory=dict)

    @classmethod
    def for_series(cls, labels: Path, series: Path, probabilities: bool) -> Self:
        """A DICOM segmentation, whose probabilities are NIfTI."""
        segmentation.check_series(series)
        if suffix_of(labels) not in names.DICOM:
            raise ValueError(f"{labels} is not named as a DICOM file is. End it in .dcm, or drop --format.")
        name = split_name(labels)[0].removesuffix(".seg")
        as_nifti = cls.at(labels.with_name(f"{name}.nii.gz"), probabilities)
        return cls(labels, as_nifti.probabilities, series)

    @classmethod
    def at(cls, labels: Path, probabilities: bool, format: str | None = None) -> Self:
        if suffix_of(labels) not in WRITABLE:
            raise ValueError(
                f"{labels} is not a file that can hold a label map. End it in one of: {', '.join(WRITABLE)}."
            )
        if format is not None and suffix_of(labels) not in format_suffixes(format):
            suffixes = format_suffixes(format)
            raise ValueError(
                f"{labels} is not named as the format {format} is. End it in {suffixes[0]}, or drop --format."
            )
        name = split_name(labels)[0] + output_suffix(labels, probabilities=True)
        probabilities_file = labels.parent / PROBABILITIES_FOLDER / name
        if probabilities or probabilities_file.exists():
            return cls(labels, probabilities_file)
        return cls(labels, None)

    @classmethod
    def in_folder(
        cls,
        folder: Path,
        name: str,
        source: Path,
        probabilities: bool,
        label_values: Sequence[int] = (),
        format: str | None = None,
    ) -> Self:
        """The files of the case `name`, in the format that the user named, or else in that of `source`."""
        if format is not None:
            return cls.at(folder / (name + format_suffixes(format)[0]), probabilities)
        suffix = output_suffix(source)
        # By all the values and not by those predicted, so that a model's outputs have one format.
        if suffix == ".png" and any(value not in _PNG_VALUES and value not in COLOURS for value in label_values):
            suffix = ".tif"
        if suffix.lower() in names.NUMPY and any(value in COLOURS for value in label_values):
            suffix = ".tif"  # a bare array cannot say that it is in colour
        return cls.at(folder / (name + suffix), probabilities)

    def with_masks(self, titles: Mapping[int, str]) -> Self:
        """Add a file for each of these labels or regions, named after it as far as every file system allows."""
        case, suffix = split_name(self.labels)
        stems = {code: re.sub(r"[^\w+-]+", "_", name).strip("_")[:_LONGEST_MASK_NAME] for code, name in titles.items()}
        counts = Counter(stem.casefold() for stem in stems.values())
        masks = {}
        for number, (code, stem) in enumerate(stems.items(), start=1):
            if not stem or counts[stem.casefold()] > 1:
                stem += f"({number})"
            masks[code] = self.labels.parent / MASKS / case / f"{stem}{suffix}"
        return replace(self, masks=masks)

    @property
    def paths(self) -> list[Path]:
        paths = list(written_files(self.labels))
        if self.probabilities:
            paths += written_files(self.probabilities)
        for mask in self.masks.values():
            paths += written_files(mask)
        return paths

    def write(self, labels: Image, probabilities: Image | None) -> None:
        (self.probabilities or self.labels).parent.mkdir(parents=True, exist_ok=True)
        if self.probabilities:
            remove_image(self.probabilities)  # they would pass for the new label map's
        if self.series is None:
            write_image(self.labels, labels, overwrite=True)
        else:
            segmentation.write_segmentation(self.labels, as_label_map(labels, self.labels), self.series)
        if self.probabilities and probabilities:
            write_image(self.probabilities, probabilities, overwrite=True)
        if self.masks:
            codes = as_label_map(labels, self.labels)
            for code, path in self.masks.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_image(path, as_mask(codes, code, path), overwrite=True)


def as_mask(labels: Image, code: int, path: Path) -> Image:
    """One label or region of a map of codes as 1, or in a PNG as 255, where 1 could not be seen."""
    level = np.uint8(255 if suffix_of(path) in names.PNG else 1)
    return replace(labels, data=mask_of(labels.data, code) * level, label_names={}, palette={})


def format_suffixes(format: str) -> tuple[str, ...]:
    """The suffixes that a format's files may have, the usual one first. A suffix names a format too."""
    name = str(format).strip().lower().removeprefix(".")
    if name in _FORMATS:
        return _FORMATS[name]
    if name in (DICOM_SEG, MASKS):
        raise ValueError(f"Only predict writes {name}. Choose another --format.")
    if f".{name}" in WRITABLE:
        return (f".{name}",)
    raise ValueError(f"format is {format!r}; expected one of {', '.join(_FORMATS)}, or a suffix such as mha.")


def as_paths(paths: Paths) -> list[Path]:
    if isinstance(paths, str | Path):
        return [Path(paths)]
    return [Path(path) for path in paths or ()]
