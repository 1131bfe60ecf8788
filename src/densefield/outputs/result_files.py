"""The files that one case's label map and probabilities go to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from densefield.images import names
from densefield.images.files import WRITABLE, output_suffix, remove_image, write_image, written_files
from densefield.images.image import Image
from densefield.images.label_codes import COLOURS
from densefield.images.names import split_name, suffix_of

Paths = str | Path | Sequence[str | Path] | None

# A subfolder, so that the folder above holds label maps alone and can go straight to `evaluate`.
PROBABILITIES_FOLDER = "probabilities"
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
    """`probabilities` is set if they are wanted, or if an earlier run left some."""

    labels: Path
    probabilities: Path | None

    @classmethod
    def at(cls, labels: Path, probabilities: bool, format: str | None = None) -> Self:
        if suffix_of(labels) not in WRITABLE:
            raise ValueError(
                f"{labels} is not a file that can hold a label map. End it in one of: {', '.join(WRITABLE)}."
            )
        if format is not None and suffix_of(labels) not in (suffixes := format_suffixes(format)):
            raise ValueError(
                f"{labels} is not named as the format {format} is. End it in {suffixes[0]}, or drop --format."
            )
        name = split_name(labels)[0] + output_suffix(labels, probabilities=True)
        beside = labels.parent / PROBABILITIES_FOLDER / name
        return cls(labels, beside if probabilities or beside.exists() else None)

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
        """In the format that the user named, or else in that of `source`."""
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
        return [file for path in (self.labels, self.probabilities) if path for file in written_files(path)]

    def write(self, labels: Image, probabilities: Image | None) -> None:
        (self.probabilities or self.labels).parent.mkdir(parents=True, exist_ok=True)
        if self.probabilities:
            remove_image(self.probabilities)  # they would pass for the new label map's
        write_image(self.labels, labels)
        if self.probabilities and probabilities:
            write_image(self.probabilities, probabilities)


def format_suffixes(format: str) -> tuple[str, ...]:
    """Those that a format's files may have, the usual one first. A suffix names a format too."""
    name = str(format).strip().lower().removeprefix(".")
    if not (suffixes := _FORMATS.get(name) or tuple(suffix for suffix in WRITABLE if suffix == f".{name}")):
        raise ValueError(f"format is {format!r}; expected one of {', '.join(_FORMATS)}, or a suffix such as mha.")
    return suffixes


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths or ())]
