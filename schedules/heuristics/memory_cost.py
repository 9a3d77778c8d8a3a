"""Estimates of cache behaviour that the cost models of both tiled templates use."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

from ..analysis.geometry import Axis, Geometry
from ..ir.machine import LINE_BYTES

# L1 holds CACHE_WAYS lines whose addresses differ by a multiple of WAY_BYTES.
CACHE_WAYS, WAY_BYTES = 8, 4096
# A batch of images of this size, input and output together, is assumed to come from main memory.
UNCACHED_IMAGE_BYTES = 3 << 20


def estimate_miss_rate(geometry: Geometry) -> float:
    """Return a value from 0.12, for an image that stays in cache, to 1 for one that comes from main memory."""
    return min(0.12 + geometry.image_bytes / UNCACHED_IMAGE_BYTES, 1)


def estimate_stride_penalty(stream_count: float) -> float:
    """Return the relative cost of accessing `stream_count` interleaved streams, which is 0 for one."""
    return math.log(max(stream_count, 1))


@functools.lru_cache(maxsize=1024)
def list_inputs(axis: Axis, output_count: int, has_all_taps: bool = True) -> tuple[int, ...]:
    """Return the inputs that consecutive outputs read away from the padding, through all taps or through one."""
    taps = range(min(axis.taps, 32) if has_all_taps else 1)
    return tuple(sorted({axis.get_input(output, tap) for output in range(output_count) for tap in taps})[: axis.inputs])


@functools.lru_cache(maxsize=4096)
def count_conflicting_lines(
    rows: Sequence[int], columns: Sequence[int], strides: tuple[int, ...], item_size: int
) -> int:
    """Return the maximum number of the pixels' lines that map to one cache set."""
    lines = {(row * strides[0] + column * strides[1]) * item_size // LINE_BYTES for row in rows for column in columns}
    return max(Counter(line % (WAY_BYTES // LINE_BYTES) for line in lines).values())


def get_overflow_fraction(demand: float, capacity: int, saturation: int) -> float:
    """Return 0 if `demand` fits `capacity`, rising linearly to 1 where it exceeds it by `saturation`."""
    return min(max(demand - capacity, 0) / saturation, 1)
