"""Make a training set from binary volumes, by corrupting them as a scanner would."""

import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from densefield.datasets.cases import Dataset
from densefield.datasets.dataset_json import DESCRIPTION_FILE, read_description
from densefield.datasets.folders import list_images, subfolder
from densefield.datasets.layouts import open_dataset
from densefield.datasets.layouts.decathlon import IMAGES, LABELS
from densefield.images.files import write_image
from densefield.images.image import UnorientedHeader, unoriented_image
from densefield.images.labels import read_labels
from densefield.images.names import split_name
from densefield.outputs.checks import check_outputs
from densefield.outputs.progress import counted
from densefield.outputs.tables import write_json
from densefield.simulation.corruption import RING_PERIODS, WHITE, Corruption, corrupt
from densefield.simulation.slabs import equal_slabs

_RECORD = "simulation"


@dataclass(frozen=True)
class _Source:
    """A volume and the slices of each case that is cut from it."""

    path: Path
    cases: dict[str, range]
    keeps_spacing: bool


def simulate(
    volumes: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    noise: float = Corruption.noise,
    salt_and_pepper: float = Corruption.salt_and_pepper,
    rings: float = Corruption.rings,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Dataset:
    """Write corrupted slabs of `volumes`, with the clean ones as their labels, as a data set for `train`.

    Args:
        volumes: Files of two values each: the lower becomes 0 and the higher 255. All give equally many slices.
        out: The data set's folder.
        noise: The standard deviation of Gaussian noise, in grey levels.
        salt_and_pepper: The fraction of voxels set to 0 or 255, half of them to each.
        rings: The amplitude of ring artefacts, in grey levels.
        seed: The same seed gives the same files.
        overwrite: Whether to replace a data set that an earlier call wrote to `out`.
    """
    corruption = Corruption(noise=float(noise), salt_and_pepper=float(salt_and_pepper), rings=float(rings))
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed is {seed!r}; expected a whole number, 0 or more.")
    paths = [Path(path) for path in ([volumes] if isinstance(volumes, str | Path) else volumes)]
    if not paths:
        raise ValueError("no volume was given. Name at least one binary image file.")
    out = Path(out)
    sources = _plan(paths)
    files = [file for source in sources for name in source.cases for file in _files_of(name)]
    earlier = _earlier_files(out, files)
    touched = dict.fromkeys([Path(DESCRIPTION_FILE), *files, *earlier])
    check_outputs((out / file for file in touched), inputs=paths, overwrite=overwrite)

    out.mkdir(parents=True, exist_ok=True)
    # Written aside first, so that a failure leaves an earlier data set whole.
    with TemporaryDirectory(prefix=".simulating-", dir=out) as hidden:
        staged = Path(hidden)
        for number, source in counted(list(enumerate(sources)), "Corrupting volumes", show=progress):
            _write_cases(source, staged, corruption, seeds=(seed, number))
        write_json(staged / DESCRIPTION_FILE, _description(sources, corruption, int(seed)))
        # In this order, dataset.json accounts for every file of ours at any moment, and no two runs mix.
        for file in earlier:
            (out / file).unlink(missing_ok=True)
        for file in (Path(DESCRIPTION_FILE), *files):
            (out / file).parent.mkdir(exist_ok=True)
            shutil.move(staged / file, out / file)
    return open_dataset(out)


def _plan(paths: Sequence[Path]) -> list[_Source]:
    """Check every volume before anything is written. Each is read again later, to hold only one at a time."""
    shapes, calibrations = zip(*map(_survey, paths), strict=True)
    by_axes = {len(shape): path for shape, path in zip(shapes, paths, strict=True)}
    if len(by_axes) > 1:
        raise ValueError(
            f"{by_axes[2]} is 2D but {by_axes[3]} is 3D, and a data set must be one or the other. "
            "Simulate them separately."
        )
    names = [split_name(path)[0] for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, start=1)]
    if 2 in by_axes:
        cases = [{name: range(1)} for name in names]
    else:
        slabs = equal_slabs([shape[0] for shape in shapes])
        cases = [{f"{name}_z{slab.start:04}": slab for slab in own} for name, own in zip(names, slabs, strict=True)]
    # Training would resample volumes of different voxel sizes, which blurs the noise and unbalances the mix.
    return [_Source(path, own, len(set(calibrations)) == 1) for path, own in zip(paths, cases, strict=True)]


