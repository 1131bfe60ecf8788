"""Divides a (groups, channels, length) field among programs, along the one axis of a launch that has no small limit."""

import triton
import triton.language as tl

# Channels that share one read of a lattice's tables.
CHANNELS = tl.constexpr(4)


def count_tiles(groups: int, channels: int, length: int, width: int) -> tuple[int]:
    # Not `triton.cdiv`, which takes microseconds on the host.
    return (groups * -(-channels // CHANNELS.value) * -(-length // width),)


@triton.jit
def own_tile(channels: tl.int32, length: tl.int32, WIDTH: tl.constexpr) -> tuple:
    """This program's group and CHANNELS channels, as int64, and its WIDTH indices. The last two may overrun."""
    # Channels vary fastest, so programs that read the same tables run together and find them in the cache.
    across, along = (channels + CHANNELS - 1) // CHANNELS, (length + WIDTH - 1) // WIDTH
    program = tl.program_id(0)
    channel = program % across * CHANNELS + tl.arange(0, CHANNELS)
    index = program // across % along * WIDTH + tl.arange(0, WIDTH)
    return (program // across // along).to(tl.int64), channel.to(tl.int64), index
