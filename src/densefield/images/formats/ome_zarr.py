"""OME-Zarr images at full resolution, and plain Zarr arrays, in local folders. The zarr package is optional.

Of version 0.6, the transformations that lead to other coordinate systems than the image's own are ignored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densefield.extras import import_extra
from densefield.images.atomic import remove_folder, write_folder
from densefield.images.axes import find_layout, result_layout, spatial_axes
from densefield.images.embedded import KEY, text_to_embed
from densefield.images.formats.pieces import Job, cubic_chunks, stored_pieces, stored_shape
from densefield.images.formats.stored import (
    StoredArray,
    check_numbers,
    choose_array,
    names_both,
    output_layout,
    stored_image,
    warn_of_unclear_spacing,
)
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.guards import decoding, first_few, without_warnings
from densefield.images.image import RGB, Image, UnorientedHeader, spacing_in_millimetres
from densefield.images.lazy import LazyImage
from densefield.images.units import Steps, millimetres, spacing_from

_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
_OME_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5", "0.6")
_NON_SPATIAL_TYPES = {"t": "time", "c": "channel"}
_RGB_CODES = ("FF0000", "00FF00", "0000FF")
_CHUNK_SIDES = {2: 1024, 3: 128}


@dataclass(frozen=True)
class OmeZarrHeader(UnorientedHeader):
    """The geometry that outputs keep. `steps` and `translation` are in the file's units, and `spacing` in ours."""

    zarr_format: int = 2
    steps: Steps = field(default_factory=dict)
    translation: Mapping[str, float] = field(default_factory=dict)
    spacing: tuple[float, ...] | None = None


@dataclass(frozen=True)
class PlainZarrHeader(UnorientedHeader):
    """`array` is the array's path in its store, which outputs keep."""

    zarr_format: int = 2
    array: str = ""


