"""Read boxes of a Zarr array, and let no chunk that was cut short reach its decoder.

This is apart from `ome_zarr` because importing it needs the optional zarr package.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest
from zarr.storage import LocalStore, StorePath

from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.lazy import Window

_BLOSC_HEADER_BYTES = 16  # the last four hold the length of the whole chunk
_NO_CHUNK = 2**64 - 1  # the offset that a shard's index gives for a chunk that it lacks


@dataclass(frozen=True)
class ZarrArray:
    """An array in a store.

    Zarr takes absent chunks for empty ones, so each read checks the `metadata` file to see that the store is there.
    """

    array: Any
    metadata: Stamp

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def block(self) -> tuple[int, ...]:
        # A codec around the shards makes Zarr decode each of them whole.
        if self.array.shards and len(self.array.metadata.codecs) > 1:
            return self.array.shards
        return self.array.chunks

    def read(self, box: Window) -> np.ndarray:
        self.metadata.check()
        return self.array[box]


def open_checked(array: Any, path: Path) -> ZarrArray:
    """Open `array`, which was found in the store at `path`, again through a store that checks each chunk's length."""
    store = _CheckedStore(path.absolute(), read_only=True)
    if array.shards:
        sharding = array.metadata.codecs[0]
        if sharding.index_location.value == "start":
            store.leading_index_entries = math.prod(array.shards) // math.prod(array.chunks)
    elif array.compressors:
        store.is_blosc = "blosc" in type(array.compressors[-1]).__name__.lower()
    checked_array = zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))
    metadata_name = ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
    return ZarrArray(checked_array, stamp_of(path / array.path / metadata_name))


class _CheckedStore(LocalStore):
    """A store that refuses a chunk or shard that is cut short.

    Blosc trusts the length in its header, and would decode whatever lies in memory after such a chunk. A shard needs
    checking only if its index comes first, since an index that comes last is the first thing to be lost.
    """

    is_blosc = False
    leading_index_entries = 0

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        buffer = await super().get(key, prototype, byte_range)
        if buffer is not None and len(buffer) < self._minimum_length(buffer.as_numpy_array(), byte_range):
            raise EOFError(f"its chunk {key} is cut short")
        return buffer

    def _minimum_length(self, content: np.ndarray, byte_range: Any) -> int:
        if isinstance(byte_range, RangeByteRequest):
            return byte_range.end - byte_range.start
        if self.is_blosc:
            stated_length = int.from_bytes(content[12:_BLOSC_HEADER_BYTES].tobytes(), "little")
            return max(_BLOSC_HEADER_BYTES, stated_length)
        if self.leading_index_entries and byte_range is None:
            offsets, lengths = np.frombuffer(content, "<u8", 2 * self.leading_index_entries).reshape(-1, 2).T
            ends = (offsets + lengths)[offsets != _NO_CHUNK]
            return int(ends.max(initial=1))
        return 1
