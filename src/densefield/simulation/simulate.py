"""Make a training set from binary volumes: cut them into slabs, and corrupt those as a scanner would."""

import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from densefield.datasets.cases import Dataset
from densefield.datasets.dataset_json import DESCRIPTION_FILE, read_description
from densefield.datasets.folders import list_images, subfolder
from densefield.datasets.layouts import open_dataset
from densefield.datasets.layouts.decathlon import IMAGES, LABELS
from densefield.images.files import write_image
from densefield.images.image import UnorientedHeader, unoriented_image
from densefield.images.label_codes import as_label, colour_of
from densefield.images.labels import read_labels
from densefield.images.names import split_name
from densefield.images.voxel_size import checked_voxel_size, with_option_voxel_size
from densefield.outputs.checks import check_outputs
from densefield.outputs.progress import counted
from densefield.outputs.tables import write_json
from densefield.simulation.corruption import RING_PERIODS, WHITE, Corruption, corrupt

_SLAB_SLICES = 32
# The entry of dataset.json that records the settings, and which cases were written.
_SIMULATION_KEY = "simulation"


@dataclass(frozen=True)
class _VolumePlan:
    """How one volume is cut. `cases` gives each case's name and its slices."""

    path: Path
    cases: dict[str, range]
    spacing: tuple[float, ...] | None
    unit: str | None


class _VolumeGrid(NamedTuple):
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    unit: str | None


