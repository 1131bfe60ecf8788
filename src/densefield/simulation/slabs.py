"""Cut volumes into runs of consecutive slices, the same number from each."""

from collections.abc import Sequence

SLAB_SLICES = 32


def equal_slabs(depths: Sequence[int]) -> list[list[range]]:
    """The slabs of each volume, given its number of slices.

    The thinnest volume is used whole. A thicker one gives slabs of the same sizes, spread from end to end.

    >>> equal_slabs([64, 100])
    [[range(0, 32), range(32, 64)], [range(0, 32), range(68, 100)]]
    """
    used = min(depths)
    # Validation needs a second case, but a slab of one slice would be read back as 2D.
    count = max(round(used / SLAB_SLICES), 2 if used >= 4 else 1)
    edges = [used * index // count for index in range(count + 1)]

    def slab(index: int, depth: int) -> range:
        skipped = (depth - used) * index // max(count - 1, 1)
        return range(edges[index] + skipped, edges[index + 1] + skipped)

    return [[slab(index, depth) for index in range(count)] for depth in depths]