def open_zarr(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    """Find the image and its geometry, but read no voxels."""
    zarr = import_extra("zarr", str(path))
    if not is_store(path):
        raise ValueError(
            f"{path} is not a Zarr store: a folder with one of {', '.join(_METADATA_FILES)} was expected. "
            "Unpack it if it is an archive, or copy it again with its hidden files."
        )
    # Zarr warns of every file in a store that is not its own.
    with decoding(path), without_warnings():
        root = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
        nodes = dict(_find_nodes(root))
        images = {name: node for name, node in nodes.items() if isinstance(node, zarr.Group)}
        if as_labels and len(images) == 1:
            (group,) = images.values()
            if "labels" in group:
                images = dict(_find_nodes(group["labels"])) or images
    if len(images) > 1:
        kind = "label maps" if as_labels else "images"
        raise ValueError(
            f"{path} holds {len(images)} {kind} ({first_few(sorted(images))}), "
            "but one was expected. Copy or link the folder of the one to use to a name that ends in .ome.zarr."
        )
    if images:
        (group,) = images.values()
        return _open_ome_image(group, path, as_labels=as_labels, axes=axes)
    name = choose_array({name: name for name in nodes}, path, as_labels=as_labels)
    return _open_plain_array(nodes[name], path, as_labels=as_labels, axes=axes)


def zarr_holds_labels(path: Path) -> bool:
    zarr = import_extra("zarr", str(path))
    with decoding(path), without_warnings():
        nodes = dict(_find_nodes(zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")))
        return names_both(nodes) or any(isinstance(node, zarr.Group) and "labels" in node for node in nodes.values())


def write_ome_zarr(path: Path, image: LazyImage, job: Job) -> None:
    """Write OME-Zarr of one level or, to a name without .ome, a plain array if the source was one."""
    check_zarr(path)
    write_folder(path, _encode_files(path, image, job), job.scratch)


def check_zarr(path: Path) -> None:
    """Check that a store can be written at `path`."""
    import_extra("zarr", str(path))
    _check_replaceable(path)


def remove_zarr(path: Path) -> None:
    _check_replaceable(path)
    if path.is_dir():
        remove_folder(path)


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in _METADATA_FILES)


# Reading


def _find_nodes(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the OME images, and the arrays outside them. Plates and bioformats2raw keep their images in subgroups."""
    is_array = hasattr(node, "shape")
    if is_array:
        is_root = not node.path
        if node.ndim > 1 or is_root:
            yield node.path, node
    elif "multiscales" in _ome_attributes(node):
        yield node.path, node
    else:
        for _, member in node.members():
            yield from _find_nodes(member)


def _ome_attributes(group: Any) -> Mapping[str, Any]:
    # Version 0.5 moved everything under one key.
    return group.attrs.get("ome", group.attrs)


def _open_plain_array(array: Any, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    check_numbers(array.shape, array.dtype, path)
    with decoding(path):
        dimensions = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
        names = [str(name) for name in dimensions]
    layout = find_layout(array.shape, path, as_labels=as_labels, axes=axes, names=names)
    warn_of_unclear_spacing(array.attrs, path, advice="Convert it to OME-Zarr.")
    header = PlainZarrHeader(layout=layout, zarr_format=array.metadata.zarr_format, array=array.path)
    return stored_image(path, _stored_array(array, path), header, embedded=array.attrs.get(KEY))


def _open_ome_image(group: Any, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    with decoding(path):
        ome = _ome_attributes(group)
        multiscale = ome["multiscales"][0]
        version = str(ome.get("version") or multiscale.get("version") or "0.4")
    if not version.startswith(_OME_VERSIONS):
        raise ValueError(f"{path} is OME-Zarr {version}, but versions up to 0.6 are read. Export it as one of those.")
    with decoding(path):
        level = multiscale["datasets"][0]
        array = group[level["path"]]
        system = _coordinate_system(level, multiscale)
        names, units = _read_axes(system, array.ndim)
        scale, shift = _read_transformation(level, system, array.ndim)
        omero = ome.get("omero") or {}
        channel_names = tuple(str(channel.get("label")).lower() for channel in omero.get("channels", ()))
    check_numbers(array.shape, array.dtype, path)
    layout = find_layout(array.shape, path, as_labels=as_labels, axes=axes, names=names)

    steps = {}
    translation = {}
    for axis, letter in enumerate(layout.upper()):
        if letter in "ZYX":
            steps[letter] = (scale[axis], units.get(axis, ""))
            translation[letter] = shift[axis]
    spacing, unit = spacing_from(steps, spatial_axes(layout), path, advice="Give each spatial axis a scale and a unit.")
    header = OmeZarrHeader(
        layout=layout, zarr_format=array.metadata.zarr_format, steps=steps, translation=translation, spacing=spacing
    )
    stored = _stored_array(array, path)
    text = array.attrs.get(KEY)
    return stored_image(path, stored, header, spacing, unit, embedded=text, is_named_rgb=channel_names == RGB)


def _coordinate_system(level: Mapping[str, Any], multiscale: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what states the axes. Version 0.6 has several systems, and the level leads to the image's own."""
    if "coordinateSystems" not in multiscale:
        return multiscale
    output = level["coordinateTransformations"][0]["output"]
    if isinstance(output, Mapping):  # it was a bare name in the drafts
        output = output["name"]
    return {system["name"]: system for system in multiscale["coordinateSystems"]}[output]


def _read_axes(system: Mapping[str, Any], ndim: int) -> tuple[list[str], dict[int, str]]:
    """Return the names of the axes, and the unit of each axis that is measured in a known unit of length."""
    # Axes were bare names in version 0.3, and always these five before that.
    default_axes = "tczyx" if ndim == 5 else ""
    names = []
    units = {}
    for index, axis in enumerate(system.get("axes", default_axes)):
        if not isinstance(axis, dict):
            axis = {"name": axis}
        if axis.get("type") in _NON_SPATIAL_TYPES.values():
            names.append(str(axis["type"]))
        else:
            names.append(str(axis["name"]))
        unit = str(axis.get("unit", ""))
        if millimetres(unit):
            units[index] = unit
    return names, units


def _read_transformation(
    level: Mapping[str, Any], system: Mapping[str, Any], ndim: int
) -> tuple[list[float], list[float]]:
    """Compose the level's transformations, and then the image's, into one scale and one translation."""
    steps = []
    for owner in (level, system):
        for step in owner.get("coordinateTransformations") or ():
            steps += step.get("transformations", [step])  # those of a sequence
    scale = np.ones(ndim)
    shift = np.zeros(ndim)
    for step in steps:
        if step["type"] == "scale":
            scale = scale * step["scale"]
            shift = shift * step["scale"]
        elif step["type"] == "translation":
            shift = shift + step["translation"]
        elif step["type"] != "identity":
            raise ValueError(f"it has a transformation of type {step['type']}, not a scale or a translation")
    return scale.tolist(), shift.tolist()


def _stored_array(array: Any, path: Path) -> StoredArray:
    from densefield.images.formats.zarr_chunks import open_checked

    with decoding(path), without_warnings():
        return open_checked(array, path)


# Writing


def _check_replaceable(path: Path) -> None:
    if not path.exists() or is_store(path):
        return
    if path.is_file() or any(path.iterdir()):
        raise FileExistsError(f"cannot write {path}: it exists and is not a Zarr store. Choose another name.")


def _encode_files(path: Path, image: LazyImage, job: Job) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of the store.

    Zarr writes each piece to memory and not to the disk, because its threads go on writing after one has failed.
    """
    store: dict[str, Any] = {}
    array, layout = _create_array(store, path, image.grid)
    for box, values in stored_pieces(image, layout, array.chunks, job):
        array[box] = values.astype(portable_type(values.dtype), copy=False)
        while store:
            name, buffer = store.popitem()
            yield name, buffer.to_bytes()


def _create_array(store: dict[str, Any], path: Path, image: Image) -> tuple[Any, str]:
    """Put the metadata in `store`, and return the empty array and its layout."""
    zarr = import_extra("zarr", str(path))
    header = image.header
    zarr_format = 2
    if isinstance(header, OmeZarrHeader | PlainZarrHeader):
        zarr_format = header.zarr_format

    needs_ome = path.name.lower().endswith(".ome.zarr") or image.spacing
    if isinstance(header, PlainZarrHeader) and not needs_ome:
        name = header.array
        layout = output_layout(image)
    else:
        if not isinstance(header, OmeZarrHeader):
            header = OmeZarrHeader()
        name = "0"
        layout = result_layout(header.layout.replace("q", ""), image.data.shape)
        zarr.create_group(store, zarr_format=zarr_format, attributes=_ome_metadata(image, header, layout, zarr_format))

    axis_names = list(layout.lower())
    attributes: dict[str, Any] = {}
    text = text_to_embed(image, with_placement=True)
    if text:
        attributes[KEY] = text
    options: dict[str, Any] = {"dimension_names": axis_names}
    if zarr_format == 2:
        attributes["_ARRAY_DIMENSIONS"] = axis_names
        options = {
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
            # Zarr's default has changed between releases, and viewers of version 2 expect Blosc.
            "compressors": {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 1},
        }
    array = zarr.create_array(
        store,
        name=name,
        shape=stored_shape(image, layout),
        dtype=portable_type(image.data.dtype),
        chunks=cubic_chunks(image, layout, _CHUNK_SIDES[image.data.ndim - 1]),
        zarr_format=zarr_format,
        attributes=attributes,
        **options,
    )
    return array, layout


def _ome_metadata(image: Image, source: OmeZarrHeader, layout: str, zarr_format: int) -> dict[str, Any]:
    """Return the group's attributes: OME-Zarr 0.4 in version 2 of Zarr, and 0.5 in version 3."""
    if source.steps and source.spacing == image.spacing:
        multiscale = _multiscale(layout, source.steps, source.translation)
    else:
        multiscale = _multiscale(layout, _steps_from_spacing(image, layout), translation={})
    ome: dict[str, Any] = {"multiscales": [multiscale]}
    if is_colour(image):
        window = {"min": 0, "max": 255, "start": 0, "end": 255}
        channels = [
            {"label": name, "color": code, "active": True, "window": window}
            for name, code in zip(RGB, _RGB_CODES, strict=True)
        ]
        ome["omero"] = {"channels": channels}
    if zarr_format == 2:
        multiscale["version"] = "0.4"
        return ome
    return {"ome": {"version": "0.5", **ome}}


def _steps_from_spacing(image: Image, layout: str) -> Steps:
    factor = 1
    unit = ""
    if spacing_in_millimetres(image):
        factor = 1000
        unit = "micrometer"
    sizes = zip(spatial_axes(layout), image.spacing or (), strict=False)
    return {letter: (float(f"{size * factor:.9g}"), unit) for letter, size in sizes}


def _multiscale(layout: str, steps: Steps, translation: Mapping[str, float]) -> dict[str, Any]:
    axes = []
    scale = []
    for letter in layout.upper():
        name = letter.lower()
        step, unit = steps.get(letter, (1.0, ""))
        axis = {"name": name, "type": _NON_SPATIAL_TYPES.get(name, "space")}
        if unit:
            axis["unit"] = unit
        axes.append(axis)
        scale.append(step)
    transformations = [{"type": "scale", "scale": scale}]
    if any(translation.values()):
        shift = [translation.get(letter, 0.0) for letter in layout.upper()]
        transformations.append({"type": "translation", "translation": shift})
    return {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transformations}]}
