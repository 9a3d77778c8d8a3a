"""The registers, code size and events of a filter gradient's plan, for one image."""

import functools
import itertools
import math
from collections.abc import Sequence

from ..analysis.geometry import Axis
from ..ir.integers import ceil_div
from ..ir.machine import LINE_BYTES, get_item_size
from ..microkernels.filter_tile_plan import FilterTilePlan, split_extent, split_taps
from ..templates.filter_gradient import FilterGradientPlan
from ..templates.winograd_gradient import WinogradGradientPlan
from .cost import EventCounts, InputVectors, estimate_channel_vectors, estimate_width_vectors
from .memory_cost import (
    CACHE_WAYS,
    count_conflicting_lines,
    estimate_miss_rate,
    estimate_stride_penalty,
    get_overflow_fraction,
    list_inputs,
)
from .winograd import count_image_tiles, count_transform_events


def fits_registers(tile: FilterTilePlan) -> bool:
    """The registers must hold the accumulators, and each vector of the gradient until its last tap."""
    (rows, columns), knobs, (row_taps, column_taps) = tile.geometry.axes, tile.knobs, tile.tap_counts
    input_vectors, inputs = _estimate_input_vectors(tile), row_taps * column_taps * knobs.inputs
    live_rows = min(ceil_div(row_taps * rows.dilation, rows.stride), knobs.rows)
    live_columns = min(ceil_div(column_taps * columns.dilation, columns.stride), knobs.columns)
    live_pixels = live_rows if knobs.planar else min(live_rows * knobs.columns, live_columns * knobs.rows)
    gradients = live_pixels * ceil_div(tile.vector_count, input_vectors.vector_count)
    temporaries = 1 + (input_vectors.shuffles > 0) + (gradients > 1 and knobs.inputs > 1 and column_taps > 1)
    factors = min(gradients, inputs * input_vectors.vector_count)
    return inputs * tile.vector_count + factors + temporaries <= tile.machine.usable_registers


def estimate_code_size(tile: FilterTilePlan) -> int:
    """Return the number of multiply-adds in the code."""
    geometry, knobs = tile.geometry, tile.knobs
    rows = _count_unrolled_pairs(geometry.rows, knobs.row_taps, knobs.rows, 1, 0)
    columns = _count_unrolled_pairs(geometry.columns, knobs.column_taps, knobs.columns, tile.column_step, 1)
    return rows * columns * sum(span.size for span in tile.input_spans) * tile.vector_count


def count_tile_instructions(tile: FilterTilePlan) -> EventCounts:
    geometry, knobs, counts = tile.geometry, tile.knobs, EventCounts()
    (rows, columns), vectors, input_vectors = geometry.axes, tile.vector_count, _estimate_input_vectors(tile)
    block_count = geometry.count_blocks(knobs.channels)
    pixel_spans = split_extent(rows.outputs, knobs.rows), split_extent(columns.outputs, knobs.columns)
    for (count, row_taps, column_taps, inputs), row_span, column_span in itertools.product(tile.shapes, *pixel_spans):
        repeats = count * block_count * row_span.tile_count * column_span.tile_count
        steps = ceil_div(column_span.size, tile.column_step)
        reads = _count_distinct_inputs(rows, row_span.size, row_taps) * inputs * input_vectors.vector_count
        reads *= steps * column_taps if knobs.planar else _count_distinct_inputs(columns, steps, column_taps)
        pixels, accumulators = row_span.size * steps, row_taps * column_taps * inputs * vectors
        loads = (reads * input_vectors.loads + pixels * vectors) * tile.machine.load_cost
        counts.add_instructions(repeats, accumulators * pixels, loads, reads * input_vectors.shuffles, chain=pixels)
        # All the tiles of a wide group load the gradient, which then comes from L2.
        counts["gradient_load"] += repeats * pixels * vectors * min(geometry.group_inputs / 16, 1)
    counts["rolled_taps"] += counts["issue"] * ((knobs.column_taps == 0) + (knobs.row_taps == 0) / 2)
    is_narrow = not knobs.planar and knobs.channels <= knobs.lanes < geometry.group_outputs
    counts["narrow_block"] += counts["issue"] * is_narrow
    return counts


