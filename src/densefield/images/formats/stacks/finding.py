"""Pick a folder's slices from among its logs and previews."""

from pathlib import Path

from densefield.images import names
from densefield.images.formats.stacks.numbering import are_alike
from densefield.images.formats.tiff.reading import is_tiff_volume
from densefield.images.guards import first_few

# Bruker's micro-CT software saves this side view among the slices, often in their format.
_PREVIEW = "_spr"


def holds_slices(folder: Path) -> bool:
    """Tell from names and headers whether the folder's images are two or more numbered 2D files."""
    images = _images(folder) if folder.is_dir() else []
    return (
        len(images) > 1
        and all(names.suffix_of(path) in names.PICTURES for path in images)
        and are_alike(images)
        and not any(is_tiff_volume(path) for path in images if names.suffix_of(path) not in names.PHOTOS)
    )


def slice_files(folder: Path) -> list[Path]:
    images = _images(folder)
    if not images:
        contents = sorted((path for path in folder.iterdir() if not names.is_hidden(path)), key=names.natural_order)
        found = first_few([path.name + "/" * path.is_dir() for path in contents])
        raise ValueError(
            f"{folder} is a folder with no image directly in it ({f'it holds {found}' if found else 'it is empty'}). "
            "Give an image file, or the folder that holds one DICOM series or one volume's TIFF, PNG or JPEG slices."
        )
    if others := [path.name for path in images if names.suffix_of(path) not in names.PICTURES]:
        raise ValueError(
            f"{folder} is a folder that holds {first_few(others)}, but only the 2D TIFF, PNG or JPEG slices of one "
            "volume were expected. Give one of those files instead, or move them out of the folder."
        )
    return images


def _images(folder: Path) -> list[Path]:
    images = [path for path in folder.iterdir() if names.is_image(path) and not path.is_dir()]
    slices = [path for path in images if not names.split_name(path)[0].lower().endswith(_PREVIEW)]
    return sorted(slices or images, key=names.natural_order)
