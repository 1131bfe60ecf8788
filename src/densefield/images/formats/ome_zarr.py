"""Find the image in a Zarr store, and its geometry."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densefield.extras import import_extra
from densefield.images.atomic import remove_folder, write_folder
from densefield.images.axes import find_layout, result_layout, spatial_axes
from densefield.images.formats.pieces import Job, cubic_chunks, stored_pieces, stored_shape
from densefield.images.formats.stored import (
    StoredArray,
    check_numbers,
    choose_array,
    output_layout,
    stored_image,
    warn_of_unclear_spacing,
)
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.guards import decoding, first_few, without_warnings
from densefield.images.image import RGB, Image, UnorientedHeader, spacing_in_millimetres
from densefield.images.lazy import LazyImage
from densefield.images.units import Steps, millimetres, spacing_from

_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5")
AXIS_TYPES = {"t": "time", "c": "channel"}


@dataclass(frozen=True)
class OmeZarrHeader(UnorientedHeader):
    """`steps` and `translation` are in the file's own units, and `spacing` is what was made of them."""

    zarr_format: int = 2
    steps: Steps = field(default_factory=dict)
    translation: Mapping[str, float] = field(default_factory=dict)
    spacing: tuple[float, ...] | None = None


@dataclass(frozen=True)
class PlainZarrHeader(UnorientedHeader):
    zarr_format: int = 2
    array: str = ""