def _survey(path: Path) -> tuple[tuple[int, ...], object]:
    image = read_labels(path, fractions=False)
    low, high = image.data.min(), image.data.max()
    advice = "but a binary volume has exactly two, such as 0 and 255."
    if low == high:
        raise ValueError(f"{path} holds only the value {low}, {advice} Check that it is the segmentation.")
    for plane in image.data.reshape(-1, *image.data.shape[-2:]):
        if (others := plane[(plane != low) & (plane != high)]).size:
            raise ValueError(
                f"{path} holds more than two values, among them {low}, {others[0]} and {high}, {advice} "
                "Threshold it or merge its labels first."
            )
    return image.data.shape[1:], (image.spacing, image.unit)


def _files_of(name: str) -> tuple[Path, Path]:
    return Path(IMAGES, f"{name}.tif"), Path(LABELS, f"{name}.tif")


def _earlier_files(out: Path, files: Sequence[Path]) -> list[Path]:
    """The cases' files that an earlier call wrote. Refuses to replace or hide anyone else's."""
    if images := subfolder(out, "images"):
        raise FileExistsError(f"{images} is part of a data set that a simulated one would hide. Choose another --out.")
    description = read_description(out)
    try:
        names = [name for volume in description.entries[_RECORD]["volumes"] for name in volume["cases"]]
    except (KeyError, TypeError):
        earlier = []
        foreign = [description.path, *list_images(out / IMAGES), *list_images(out / LABELS)]
    else:
        # A name that was edited into a path is not one of ours.
        earlier = [file for name in names if Path(str(name)).name == name for file in _files_of(name)]
        foreign = [out / file for file in sorted(set(files) - set(earlier))]
    for path in foreign:
        if os.path.lexists(path):
            raise FileExistsError(
                f"{path} was not written by simulate, which replaces only its own files, even with --overwrite. "
                "Choose another --out."
            )
    return earlier


def _write_cases(source: _Source, folder: Path, corruption: Corruption, *, seeds: tuple[int, ...]) -> None:
    volume = read_labels(source.path)
    voxels = volume.data[0]
    spacing, unit = (volume.spacing, volume.unit) if source.keeps_spacing else (None, None)
    high = voxels.max()
    for name, slab in source.cases.items():
        part = voxels[slab.start : slab.stop] if voxels.ndim == 3 else voxels
        clean = np.ascontiguousarray(part == high) * np.uint8(WHITE)
        # With the content in the seed, a training and a test set made in separate calls share no noise either.
        generator = np.random.default_rng([*seeds, slab.start, zlib.crc32(clean.data)])
        for file, data in zip(_files_of(name), (corrupt(clean, corruption, generator), clean), strict=True):
            (folder / file).parent.mkdir(exist_ok=True)
            write_image(folder / file, unoriented_image(data[None], UnorientedHeader(), spacing=spacing, unit=unit))


def _description(sources: Sequence[_Source], corruption: Corruption, seed: int) -> dict[str, Any]:
    pairs = [_files_of(name) for source in sources for name in source.cases]
    volumes = [
        {"file": source.path.name, "cases": {name: [slab.start, slab.stop] for name, slab in source.cases.items()}}
        for source in sources
    ]
    return {
        # Not "CT", which training takes to mean Hounsfield units.
        "modality": {"0": "grey level"},
        "labels": {"0": "background", str(WHITE): "foreground"},
        _RECORD: {**asdict(corruption), "ring_periods": RING_PERIODS, "seed": seed, "volumes": volumes},
        "training": [{"image": f"./{image.as_posix()}", "label": f"./{label.as_posix()}"} for image, label in pairs],
    }
