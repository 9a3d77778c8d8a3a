"""Default tile and block sizes for the loops of a `LoopNest`."""

import math
from collections.abc import Sequence

from ..analysis.loop_nest import Loop, LoopNest
from ..ir.integers import ceil_div, round_down_to_power_of_two
from ..microkernels.tiling import clamp_to_extent


def choose_tile_sizes(nest: LoopNest, loops: Sequence[Loop], lane_count: int) -> list[int]:
    """Return the sizes of a tile of up to `lane_count` points that is contiguous in the iteration order of `loops`."""
    sizes = [1] * len(loops)
    for index, loop in reversed(list(enumerate(loops))):
        # Lanes that span a loop with a varying stride are gathered, which only pays to fill a short vector.
        if nest.has_side_effects or (not nest.has_constant_strides(loop) and math.prod(sizes) > 2):
            break
        if nest.writes[0].get_stride(loop) is None and index < len(loops) - 1:
            break
        available = lane_count // math.prod(sizes)
        if not isinstance(loop.extent, int) or loop.extent > available:
            sizes[index] = round_down_to_power_of_two(available)
            break
        sizes[index] = max(loop.extent, 1)
    return sizes


def choose_block_sizes(loops: Sequence[Loop], tile_sizes: Sequence[int], point_count: int) -> list[int]:
    """Return the sizes of a block of about `point_count` points that completes the inner loops first."""
    sizes = list(tile_sizes)
    for index, loop in reversed(list(enumerate(loops))):
        available = max(point_count * sizes[index] // math.prod(sizes), sizes[index])
        sizes[index] = divide_evenly(loop, available)
        if not isinstance(loop.extent, int) or sizes[index] < loop.extent:
            break
    return sizes


def divide_evenly(loop: Loop, max_size: int) -> int:
    """Return the size of the fewest equal blocks of at most `max_size`."""
    if not isinstance(loop.extent, int) or loop.extent <= max_size:
        return clamp_to_extent(max_size, loop)
    return ceil_div(loop.extent, ceil_div(loop.extent, max_size))
