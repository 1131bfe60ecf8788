"""The components of a result that is stored in tiles: the twins of `keep_largest` and `sum_labels`.

The components within one tile are its pieces. Pieces that touch across the tiles' borders are one component.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from densefield.images.image import Image
from densefield.images.lazy import Voxels, Window, whole
from densefield.images.windows import split
from densefield.metrics.components import label_components
from densefield.model.config import ModelConfig
from densefield.model.postprocessing import classes_to_clean, label_image, set_to_background
from densefield.tiling.job import TiledJob
from densefield.tiling.store import TileStore

_BYTES_PER_VOXEL = 40


class _Pieces(NamedTuple):
    """The pieces of one tile or of all, numbered from 0. Voxels are flat indices in the whole result."""

    groups: np.ndarray  # each keeps one component: a label or, in a stack of pictures, a label in one picture
    sizes: np.ndarray
    first_voxels: np.ndarray
    border_voxels: np.ndarray
    border_pieces: np.ndarray


def keep_largest_in_tiles(
    job: TiledJob, config: ModelConfig, header: Image, labels: TileStore, probabilities: TileStore | None
) -> None:
    """Rewrite the tiles that hold other components. If this is stopped, running it again gives the same result."""
    shape = labels.shape[1:]
    classes = classes_to_clean(config, len(shape))
    if not classes:
        return
    store = _LabelTiles.of(
        config, header, labels, [[index] for index in classes], is_pictures=config.takes_as_pictures(shape)
    )
    tiles = split(whole(shape), labels.tile)
    bytes_each = math.prod(labels.tile) * (_BYTES_PER_VOXEL + 8 * len(config.label_values))
    pieces, offsets = _joined(job.run("Finding components", store.pieces, tiles, bytes_each))
    is_kept = _is_in_largest(pieces, shape)

    to_rewrite = []
    kept_by_corner = {}
    for tile, is_kept_here in zip(tiles, np.split(is_kept, offsets[1:-1]), strict=True):
        if not is_kept_here.all():
            to_rewrite.append(tile)
            kept_by_corner[_corner(tile)] = np.flatnonzero(is_kept_here)
    job.run("Removing components", partial(store.keep, kept_by_corner, probabilities), to_rewrite, bytes_each)


def sum_labels_in_tiles(
    job: TiledJob, config: ModelConfig, header: Image, labels: TileStore, image: Voxels
) -> np.ndarray:
    """Return what `sum_labels` would for each label or region that the model reports."""
    sets = [np.flatnonzero(row).tolist() for row in config.membership]
    if not config.regions:
        return _sum_in_tiles(job, _LabelTiles.of(config, header, labels, sets, is_pictures=False), image)
    # A voxel is in one piece at a time, and regions overlap.
    stores = [_LabelTiles.of(config, header, labels, [classes], is_pictures=False) for classes in sets]
    return np.vstack([_sum_in_tiles(job, store, image) for store in stores])


def _sum_in_tiles(job: TiledJob, store: "_LabelTiles", image: Voxels) -> np.ndarray:
    labels = store.labels
    shape = labels.shape[1:]
    bytes_each = math.prod(labels.tile) * (_BYTES_PER_VOXEL + 8 * image.shape[0])
    by_tile = job.run("Measuring", partial(store.measure, image), split(whole(shape), labels.tile), bytes_each)
    pieces, _ = _joined([pieces for pieces, _ in by_tile])
    _, first_pieces = np.unique(_components(pieces, shape), return_index=True)
    components = np.bincount(pieces.groups[first_pieces], minlength=len(store.values))
    voxels = np.bincount(pieces.groups, pieces.sizes, minlength=len(store.values))
    return np.column_stack([components, voxels, sum(totals for _, totals in by_tile)])


def _joined(by_tile: Sequence[_Pieces]) -> tuple[_Pieces, np.ndarray]:
    """Return all tiles' pieces in one numbering, and the number at which each tile's start."""
    offsets = np.cumsum([0, *(len(pieces.sizes) for pieces in by_tile)])
    renumbered = []
    for pieces, offset in zip(by_tile, offsets, strict=False):
        renumbered.append(pieces._replace(border_pieces=pieces.border_pieces + offset))
    fields = [np.concatenate(parts) for parts in zip(*renumbered, strict=True)]
    return _Pieces(*fields), offsets


@dataclass(frozen=True)
class _LabelTiles:
    """`values` has the labels of each group as single voxels of the store, in which a colour has three channels."""

    labels: TileStore
    background: np.ndarray
    values: Sequence[Sequence[np.ndarray]]
    is_pictures: bool

    @classmethod
    def of(
        cls, config: ModelConfig, header: Image, labels: TileStore, sets: Sequence[Sequence[int]], is_pictures: bool
    ) -> Self:
        voxel = (1,) * (len(labels.shape) - 1)
        indices = range(len(config.label_values))
        stored = [label_image(config, header, np.full(voxel, index, np.uint8)).data for index in indices]
        return cls(labels, stored[0], [[stored[index] for index in classes] for classes in sets], is_pictures)

    def measure(self, image: Voxels, tile: Window) -> tuple[_Pieces, np.ndarray]:
        """Return the tile's pieces, and the (values, channels) sums of the image."""
        labels = self.labels.read(tile)
        intensities = image.read(tile)
        totals = [intensities[:, _mask(labels, value)].sum(1, dtype=float) for value in self.values]
        return self._pieces_of(labels, tile), np.array(totals)

    def pieces(self, tile: Window) -> _Pieces:
        return self._pieces_of(self.labels.read(tile), tile)

    def _pieces_of(self, labels: np.ndarray, tile: Window) -> _Pieces:
        piece_map, groups = self._piece_map(labels, tile)
        is_piece = piece_map >= 0
        _, first, sizes = np.unique(piece_map[is_piece], return_index=True, return_counts=True)
        first_voxels = self._in_result(np.flatnonzero(is_piece)[first], piece_map.shape, tile)

        interior = [slice(1, -1)] * len(tile)
        if self.is_pictures:
            interior[0] = slice(None)
        is_piece[*interior] = False
        border_voxels = self._in_result(np.flatnonzero(is_piece), piece_map.shape, tile)
        return _Pieces(groups, sizes, first_voxels, border_voxels, piece_map[is_piece])

    def keep(
        self, kept_by_corner: Mapping[tuple[int, ...], np.ndarray], probabilities: TileStore | None, tile: Window
    ) -> None:
        labels = self.labels.read(tile)
        piece_map, _ = self._piece_map(labels, tile)
        is_removed = (piece_map >= 0) & ~np.isin(piece_map, kept_by_corner[_corner(tile)])
        if probabilities is not None:  # first, since it is the labels that show what is left to do
            scores = probabilities.read(tile)
            set_to_background(scores, is_removed)
            probabilities.write(tile, scores)
        self.labels.write(tile, np.where(is_removed, self.background, labels))

    def _piece_map(self, labels: np.ndarray, tile: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the piece of each voxel, which is −1 where there is none, and the group of each piece."""
        piece_map = np.full(labels.shape[1:], -1, np.int32)
        parts = {0: slice(None)}
        if self.is_pictures:
            parts = {tile[0].start + index: slice(index, index + 1) for index in range(len(piece_map))}
        groups: list[int] = []
        for (picture, part), (index, value) in product(parts.items(), enumerate(self.values)):
            mask = _mask(labels[:, part], value)
            components, count = label_components(mask)
            piece_map[part][mask] = components[mask] - 1 + len(groups)
            groups += [picture * len(self.values) + index] * count
        return piece_map, np.array(groups, np.int64)

    def _in_result(self, voxels: np.ndarray, shape: tuple[int, ...], tile: Window) -> np.ndarray:
        positions = np.add(np.unravel_index(voxels, shape), np.array(_corner(tile))[:, None])
        return np.ravel_multi_index(tuple(positions), self.labels.shape[1:])


def _mask(labels: np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    mask = np.zeros(labels.shape[1:], bool)
    for value in values:
        mask |= (labels == value).all(0)
    return mask


def _is_in_largest(pieces: _Pieces, shape: tuple[int, ...]) -> np.ndarray:
    """Tell for each piece whether it is part of its group's largest component. Of equals, that is the first."""
    if len(pieces.sizes) == 0:
        return np.zeros(0, bool)
    components = _components(pieces, shape)
    component_sizes = np.bincount(components, pieces.sizes)[components]
    ranking = np.lexsort((pieces.first_voxels, -component_sizes, pieces.groups))
    _, group_starts = np.unique(pieces.groups[ranking], return_index=True)
    return np.isin(components, components[ranking[group_starts]])


def _components(pieces: _Pieces, shape: tuple[int, ...]) -> np.ndarray:
    """Return the component of each piece."""
    count = len(pieces.sizes)
    order = pieces.border_voxels.argsort()
    owners = pieces.border_pieces[order]
    # With a margin around the result, no step from a voxel wraps round to the next row.
    padded_shape = np.add(shape, 2)
    positions = np.array(np.unravel_index(pieces.border_voxels[order], shape))
    voxels = np.ravel_multi_index(tuple(positions + 1), padded_shape)
    strides = [math.prod(padded_shape[axis + 1 :]) for axis in range(len(shape))]

    links = sparse.csr_array((count, count), dtype=bool)
    for direction in product((-1, 0, 1), repeat=len(shape)):
        step = int(np.dot(direction, strides))
        if step <= 0:  # the link is found from its other end
            continue
        places = np.searchsorted(voxels, voxels + step).clip(max=len(voxels) - 1)
        neighbours = owners[places]
        is_link = (voxels[places] == voxels + step) & (pieces.groups[owners] == pieces.groups[neighbours])
        ends = (owners[is_link], neighbours[is_link])
        links += sparse.csr_array((is_link[is_link], ends), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def _corner(tile: Window) -> tuple[int, ...]:
    return tuple(side.start for side in tile)
