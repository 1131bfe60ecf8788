"""The files that one case's label map and probabilities go to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from densefield.images import names
from densefield.images.files import WRITABLE, output_suffix, remove_image, write_image, written_files
from densefield.images.formats.dicom import segmentation
from densefield.images.image import Image
from densefield.images.label_codes import COLOURS
from densefield.images.labels import as_label_map
from densefield.images.names import split_name, suffix_of

Paths = str | Path | Sequence[str | Path] | None

# A subfolder, so that the folder above holds label maps alone and can go straight to `evaluate`.
PROBABILITIES_FOLDER = "probabilities"
DICOM_SEG = "dicom-seg"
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
    """`probabilities` is set if they are wanted or an earlier run left some, and `series` for a DICOM segmentation."""

    labels: Path
    probabilities: Path | None
    series: Path | None = None

    @classmethod
    def for_series(cls, labels: Path, series: Path, probabilities: bool) -> Self:
        """A DICOM segmentation, whose probabilities are NIfTI."""
        segmentation.check_series(series)
        if suffix_of(labels) not in names.DICOM:
            raise ValueError(f"{labels} is not named as a DICOM file is. End it in .dcm, or drop --format.")
        name = split_name(labels)[0].removesuffix(".seg")
        return cls(labels, cls.at(labels.with_name(f"{name}.nii.gz"), probabilities).probabilities, series)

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

    @property
    def paths(self) -> list[Path]:
        paths = list(written_files(self.labels))
        if self.probabilities:
            paths += written_files(self.probabilities)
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


def format_suffixes(format: str) -> tuple[str, ...]:
    """The suffixes that a format's files may have, the usual one first. A suffix names a format too."""
    name = str(format).strip().lower().removeprefix(".")
    if name in _FORMATS:
        return _FORMATS[name]
    if name == DICOM_SEG:
        raise ValueError(f"Only predict writes {DICOM_SEG}. Choose another --format.")
    if f".{name}" in WRITABLE:
        return (f".{name}",)
    raise ValueError(f"format is {format!r}; expected one of {', '.join(_FORMATS)}, or a suffix such as mha.")


def as_paths(paths: Paths) -> list[Path]:
    if isinstance(paths, str | Path):
        return [Path(paths)]
    return [Path(path) for path in paths or ()]
