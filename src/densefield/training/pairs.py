"""The (image, labels) pairs that `fit` is given, as the cases of a data set."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from densefield.checking.findings import CaseLoader
from densefield.checking.problem import Problem
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.loading import LoadedCase, as_finite
from densefield.devices import as_numpy
from densefield.images.image import RGB, Image
from densefield.images.label_codes import as_code, colour_codes
from densefield.images.labels import as_labels
from densefield.images.orientation import align
from densefield.images.voxel_size import stated_voxel_size, with_voxel_size

Voxels = np.ndarray | torch.Tensor | Image
Pair = tuple[Voxels, Voxels | None]
VoxelSize = Sequence[float]

_EXPECTED_SHAPES = "Expected an image of (C, z, y, x) with labels of (z, y, x), or (C, y, x) with (y, x)."
_EXPECTED_PAIRS = "expected (image, labels) pairs of arrays, as in fit([(image, labels)])."
_READING_ADVICE = "Read a file with densefield.read_image, or give a folder to densefield.train."
_BATCH_ADVICE = "If the first axis is a batch, make a pair of each item: zip(images, labels)."

# The checks give advice about files. These patterns turn it into advice about the arguments of `fit`.
_REWORDINGS = {
    r"[Cc]ases? (?=pair \d)": "",
    r"^The (?=pair \d)": "",
    r" `densefield check` lists them with pictures\.": "",
    r'(under "labels" )?in a dataset\.json': "with label_names",
    r"Check the spacings in the headers": "Check voxel_size, which is in millimetres",
    r"in the header or wherever it was given": "in voxel_size, which is in millimetres",
    r"Save them with theirs\. If .* --voxel-size\.": "Give each its own in voxel_size.",
    r"train with --in-voxels": "pass in_voxels=True",
    r"--allow-unusual": "allow_unusual=True",
    r"the right files": "the right arrays",
    r"Check the export": "Check the arrays",
    r"Export the masks again": "Make the masks again",
    r"save all masks in one way": "give them the same values in all masks",
    r"unusable file": "unusable pair",
    r"Pass --cache disk\.": "Use densefield.train, which can keep the cases on disk.",
    r"--ignore-label ": "ignore_label=",
    r"--labelled (\w+)": r'labelled="\1"',
    r"--(?=[a-z])": "",
}


@dataclass(frozen=True)
class _CheckedPair:
    """A pair of the caller's own arrays. They are converted only on loading, so that no second copy is kept."""

    image: np.ndarray | Image
    labels: np.ndarray | Image | None
    voxel_size: VoxelSize | None


class PairLoader(CaseLoader):
    """Loads the pairs as cases named "pair 0", "pair 1" and so on, which `dataset` lists.

    Their types and shapes are checked at once, and their values when they are loaded.
    """

    def __init__(
        self,
        pairs: Iterable[Pair],
        voxel_size: VoxelSize | Sequence[VoxelSize | None] | None,
        channel_names: Sequence[str] | None,
        label_names: Mapping[int, str] | None,
    ) -> None:
        items = _list_pairs(pairs)
        voxel_sizes = _one_voxel_size_each(voxel_size, len(items))
        self._pairs: dict[str, _CheckedPair] = {}
        for index, (item, size) in enumerate(zip(items, voxel_sizes, strict=True)):
            name = f"pair {index}"
            try:
                self._pairs[name] = _checked_pair(item, size)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
        images = [pair.image for pair in self._pairs.values()]
        _check_not_batches_of_one(images)
        self.dataset = Dataset(
            cases=tuple(Case(name, images=()) for name in self._pairs),
            channel_names=_checked_channel_names(channel_names, images),
            label_names=_checked_label_names(label_names),
        )

    @property
    def knows_voxel_size(self) -> bool:
        """Whether any pair was given a voxel size, or states one."""
        for pair in self._pairs.values():
            if pair.voxel_size is not None:
                return True
            if isinstance(pair.image, Image) and stated_voxel_size(pair.image):
                return True
        return False

    def listing_problems(self, dataset: Dataset) -> list[Problem]:
        return []

    def can_load(self, case: Case) -> bool:
        return True

    def load(self, case: Case) -> LoadedCase:
        pair = self._pairs[case.name]
        try:
            image = _load_image(pair.image, self.dataset.channel_names)
            labels = None
            if pair.labels is not None:
                labels = _load_labels(pair.labels, image)
            if pair.voxel_size is not None:
                image = _with_voxel_size(image, pair)
        except ValueError as error:
            raise ValueError(f"{case.name}: {error}") from error
        if labels is None:
            return LoadedCase(image)
        return LoadedCase(image, labels.on_grid_of(image))

    def reword(self, message: str) -> str:
        for pattern, replacement in _REWORDINGS.items():
            message = re.sub(pattern, replacement, message, flags=re.MULTILINE)
        return message