def simulate(
    volumes: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    noise: float = Corruption.noise,
    salt_and_pepper: float = Corruption.salt_and_pepper,
    rings: float = Corruption.rings,
    seed: int = 0,
    voxel_size: Sequence[float] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Dataset:
    """Write corrupted slabs of `volumes`, with the clean ones as their labels, as a data set for `train`.

    Args:
        volumes: Files of two values each, all `(z, y, x)` or all `(y, x)`. The lower or darker becomes 0 and the
            other 255. Each volume gives equally many slabs of about 32 slices, and a 2D image is one case.
        out: The data set's folder.
        noise: The standard deviation of Gaussian noise, in grey levels.
        salt_and_pepper: The fraction of voxels set to 0 or 255, half of them to each.
        rings: The amplitude of ring artefacts, in grey levels.
        seed: The same seed gives the same files.
        voxel_size: In millimetres, slowest axis first, for volumes that state none.
        overwrite: Whether to replace a data set that an earlier call wrote to `out`.
        progress: Show progress on standard error.

    Returns:
        The new data set, whose `cases` are 8-bit TIFFs. Neighbouring slabs are alike, so test on another volume.

    >>> with TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/rock.npy", np.random.default_rng(0).integers(0, 2, (8, 16, 16)))
    ...     dataset = simulate(f"{folder}/rock.npy", f"{folder}/rocks", progress=False)
    >>> [case.name for case in dataset.cases]
    ['rock_z0000', 'rock_z0004']
    """
    corruption = Corruption(noise=float(noise), salt_and_pepper=float(salt_and_pepper), rings=float(rings))
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed is {seed!r}; expected a whole number, 0 or more.")
    if isinstance(volumes, str | Path):
        volumes = [volumes]
    paths = [Path(path) for path in volumes]
    if not paths:
        raise ValueError("no volume was given. Name at least one binary image file.")
    out = Path(out)
    plans = _plan_volumes(paths, checked_voxel_size(voxel_size))
    new_files = [Path(DESCRIPTION_FILE)]
    for name in _case_names(plans):
        new_files += _case_files(name)
    earlier_files = _earlier_files(out, new_files)
    outputs = [out / file for file in dict.fromkeys(new_files + earlier_files)]
    check_outputs(outputs, inputs=paths, overwrite=overwrite)

    out.mkdir(parents=True, exist_ok=True)
    # Written aside first, so that a failure leaves an earlier data set whole.
    with TemporaryDirectory(prefix=".simulating-", dir=out) as temporary:
        staging = Path(temporary)
        for number, plan in counted(list(enumerate(plans)), "Corrupting volumes", show=progress):
            _write_cases(plan, staging, corruption, seeds=(seed, number))
        write_json(staging / DESCRIPTION_FILE, _describe_dataset(plans, corruption, int(seed)))
        # The earlier cases go first and the new dataset.json comes next. So it accounts for every file of ours at
        # any moment, and no two runs mix.
        for file in earlier_files:
            (out / file).unlink(missing_ok=True)
        for file in new_files:
            (out / file).parent.mkdir(exist_ok=True)
            shutil.move(staging / file, out / file)
    return open_dataset(out)


def equal_slabs(depths: Sequence[int]) -> list[list[range]]:
    """Cut volumes with these numbers of slices into runs of consecutive slices, the same number from each.

    The thinnest volume is used whole. A thicker one gives slabs of the same sizes, spread from end to end.

    >>> equal_slabs([64, 100])
    [[range(0, 32), range(32, 64)], [range(0, 32), range(68, 100)]]
    """
    thinnest = min(depths)
    # Validation needs a second case, but a slab of one slice would be read back as 2D.
    fewest_slabs = 2 if thinnest >= 4 else 1
    count = max(round(thinnest / _SLAB_SLICES), fewest_slabs)
    edges = [thinnest * index // count for index in range(count + 1)]

    slabs_by_volume = []
    for depth in depths:
        slabs = []
        for index in range(count):
            skipped = (depth - thinnest) * index // max(count - 1, 1)
            slabs.append(range(edges[index] + skipped, edges[index + 1] + skipped))
        slabs_by_volume.append(slabs)
    return slabs_by_volume


def _plan_volumes(paths: Sequence[Path], voxel_size: tuple[float, ...] | None) -> list[_VolumePlan]:
    """Check every volume before anything is written. Each is read again later, to hold only one at a time."""
    grids = [_check_binary(path, voxel_size) for path in paths]
    path_by_ndim = {len(grid.shape): path for grid, path in zip(grids, paths, strict=True)}
    if len(path_by_ndim) > 1:
        raise ValueError(
            f"{path_by_ndim[2]} is 2D but {path_by_ndim[3]} is 3D, and a data set must be one or the other. "
            "Simulate them separately."
        )
    names = [split_name(path)[0] for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, start=1)]
    # Training would resample volumes of different voxel sizes, which blurs the noise and unbalances the mix.
    spacing = None
    unit = None
    if len({(grid.spacing, grid.unit) for grid in grids}) == 1:
        spacing = grids[0].spacing
        unit = grids[0].unit

    if 2 in path_by_ndim:
        return [_VolumePlan(path, {name: range(1)}, spacing, unit) for path, name in zip(paths, names, strict=True)]
    plans = []
    slabs_by_volume = equal_slabs([grid.shape[0] for grid in grids])
    for path, name, slabs in zip(paths, names, slabs_by_volume, strict=True):
        cases = {f"{name}_z{slab.start:04}": slab for slab in slabs}
        plans.append(_VolumePlan(path, cases, spacing, unit))
    return plans


def _check_binary(path: Path, voxel_size: tuple[float, ...] | None) -> _VolumeGrid:
    """Refuse a volume that does not have exactly two values, and return its grid."""
    image = with_option_voxel_size(read_labels(path, fractions=False), voxel_size)
    low = image.data.min()
    high = image.data.max()
    expected = "but a binary volume has exactly two, such as 0 and 255."
    if low == high:
        raise ValueError(f"{path} holds only the value {as_label(low)}, {expected} Check that it is the segmentation.")
    for plane in image.data.reshape(-1, *image.data.shape[-2:]):
        other_values = plane[(plane != low) & (plane != high)]
        if other_values.size:
            raise ValueError(
                f"{path} holds more than two values, among them {as_label(low)}, {as_label(other_values[0])} and "
                f"{as_label(high)}, {expected} Threshold it or merge its labels first."
            )
    return _VolumeGrid(image.data.shape[1:], image.spacing, image.unit)


def _case_names(plans: Sequence[_VolumePlan]) -> list[str]:
    return [name for plan in plans for name in plan.cases]


def _case_files(name: str) -> tuple[Path, Path]:
    """Return a case's image and label map, relative to the data set's folder."""
    return Path(IMAGES, f"{name}.tif"), Path(LABELS, f"{name}.tif")


def _earlier_files(out: Path, new_files: Sequence[Path]) -> list[Path]:
    """Return the cases' files that an earlier call wrote to `out`. Refuse to replace or hide anyone else's."""
    images_folder = subfolder(out, "images")
    if images_folder:
        raise FileExistsError(
            f"{images_folder} is part of a data set that a simulated one would hide. Choose another --out."
        )
    description = read_description(out)
    earlier_files: list[Path] = []
    try:
        names = [name for volume in description.entries[_SIMULATION_KEY]["volumes"] for name in volume["cases"]]
    except (KeyError, TypeError):
        must_be_absent = [description.path, *list_images(out / IMAGES), *list_images(out / LABELS)]
    else:
        for name in names:
            # A name that was edited into a path is not one of ours.
            if Path(str(name)).name == name:
                earlier_files += _case_files(name)
        replaceable = {Path(DESCRIPTION_FILE), *earlier_files}
        must_be_absent = [out / file for file in sorted(set(new_files) - replaceable)]
    for path in must_be_absent:
        if os.path.lexists(path):
            raise FileExistsError(
                f"{path} was not written by simulate, which replaces only its own files, even with --overwrite. "
                "Choose another --out."
            )
    return earlier_files


def _write_cases(plan: _VolumePlan, folder: Path, corruption: Corruption, *, seeds: tuple[int, ...]) -> None:
    volume = read_labels(plan.path)
    voxels = volume.data[0]
    # A colour's code lies below that of black, so the two values are ordered by their brightness.
    foreground = max(int(voxels.max()), int(voxels.min()), key=lambda code: sum(colour_of(code)))

    def write(file: Path, data: np.ndarray) -> None:
        (folder / file).parent.mkdir(exist_ok=True)
        image = unoriented_image(data[None], UnorientedHeader(), spacing=plan.spacing, unit=plan.unit)
        write_image(folder / file, image)

    for name, slab in plan.cases.items():
        if voxels.ndim == 3:
            part = voxels[slab.start : slab.stop]
        else:
            part = voxels
        clean = np.ascontiguousarray(part == foreground) * np.uint8(WHITE)
        # With the content in the seed, a training and a test set made in separate calls share no noise either.
        generator = np.random.default_rng([*seeds, slab.start, zlib.crc32(clean.data)])
        image_file, label_file = _case_files(name)
        write(image_file, corrupt(clean, corruption, generator))
        write(label_file, clean)


def _describe_dataset(plans: Sequence[_VolumePlan], corruption: Corruption, seed: int) -> dict[str, Any]:
    """Return the contents of dataset.json."""
    volumes = []
    for plan in plans:
        cases = {name: [slab.start, slab.stop] for name, slab in plan.cases.items()}
        volumes.append({"file": plan.path.name, "cases": cases})
    training = []
    for name in _case_names(plans):
        image_file, label_file = _case_files(name)
        training.append({"image": f"./{image_file.as_posix()}", "label": f"./{label_file.as_posix()}"})
    return {
        # Not "CT", which training takes to mean Hounsfield units.
        "modality": {"0": "grey level"},
        "labels": {"0": "background", str(WHITE): "foreground"},
        _SIMULATION_KEY: {**asdict(corruption), "ring_periods": RING_PERIODS, "seed": seed, "volumes": volumes},
        "training": training,
    }
