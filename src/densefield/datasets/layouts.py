"""Tell from its folders how a data set is laid out."""

from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.decathlon import decathlon_cases, is_decathlon
from densefield.datasets.description import read_description
from densefield.datasets.folders import pair_folders
from densefield.datasets.pets import is_pets, open_pets

_LAYOUTS = (
    "imagesTr/ and labelsTr/; or images/ and either labels/ or masks/; "
    "or images/, annotations/trimaps/ and annotations/trainval.txt"
)


def open_dataset(folder: str | Path) -> Dataset:
    """List the labelled training cases, sorted by name, without reading any image.

    The layout is the Decathlon's, Oxford-IIIT Pet's, or images/ beside labels/ or masks/, tried in that order.
    """
    folder = Path(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Check the path.")
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give the data set's folder, which holds {_LAYOUTS}.")
    description = read_description(folder)
    if is_decathlon(folder, description):
        cases = decathlon_cases(folder, description)
    elif is_pets(folder):
        return open_pets(folder)
    else:
        cases = _side_by_side_cases(folder)
    cases.sort(key=lambda case: case.name)
    return Dataset(tuple(cases), description.channel_names, description.label_names)


def loose_images(folder: Path) -> Path | None:
    """The images/ of the two layouts that a Decathlon data set in the same folder would hide."""
    return _subfolder(folder, "images") if folder.is_dir() else None


def _side_by_side_cases(folder: Path) -> list[Case]:
    images, labels = _subfolder(folder, "images"), _subfolder(folder, "labels", "masks")
    if images and labels:
        return [Case(name, (image,), label) for name, image, label in pair_folders(images, labels)]
    if images:
        found = f"has {images.name}/ but no labels/ or masks/"
    elif labels:
        found = f"has {labels.name}/ but no images/"
    else:
        found = "has no imagesTr/ and no labelsTr/, nor images/"
    raise FileNotFoundError(
        f"{folder} {found}. A data set's folder holds {_LAYOUTS}. Give each label map the name of its image."
    )


def _subfolder(folder: Path, *names: str) -> Path | None:
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names and path.is_dir())
    if len(found) > 1:
        raise ValueError(
            f"{folder} has both {found[0].name}/ and {found[1].name}/, and either could be meant. "
            "Rename the one that should not be used."
        )
    return found[0] if found else None
