"""A digest by which a copy of a scan is recognised."""

import hashlib

import numpy as np


def scan_digest(image: np.ndarray) -> bytes:
    """Return a digest of a (C, *S) image that is the same in any type, and with its axes flipped or reordered.

    A TIFF or an array does not say how it is turned, so the voxels cannot be brought into one order. What no turn
    changes is the sum over each slice, along each axis. Sums of the values' bits are exact in any order.
    """
    digest = hashlib.sha256()
    for channel in image:
        # The lesser of a profile and its reverse is the same after a flip, and their sorted list after a swap of axes.
        profiles = [min(sums.tobytes(), sums[::-1].tobytes()) for sums in _slice_sums(channel)]
        for profile in sorted(profiles):
            digest.update(hashlib.sha256(profile).digest())
    return digest.digest()


def _slice_sums(channel: np.ndarray) -> list[np.ndarray]:
    """Return the sums along each axis that is longer than 1, since a picture may be stored as a volume."""
    volume = channel.reshape(-1, *channel.shape[-2:])
    slices, rows, columns = (np.zeros(size, "<u8") for size in volume.shape)
    for index, plane in enumerate(volume):
        bits = (plane.astype(np.float32) + np.float32(0)).view(np.uint32)  # adding zero turns -0 into 0
        row_sums = bits.sum(1, np.uint64)
        slices[index] = row_sums.sum()
        rows += row_sums
        columns += bits.sum(0, np.uint64)
    return [sums for sums in (slices, rows, columns) if len(sums) > 1]
