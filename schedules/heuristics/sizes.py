"""Sizes that partition an image's rows, columns and channels evenly."""

import functools

from ..analysis.geometry import Geometry
from ..ir.integers import ceil_div, round_up
from ..ir.machine import Machine, get_item_size

# An image of up to this many pixels is copied whole, a few channels at a time.
SMALL_IMAGE_PIXELS = 256


def list_sizes(max_size: int) -> range:
    return range(1, max_size + 1)


def find_largest_divisor(extent: int, max_size: int) -> int:
    return max(size for size in list_sizes(max_size) if extent % size == 0)


def choose_even_size(extent: int, max_size: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal parts of `extent` that have at most `max_size`, rounded to `multiple`."""
    max_size = extent if max_size >= extent else max(max_size // multiple, 1) * multiple
    return min(round_up(ceil_div(extent, ceil_div(extent, max_size)), multiple), extent)


def choose_even_chunk(geometry: Geometry, channels: int, block: int) -> int:
    """Return about `channels` channels, in whole blocks, such that the last chunk overlaps the previous one little."""
    if channels >= geometry.output_channels:
        return geometry.output_channels
    extent = geometry.group_outputs if channels < geometry.group_outputs else geometry.output_channels
    unit = block if block >= geometry.group_outputs or extent == geometry.group_outputs else geometry.group_outputs
    return min(_choose_units_per_chunk(ceil_div(extent, unit), max(channels // unit, 1)) * unit, extent)


@functools.lru_cache(maxsize=1024)
def _choose_units_per_chunk(unit_count: int, max_units: int) -> int:
    """Minimise the units that are computed, plus an overhead for each chunk, over the 1024 largest sizes."""
    return min(list_sizes(max_units)[-1024:], key=lambda units: round_up(unit_count, units) * (1 + 0.15 / units))


def choose_long_chunk(geometry: Geometry, machine: Machine) -> int:
    """Return the channels to copy of a large NHWC image. Short runs of channels load slowly from main memory."""
    return machine.l2_bytes // (4 * SMALL_IMAGE_PIXELS * get_item_size(geometry.dtype))