def open_zarr(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    """Find the image and its geometry, but read no voxels."""
    zarr = import_extra("zarr", str(path))
    if not is_store(path):
        raise ValueError(
            f"{path} is not a Zarr store: a folder with one of {', '.join(_MARKERS)} was expected. "
            "Unpack it if it is an archive, or copy it again with its hidden files."
        )
    # Zarr warns of every file in a store that is not its own.
    with decoding(path), without_warnings():
        found = dict(_contents(zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")))
        images = {name: node for name, node in found.items() if isinstance(node, zarr.Group)}
        if as_labels and len(images) == 1 and "labels" in (image := next(iter(images.values()))):
            images = dict(_contents(image["labels"])) or images
    if len(images) > 1:
        raise ValueError(
            f"{path} holds {len(images)} {'label maps' if as_labels else 'images'} ({first_few(sorted(images))}), "
            "but one was expected. Copy or link the folder of the one to use to a name that ends in .ome.zarr."
        )
    if images:
        return _ome_image(next(iter(images.values())), path, as_labels=as_labels, axes=axes)
    name = choose_array({name: name for name in found}, path, as_labels=as_labels)
    return _plain_array(found[name], path, as_labels=as_labels, axes=axes)


def _guarded(array: Any, path: Path) -> StoredArray:
    from densefield.images.formats.zarr_chunks import guarded

    with decoding(path), without_warnings():
        return guarded(array, path)


def is_store(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _MARKERS)


def _ome(group: Any) -> Mapping[str, Any]:
    """Version 0.5 moved everything under one key."""
    return group.attrs.get("ome", group.attrs)


def _contents(node: Any) -> Iterator[tuple[str, Any]]:
    """The OME images, and the arrays outside them. Plates and bioformats2raw keep their images in subgroups."""
    if hasattr(node, "shape"):
        if node.ndim > 1 or not node.path:
            yield node.path, node
    elif "multiscales" in _ome(node):
        yield node.path, node
    else:
        for _, member in node.members():
            yield from _contents(member)


def _plain_array(array: Any, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    check_numbers(array.shape, array.dtype, path)
    with decoding(path):
        stated = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
        names = [str(name) for name in stated]
    layout = find_layout(array.shape, path, as_labels=as_labels, axes=axes, names=names)
    warn_of_unclear_spacing(array.attrs, path, advice="Convert it to OME-Zarr.")
    header = PlainZarrHeader(layout=layout, zarr_format=array.metadata.zarr_format, array=array.path)
    return stored_image(path, _guarded(array, path), header)


def _ome_image(group: Any, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    with decoding(path):
        ome = _ome(group)
        multiscale = ome["multiscales"][0]
        version = str(ome.get("version") or multiscale.get("version") or "0.4")
    if not version.startswith(_VERSIONS):
        raise ValueError(f"{path} is OME-Zarr {version}, but versions up to 0.5 are read. Export it as 0.5 or 0.4.")
    with decoding(path):
        level = multiscale["datasets"][0]
        array = group[level["path"]]
        # Axes were bare names in 0.3, and fixed before that.
        stated = multiscale.get("axes", "tczyx" if array.ndim == 5 else "")
        described = [axis if isinstance(axis, dict) else {"name": axis} for axis in stated]
        names = [str(axis["type"] if axis.get("type") in AXIS_TYPES.values() else axis["name"]) for axis in described]
        units = [str(axis.get("unit", "")) for axis in described] + [""] * array.ndim
        scale, shift = _composed(
            [step for owner in (level, multiscale) for step in owner.get("coordinateTransformations") or ()], array.ndim
        )
        channels = tuple(str(one.get("label")).lower() for one in (ome.get("omero") or {}).get("channels", ()))
    check_numbers(array.shape, array.dtype, path)
    layout = find_layout(array.shape, path, as_labels=as_labels, axes=axes, names=names)
    spatial = [(axis, letter) for axis, letter in enumerate(layout.upper()) if letter in "ZYX"]
    steps = {letter: (scale[axis], units[axis] if millimetres(units[axis]) else "") for axis, letter in spatial}
    spacing, unit = spacing_from(steps, spatial_axes(layout), path, advice="Give each spatial axis a scale and a unit.")
    header = OmeZarrHeader(
        layout=layout,
        zarr_format=array.metadata.zarr_format,
        steps=steps,
        translation={letter: shift[axis] for axis, letter in spatial},
        spacing=spacing,
    )
    return stored_image(path, _guarded(array, path), header, spacing, unit, is_named_rgb=channels == RGB)


def _composed(transformations: list[dict[str, Any]], axes: int) -> tuple[list[float], list[float]]:
    """One scale and one translation that do what these do in turn."""
    scale, shift = np.ones(axes), np.zeros(axes)
    for step in transformations:
        if step["type"] == "scale":
            scale, shift = scale * step["scale"], shift * step["scale"]
        elif step["type"] == "translation":
            shift = shift + step["translation"]
        elif step["type"] != "identity":
            raise ValueError(f"it has a transformation of type {step['type']}, not a scale or a translation")
    return scale.tolist(), shift.tolist()


_COLOURS = ("FF0000", "00FF00", "0000FF")
_CHUNK_SIDES = {2: 1024, 3: 128}


def check_zarr(path: Path) -> None:
    import_extra("zarr", str(path))
    _check_replaceable(path)


def write_ome_zarr(path: Path, image: LazyImage, job: Job) -> None:
    check_zarr(path)
    write_folder(path, _files(path, image, job), job.scratch)


def remove_zarr(path: Path) -> None:
    _check_replaceable(path)
    if path.is_dir():
        remove_folder(path)


def _check_replaceable(path: Path) -> None:
    if path.exists() and not is_store(path) and (path.is_file() or any(path.iterdir())):
        raise FileExistsError(f"cannot write {path}: it exists and is not a Zarr store. Choose another name.")


def _files(path: Path, image: LazyImage, job: Job) -> Iterator[tuple[str, bytes]]:
    """Zarr writes each piece to memory, because its threads go on writing after one of them has failed."""
    store: dict[str, Any] = {}
    array, layout = _create_array(store, path, image.grid)
    for box, values in stored_pieces(image, layout, array.chunks, job):
        array[box] = values.astype(portable_type(values.dtype), copy=False)
        while store:
            name, buffer = store.popitem()
            yield name, buffer.to_bytes()


def _create_array(store: dict[str, Any], path: Path, image: Image) -> tuple[Any, str]:
    zarr, header = import_extra("zarr", str(path)), image.header
    zarr_format = header.zarr_format if isinstance(header, OmeZarrHeader | PlainZarrHeader) else 2
    if isinstance(header, PlainZarrHeader) and not (path.name.lower().endswith(".ome.zarr") or image.spacing):
        name, layout = header.array, output_layout(image)
    else:
        source = header if isinstance(header, OmeZarrHeader) else OmeZarrHeader()
        name, layout = "0", result_layout(source.layout.replace("q", ""), image.data.shape)
        zarr.create_group(store, zarr_format=zarr_format, attributes=_ome_metadata(image, source, layout, zarr_format))
    names = list(layout.lower())
    version_2 = {"attributes": {"_ARRAY_DIMENSIONS": names}, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    # Stated, because Zarr's default has changed between releases and viewers of version 2 expect Blosc.
    version_2["compressors"] = {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1}
    array = zarr.create_array(
        store,
        name=name,
        shape=stored_shape(image, layout),
        dtype=portable_type(image.data.dtype),
        chunks=cubic_chunks(image, layout, _CHUNK_SIDES[image.data.ndim - 1]),
        zarr_format=zarr_format,
        **(version_2 if zarr_format == 2 else {"dimension_names": names}),
    )
    return array, layout


def _ome_metadata(image: Image, source: OmeZarrHeader, layout: str, zarr_format: int) -> dict[str, Any]:
    steps, translation = source.steps, source.translation
    if not steps or source.spacing != image.spacing:
        factor, unit = (1000, "micrometer") if spacing_in_millimetres(image) else (1, "")
        sizes = zip(spatial_axes(layout), image.spacing or (), strict=False)
        steps, translation = {letter: (float(f"{size * factor:.9g}"), unit) for letter, size in sizes}, {}
    letters = layout.upper()
    scale, units = zip(*(steps.get(letter, (1.0, "")) for letter in letters), strict=True)
    axes = [
        {"name": name, "type": AXIS_TYPES.get(name, "space")} | ({"unit": unit} if unit else {})
        for name, unit in zip(layout.lower(), units, strict=True)
    ]
    transformations = [{"type": "scale", "scale": list(scale)}]
    if any(translation.values()):
        transformations.append({"type": "translation", "translation": [translation.get(one, 0.0) for one in letters]})
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transformations}]}
    ome: dict[str, Any] = {"multiscales": [multiscale | {"version": "0.4"} if zarr_format == 2 else multiscale]}
    if is_colour(image):
        window = {"min": 0, "max": 255, "start": 0, "end": 255}
        colours = zip(RGB, _COLOURS, strict=True)
        ome["omero"] = {
            "channels": [{"label": name, "color": colour, "active": True, "window": window} for name, colour in colours]
        }
    return ome if zarr_format == 2 else {"ome": {"version": "0.5", **ome}}
