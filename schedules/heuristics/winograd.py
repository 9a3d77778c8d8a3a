"""The regions and the events of Winograd's algorithm, for the window and filter gradient schedulers."""

import itertools
import math
from collections.abc import Iterable

from ..analysis.geometry import Geometry
from ..ir.integers import ceil_div, round_up
from ..ir.machine import get_item_size
from ..microkernels.winograd_tiles import WinogradTiling
from ..microkernels.winograd_transforms import TAPS
from ..templates.winograd_layout import WinogradLayout
from .cost import EventCounts
from .memory_cost import CACHE_WAYS, count_conflicting_lines, estimate_miss_rate, get_overflow_fraction
from .sizes import choose_even_size

# The instructions that transform one point, relative to a tile of size 2.
_POINT_COSTS = frozendict({2: 1, 4: 1.5})
# The transformed inputs of a narrower group are read with shuffles, soon after they were stored.
MIN_GROUP_OUTPUTS = 8


def list_regions(geometry: Geometry, size: int, max_tile_counts: Iterable[int]) -> list[tuple[int, int]]:
    """Return the (band, strip) of even regions with at most so many tiles: whole rows, or parts of one or two."""
    height, width = geometry.rows.outputs, geometry.columns.outputs
    regions = []
    for count in max_tile_counts:
        regions.append((max(count // ceil_div(width, size), 1), count))
        regions += [(2, count // 2)] * (count // 2 < ceil_div(width, size))
    sizes = ((choose_even_size(height, r * size, size), choose_even_size(width, c * size, size)) for r, c in regions)
    return list(dict.fromkeys(sizes))


def count_image_tiles(tiling: WinogradTiling, multiple: int = 1) -> int:
    """Return the tiles of one image, with those of each short region rounded up to `multiple`."""
    rows, columns = (
        [(part.count - 1, ceil_div(part.size, tiling.size)), (1, ceil_div(part.min_size, tiling.size))]
        for part in (tiling.grid.rows, tiling.grid.columns)
    )
    return sum(
        bands * strips * min(round_up(height * width, multiple), tiling.tile_count)
        for (bands, height), (strips, width) in itertools.product(rows, columns)
    )


def count_transform_events(
    counts: EventCounts, layout: WinogradLayout, weight_transforms: float, is_staged: bool
) -> None:
    """Add the transforms of one image's tiles, and of the whole filter `weight_transforms` times."""
    tiling, grid, machine = layout.tiling, layout.tiling.grid, layout.tiling.machine
    geometry, item_size = grid.geometry, get_item_size(grid.geometry.dtype)
    block_count = grid.channels.chunk_count * grid.channels.blocks_per_chunk
    input_vectors, output_vectors, weight_vectors = (
        ceil_div(width, tiling.get_vector_lanes(width))
        for width in (layout.inputs.extents[2], layout.outputs.extents[2], layout.packed_filter.block_width)
    )
    # Each chunk of a group transforms the group's inputs, unless the image is one region.
    repeats = 1 if grid.rows.count * grid.columns.count == 1 else grid.channels.chunks_per_group
    input_vectors *= repeats * ceil_div(geometry.groups, grid.channels.block[0])
    points = tiling.point_count * count_image_tiles(tiling) * (input_vectors + output_vectors * block_count)
    weights = tiling.point_count * block_count * geometry.group_inputs * weight_vectors
    counts["transformed_point"] += (points + weights * weight_transforms) * _POINT_COSTS[tiling.size]
    scratch_bytes, chunk_bytes = (
        item_size * sum(math.prod(image.extents) for image in images)
        for images in ((layout.inputs, layout.outputs), (layout.weights,))
    )
    counts["evicted_point"] += points * get_overflow_fraction(scratch_bytes, machine.l1_bytes // 2, machine.l1_bytes)
    if geometry.channels_last and geometry.groups > 1:
        vectors = geometry.image_elements / machine.get_lane_count(geometry.dtype)
        # The hardware prefetches badly unless a task's channels are a long run in memory.
        is_split = grid.channels.chunk_count > 1
        counts["short_run_access"] += (
            vectors * is_split * estimate_miss_rate(geometry) * 64 / max(grid.channels.chunk_outputs, 32)
        )
    if geometry.channels_last and not is_staged:
        side = range(tiling.side)
        lines = count_conflicting_lines(side, side, geometry.input_strides[1:3], get_item_size(geometry.stored_dtype))
        input_points = tiling.point_count * count_image_tiles(tiling) * input_vectors
        counts["evicted_load"] += input_points * get_overflow_fraction(lines, CACHE_WAYS // 2, CACHE_WAYS)
    counts["narrow_winograd"] += counts["issue"] * (geometry.group_outputs < MIN_GROUP_OUTPUTS)
    counts["winograd_block"] += block_count * grid.rows.count * grid.columns.count * tiling.point_count
    # Every region passes over the chunk's weights.
    visits = weights * grid.rows.count * grid.columns.count
    counts["load"] += visits
    overflow = get_overflow_fraction(scratch_bytes + chunk_bytes, machine.l2_bytes // 2, machine.l2_bytes)
    counts["uncached_weight"] += (visits + points) * overflow


def estimate_transform_size(tiling: WinogradTiling, epilogue_size: int) -> int:
    """Return the number of multiply-adds that take as long to compile as the transforms."""
    inputs, outputs = (
        math.prod(len(tiling.split_axis(a)) for a in axes) for axes in (tiling.input_axes, tiling.output_axes)
    )
    transform_size = tiling.point_count * (tiling.side - TAPS + 1) // 2
    return (inputs + outputs) * transform_size + (2 * tiling.size - 1) ** 2 * epilogue_size // 2