def _list_pairs(pairs: Any) -> list[Any]:
    if isinstance(pairs, str | os.PathLike):
        raise ValueError(f"pairs is the path {pairs}; {_EXPECTED_PAIRS} {_READING_ADVICE}")
    if isinstance(pairs, Voxels | Mapping):
        raise ValueError(f"pairs is one {type(pairs).__name__}; {_EXPECTED_PAIRS}")
    try:
        iterator = iter(pairs)
    except TypeError as error:
        raise ValueError(f"pairs is {pairs!r}; {_EXPECTED_PAIRS}") from error
    items = list(iterator)
    if not items:
        raise ValueError(f"pairs is empty; {_EXPECTED_PAIRS}")
    return items


def _one_voxel_size_each(voxel_size: Any, count: int) -> list[Any]:
    """The voxel size of each pair. `Image.from_array` checks the numbers later."""
    if isinstance(voxel_size, torch.Tensor | np.ndarray):
        voxel_size = voxel_size.tolist()
    is_list_of_sizes = isinstance(voxel_size, list | tuple) and any(map(_is_voxel_size_of_pair, voxel_size))
    if not is_list_of_sizes:
        return [voxel_size] * count
    if len(voxel_size) != count:
        raise ValueError(
            f"voxel_size lists {len(voxel_size)} voxel size(s), but there are {count} pair(s). "
            "Give one for each pair, or one for all."
        )
    return list(voxel_size)


