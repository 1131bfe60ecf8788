"""Read boxes of a Zarr array, and let no chunk that was cut short reach its decoder.

Importing this needs the zarr package.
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

_BLOSC_HEADER = 16
_NO_CHUNK = 2**64 - 1


@dataclass(frozen=True)
class ZarrArray:
    """Zarr takes absent chunks for empty ones, so `metadata` shows that the store as a whole is still there."""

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
        is_wrapped = self.array.shards and len(self.array.metadata.codecs) > 1
        return self.array.shards if is_wrapped else self.array.chunks

    def read(self, box: Window) -> np.ndarray:
        self.metadata.check()
        return self.array[box]


def guarded(array: Any, path: Path) -> ZarrArray:
    """`array` was found in the store at `path`."""
    store = _CheckedStore(path.absolute(), read_only=True)
    if not array.shards:
        store.is_blosc = bool(array.compressors) and "blosc" in type(array.compressors[-1]).__name__.lower()
    elif array.metadata.codecs[0].index_location.value == "start":
        store.leading_entries = math.prod(array.shards) // math.prod(array.chunks)
    metadata = path / array.path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
    return ZarrArray(zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path))), stamp_of(metadata))


class _CheckedStore(LocalStore):
    """Blosc trusts the length in its header, and decodes whatever lies in memory after a chunk that was cut short.

    A shard whose index comes last loses that first. `leading_entries` is the length of an index that comes first.
    """

    is_blosc = False
    leading_entries = 0

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is not None and len(found) < self._least_length(found.as_numpy_array(), byte_range):
            raise EOFError(f"its chunk {key} is cut short")
        return found

    def _least_length(self, content: np.ndarray, byte_range: Any) -> int:
        if isinstance(byte_range, RangeByteRequest):
            return byte_range.end - byte_range.start
        if self.is_blosc:
            return max(_BLOSC_HEADER, int.from_bytes(content[12:_BLOSC_HEADER].tobytes(), "little"))
        if self.leading_entries and byte_range is None:
            entries = np.frombuffer(content, "<u8", 2 * self.leading_entries).reshape(-1, 2)
            return int(entries[entries[:, 0] != _NO_CHUNK].sum(axis=1).max(initial=1))
        return 1
