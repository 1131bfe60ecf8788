"""Write OME-Zarr of one level or, to a name without .ome, a plain array if the source was one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from densefield.extras import import_extra
from densefield.images.atomic import remove_folder, write_folder
from densefield.images.axes import result_layout, spatial_axes
from densefield.images.formats.ome_zarr.reading import AXIS_TYPES, OmeZarrHeader, PlainZarrHeader, is_store
from densefield.images.formats.pieces import Job, cubic_chunks, stored_pieces, stored_shape
from densefield.images.formats.stored import output_layout
from densefield.images.formats.voxel_types import is_colour, portable_type
from densefield.images.image import RGB, Image, spacing_in_millimetres
from densefield.images.lazy import LazyImage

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