def _is_voxel_size_of_pair(item: Any) -> bool:
    """Whether an item of `voxel_size` is that of a pair, and not the size along one axis."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return item.ndim > 0
    return item is None or isinstance(item, list | tuple)


def _checked_pair(item: Any, voxel_size: VoxelSize | None) -> _CheckedPair:
    if isinstance(item, Voxels):
        raise ValueError(
            f"found one array of shape {tuple(_data_of(item).shape)}; expected an (image, labels) pair. "
            "A single pair goes in a list too: fit([(image, labels)])."
        )
    if isinstance(item, str | os.PathLike):
        raise ValueError(f"found the path {item}; expected an (image, labels) pair of arrays. {_READING_ADVICE}")
    if not isinstance(item, tuple | list):
        raise ValueError(f"found a {type(item).__name__}; expected an (image, labels) pair.")
    if len(item) != 2:
        raise ValueError(
            f"found {len(item)} item(s); expected two, an image and its labels. zip(images, labels) pairs up two lists."
        )
    image = _as_array_or_image(item[0], "the image")
    if item[1] is None:
        shape = _data_of(image).shape
        _check_shapes(shape, shape[1:])
        return _CheckedPair(image, None, voxel_size)
    labels = _as_array_or_image(item[1], "the label map")
    # Two Images may store one grid in different orders, so `align` compares those.
    if not (isinstance(image, Image) and isinstance(labels, Image)):
        labels_shape = _data_of(labels).shape
        if _is_colour_mask(labels):
            labels_shape = labels_shape[1:]
        _check_shapes(_data_of(image).shape, labels_shape)
    return _CheckedPair(image, labels, voxel_size)


def _as_array_or_image(voxels: Any, what: str) -> np.ndarray | Image:
    if isinstance(voxels, str | os.PathLike):
        raise ValueError(f"{what} is the path {voxels}; expected an array, a tensor or an Image. {_READING_ADVICE}")
    result: np.ndarray | Image
    if isinstance(voxels, Image):
        result = voxels
    elif isinstance(voxels, list | tuple) or hasattr(voxels, "__array__") or hasattr(voxels, "__array_interface__"):
        result = as_numpy(voxels)
    else:
        raise ValueError(f"{what} is a {type(voxels).__name__}; expected an array, a tensor or an Image.")
    dtype = _data_of(result).dtype
    if dtype.kind not in "buif":
        raise ValueError(f"{what} has dtype {dtype}; expected booleans, integers or floating-point numbers.")
    return result


def _data_of(voxels: Any) -> Any:
    """The array itself, or that of an Image."""
    if isinstance(voxels, Image):
        return voxels.data
    return voxels


def _is_colour_mask(labels: np.ndarray | Image) -> bool:
    return isinstance(labels, Image) and labels.channel_names == RGB and labels.data.dtype == np.uint8


def _check_shapes(image: tuple[int, ...], labels: tuple[int, ...]) -> None:
    grid = image[1:]
    if len(grid) in (2, 3) and labels in (grid, (1, *grid)) and 0 not in image:
        return
    raise ValueError(
        f"the image has shape {image} and its labels {labels}. {_EXPECTED_SHAPES} {_shape_advice(image, labels)}"
    )


def _shape_advice(image: tuple[int, ...], labels: tuple[int, ...]) -> str:
    """A guess at the mistake behind shapes that do not go together."""
    if 0 in image:
        return "No axis may be empty."
    if len(image) in (3, 4) and labels in (image[:-1], (*image[:-1], 1)):
        return "The channels seem to come last: np.moveaxis(image, -1, 0) puts them first."
    if len(image) in (2, 3) and labels in (image, (1, *image)):
        return "The image seems to have no channel axis: image[None] adds one."
    if len(image) >= 4 and labels in ((image[0], *image[2:]), (image[0], 1, *image[2:])):
        return _BATCH_ADVICE
    if len(image) in (3, 4) and labels[1:] == image[1:]:
        return "If the labels have a channel for each class, labels.argmax(0) merges them."
    return "An image and its labels must share a grid."


def _check_not_batches_of_one(images: Sequence[np.ndarray | Image]) -> None:
    """Refuse what a DataLoader makes of grey 2D images, which would pass for volumes of one slice."""
    if all(isinstance(image, np.ndarray) and image.ndim == 4 and image.shape[:2] == (1, 1) for image in images):
        raise ValueError(
            f"pair 0: the image has shape {_data_of(images[0]).shape}, and no image has more than one slice. "
            f"{_EXPECTED_SHAPES} {_BATCH_ADVICE}"
        )


def _checked_channel_names(names: Sequence[str] | None, images: Sequence[np.ndarray | Image]) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, str):
        names = [names]
    # Among colour photos, some may be grey.
    channels = max(len(_data_of(image)) for image in images)
    if not isinstance(names, Sized) or len(names) != channels or not all(isinstance(name, str) for name in names):
        raise ValueError(f"channel_names is {names!r}; expected a name for each of the {channels} channel(s).")
    return tuple(names)


def _checked_label_names(names: Mapping[int, str] | None) -> dict[int, str]:
    if names is None:
        return {}
    if isinstance(names, Mapping):
        with suppress(ValueError):
            return {as_code(value): str(name) for value, name in names.items()}
    raise ValueError(f'label_names is {names!r}; expected names by label value, such as {{1: "liver"}}.')


def _load_image(voxels: np.ndarray | Image, channel_names: tuple[str, ...]) -> Image:
    """The image in float32, which may share its memory with the caller's."""
    data = np.ascontiguousarray(as_finite(_data_of(voxels), np.float32, "the image"))
    if isinstance(voxels, Image):
        return replace(voxels, data=data)
    image = Image.from_array(data)
    looks_like_photo = voxels.dtype == np.uint8 and voxels.ndim == 3 and len(voxels) == len(RGB)
    if channel_names == RGB or (looks_like_photo and not channel_names):
        return replace(image, channel_names=RGB)
    return image


def _load_labels(voxels: np.ndarray | Image, image: Image) -> Image:
    """The labels as one channel of integers, on the grid of `image`."""
    if not isinstance(voxels, Image):
        values = voxels.reshape(1, *image.data.shape[1:])
        return Image.from_array(_as_integers(values)).on_grid_of(image)

    values = voxels.data
    if _is_colour_mask(voxels):
        values = colour_codes(values)[None]
    if len(values) != 1:
        raise ValueError(f"the label map has {len(values)} channels; expected one, with a label value for each voxel.")
    labels = replace(voxels, data=_as_integers(values), channel_names=())
    try:
        return align(labels, like=image)
    except ValueError as error:
        raise ValueError(
            f"the label map does not match the image: {error} "
            "If their voxels already correspond index by index, give labels.data in place of the Image."
        ) from error


def _as_integers(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(as_labels(values, "the label map", fractions=False))


def _with_voxel_size(image: Image, pair: _CheckedPair) -> Image:
    """The image with the pair's voxel size, which must agree with any that the image or else its labels state."""
    assert pair.voxel_size is not None
    # Where both state a size, `align` has compared the two, and the labels may store their axes in another order.
    if isinstance(pair.labels, Image) and stated_voxel_size(image) is None:
        with_voxel_size(pair.labels, pair.voxel_size, "voxel_size")
    return with_voxel_size(image, pair.voxel_size, "voxel_size")
