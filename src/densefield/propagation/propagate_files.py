"""Propagate strokes that lie in files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.folders import by_case_name, checked_image, images_in, is_volume
from densefield.datasets.loading import load_case
from densefield.datasets.pairing import ADVICE, are_numbered, as_channels, match_predictions
from densefield.datasets.references import is_one_image, unpaired_messages
from densefield.datasets.roles import without_stroke_words
from densefield.images.files import WRITABLE
from densefield.images.label_codes import Label
from densefield.images.names import split_name, suffix_of
from densefield.images.voxel_size import checked_voxel_size
from densefield.outputs.checks import check_not_among_inputs
from densefield.outputs.ledger import Ledger
from densefield.outputs.result_files import ResultFiles
from densefield.propagation.propagate import propagate
from densefield.tiling.batch import check_records, run_batch
from densefield.tiling.manifest import TileManifest


@dataclass(frozen=True)
class Propagated:
    """The masks that were written, and the names of the images that were left out for having no file of strokes."""

    masks: list[Path]
    without_strokes: list[str]


def propagate_files(
    image: str | Path,
    scribbles: str | Path,
    *,
    out: str | Path,
    unlabelled: Label | None = None,
    voxel_size: Sequence[float] | None = None,
    probabilities: bool = False,
    axes: str | None = None,
    format: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Propagated:
    """Write the mask that `propagate` gives for a file of strokes, or for each one in a folder.

    A case that fails does not stop the others: all failures are raised together at the end.

    Args:
        image: A file, a folder of one volume's slices, or a folder of images.
        scribbles: Likewise. In folders, strokes go with the image of their name, less words such as "scribbles".
        out: A file for one image, or a folder.
        unlabelled: The value or colour of voxels that are not drawn. By default 0, or the commonest if none is 0.
        voxel_size: In millimetres, for files that state none.
        probabilities: Also write the probabilities, to the subfolder `probabilities` beside the masks.
        axes, format: As for `predict`.
        overwrite: Replace results that exist.

    Returns:
        The paths of the `masks`, which have the images' geometry, and the names of the images `without_strokes`.

    For example:

        propagate_files("scan.nii.gz", "strokes.nii.gz", out="mask.nii.gz")
        propagate_files("images", "scribbles", out="masks")
    """
    image = Path(image)
    scribbles = Path(scribbles)
    out = Path(out)
    is_file = _names_a_file(out, scribbles)
    cases = _find_cases(image, scribbles, is_one_case=is_file or is_one_image(scribbles))
    inputs = [path for case in cases for path in (*case.images, case.label) if path is not None]
    drawn = [replace(case, axes=axes, voxel_size=checked_voxel_size(voxel_size)) for case in cases if case.label]

    ledger = None if is_file else Ledger(out)
    records = []
    for case in drawn:
        if is_file:
            files = ResultFiles.at(out, probabilities, format)
        else:
            files = ResultFiles.in_folder(out, case.name, case.images[0], probabilities, format=format)
        records.append(TileManifest(files, inputs=(), recipe={}, tile=None, overwrite=overwrite, ledger=ledger))
    check_records(records, inputs=inputs, overwrite=overwrite)
    if not is_file:
        check_not_among_inputs(out, inputs)

    def propagate_case(case: Case, record: TileManifest) -> Path:
        loaded = load_case(case)
        assert loaded.labels is not None
        result = propagate(loaded.image, loaded.labels, unlabelled=_unlabelled_value(loaded.labels.data, unlabelled))
        with record.writing():
            record.files.write(result.labels, result.probabilities if probabilities else None)
        return record.files.labels

    masks = run_batch(propagate_case, drawn, records, task="Propagating", progress=progress and len(drawn) > 1)
    return Propagated(masks, [case.name for case in cases if not case.label])


def _names_a_file(out: Path, scribbles: Path) -> bool:
    """Whether `out` is meant as a file. For one image, an unknown suffix is more likely a mistake than a folder's."""
    if suffix_of(out) in WRITABLE:
        return True
    return bool(out.suffix) and not out.is_dir() and is_one_image(scribbles)


def _unlabelled_value(strokes: np.ndarray, unlabelled: Label | None) -> Label:
    if unlabelled is not None:
        return unlabelled
    if not strokes.all():
        return 0
    values, counts = np.unique(strokes, return_counts=True)  # such as a white canvas
    return int(values[counts.argmax()])


def _find_cases(image: Path, scribbles: Path, *, is_one_case: bool) -> list[Case]:
    """Return a case for each image, whose label map is its strokes if it has any."""
    if is_one_case or is_one_image(image):
        name, _ = split_name(image.resolve() if image.is_dir() else image)
        return [Case(name, (_one_image(image),), _one_image(scribbles))]

    stroke_files = by_case_name(images_in(scribbles))
    image_files = by_case_name(images_in(image))
    if image.samefile(scribbles):
        stroke_files = {name: path for name, path in stroke_files.items() if without_stroke_words(name) != name}
        image_files = {name: path for name, path in image_files.items() if name not in stroke_files}
        if not stroke_files:
            raise ValueError(f"{image} is given for both, but no file in it is named as strokes, like a_scribbles.png.")
    scans = as_channels(image_files, numbered=are_numbered(image_files, stroke_files, without_stroke_words))
    partners = match_predictions(stroke_files, scans, without_stroke_words)
    faults = unpaired_messages(stroke_files.keys() - partners.keys(), scribbles, image)
    if faults:
        raise ValueError("\n".join([*faults, ADVICE]))

    strokes_of = {image_name: stroke_files[name] for name, image_name in partners.items()}
    return [Case(name, paths, strokes_of.get(name)) for name, paths in scans.items()]


def _one_image(path: Path) -> Path:
    if is_one_image(path):
        return checked_image(path)
    if not is_volume(path):
        raise ValueError(
            f"{path} is a folder, but not the slices of one volume. Give one image and one file of strokes, "
            "or a folder for each and for --out."
        )
    return path