def count_events(plan: FilterGradientPlan) -> EventCounts:
    if plan.winograd:
        return _count_winograd_events(plan, plan.winograd)
    geometry, machine, knobs, grid = plan.geometry, plan.machine, plan.knobs, plan.grid
    counts, item_size = count_tile_instructions(plan.tile), get_item_size(geometry.dtype)
    lanes = min(machine.get_lane_count(geometry.dtype), geometry.output_channels)
    inputs, outputs = geometry.input_elements / lanes, geometry.output_elements / lanes
    for count, *extents in plan.tile.shapes:
        tile_count = count * geometry.count_blocks(knobs.channels)
        counts["region_row"] += tile_count * ceil_div(geometry.rows.outputs, knobs.rows) * grid.columns.count
        accumulators = math.prod(extents) * plan.tile.vector_count
        visits = tile_count * grid.rows.count * grid.columns.count
        counts["partial_sum_update"] += visits * accumulators * (3 if knobs.planar else 1)
        counts["guard"] += visits * (not (knobs.row_taps and knobs.column_taps))
    # A partial sum that does not fit the cache is reloaded for each region.
    sum_bytes = geometry.tap_count * geometry.group_inputs * knobs.chunk * item_size
    counts["partial_sum_update"] *= 1 + 4 * get_overflow_fraction(sum_bytes, machine.l1_bytes, machine.l2_bytes)
    _count_copies(counts, plan)
    region_bytes = sum(map(math.prod, (grid.input_extents, grid.output_extents))) * item_size
    overflow = get_overflow_fraction(region_bytes, machine.l2_bytes // 2, machine.l2_bytes)
    counts["large_region"] += counts["issue"] * overflow
    if knobs.planar:
        accesses = (inputs + outputs) * estimate_stride_penalty(knobs.rows)
        counts["strided_row_access"] += accesses * estimate_miss_rate(geometry)
        counts["plane_row_access"] += accesses
    if not geometry.channels_last and not knobs.stage:
        counts["strided_inputs"] += counts["issue"] * min(geometry.group_inputs / 32, 1) * (1 if knobs.planar else 0.1)
    if geometry.channels_last and not knobs.planar:
        _count_cache_misses(counts, plan, inputs * (not knobs.stage) + outputs * (not knobs.stage_head))
    return counts


def _count_winograd_events(plan: FilterGradientPlan, winograd: WinogradGradientPlan) -> EventCounts:
    tiling, product, counts = winograd.tiling, winograd.product, EventCounts()
    for event, count in count_tile_instructions(product).items():
        counts[event] += count * tiling.point_count * count_image_tiles(tiling) / tiling.tile_count
    blocks = plan.geometry.count_blocks(plan.knobs.channels) * plan.grid.rows.count * plan.grid.columns.count
    counts["region_row"] += tiling.point_count * blocks * product.tile_count
    counts["partial_sum_update"] += tiling.point_count * blocks * plan.geometry.group_inputs * product.vector_count
    # Several images share a partial sum, which is transformed once.
    count_transform_events(counts, winograd, 0.25, plan.knobs.stage)
    _count_copies(counts, plan)
    return counts


def _count_copies(counts: EventCounts, plan: FilterGradientPlan) -> None:
    geometry, knobs, grid = plan.geometry, plan.knobs, plan.grid
    lanes = min(plan.machine.get_lane_count(geometry.dtype), geometry.output_channels)
    copied = (
        math.prod(grid.input_extents) * grid.region_count * knobs.stage + geometry.output_elements * knobs.stage_head
    )
    counts["transpose" if knobs.planar == geometry.channels_last else "copy"] += copied / lanes


def _count_cache_misses(counts: EventCounts, plan: FilterGradientPlan, in_place_vectors: float) -> None:
    """For an NHWC region that is read in place, once for each block of channels and each tile."""
    geometry, knobs, grid, item_size = plan.geometry, plan.knobs, plan.grid, get_item_size(plan.geometry.stored_dtype)
    accesses = in_place_vectors * estimate_stride_penalty(min(grid.columns.size, 16))
    counts["strided_region_access"] += accesses * estimate_miss_rate(geometry) * 9 / max(geometry.tap_count, 9)
    regions: list[tuple[Sequence[int], Sequence[int], tuple[int, ...]]] = []
    if not knobs.stage:
        pixels = list_inputs(geometry.rows, grid.rows.size), list_inputs(geometry.columns, grid.columns.size)
        regions.append((*pixels, geometry.input_strides[1:3]))
    if not knobs.stage_head:
        regions.append((range(grid.rows.size), range(grid.columns.size), geometry.output_strides[1:3]))
    lines = sum(count_conflicting_lines(*region, item_size) for region in regions)
    loads = sum(len(rows) * len(columns) for rows, columns, _ in regions) * grid.rows.count * grid.columns.count
    loads *= ceil_div(knobs.channels * item_size, LINE_BYTES) * geometry.count_blocks(knobs.channels)
    counts["evicted_load"] += loads * get_overflow_fraction(lines, 2 * CACHE_WAYS, 16)
    counts["thrashed_load"] += loads * get_overflow_fraction(lines, 4 * CACHE_WAYS, 32)
    counts["repeated_load"] += loads * plan.tile.tile_count * get_overflow_fraction(lines, CACHE_WAYS - 1, 8)


def _estimate_input_vectors(tile: FilterTilePlan) -> InputVectors:
    geometry, knobs = tile.geometry, tile.knobs
    if not knobs.planar:
        return estimate_channel_vectors(geometry, tile.machine, knobs.channels, knobs.lanes)
    groups, pixel_stride = geometry.get_block_shape(knobs.channels)[0], 1 if knobs.stage else geometry.input_strides[2]
    return estimate_width_vectors(geometry.columns, tile.machine, groups, knobs.lanes, pixel_stride, tile.tap_counts[1])


@functools.lru_cache(maxsize=1024)
def _count_distinct_inputs(axis: Axis, output_count: int, tap_count: int) -> int:
    return len({axis.get_numerator(*pair) for pair in itertools.product(range(output_count), range(tap_count))})


@functools.lru_cache(maxsize=1024)
def _count_unrolled_pairs(axis: Axis, tap_count: int, tile_size: int, step: int, overhead: int) -> int:
    """Return the (vector, tap) pairs of one axis in the code of all its tap groups and spans."""
    groups = split_taps(axis, tap_count, tile_size)
    return sum(len(g.taps) * (ceil_div(span.size, step) + overhead) for g in groups for span in g.spans) or 1
