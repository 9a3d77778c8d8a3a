"""The events that a window plan's copies and its access order cause, in addition to its tile's instructions."""

from ..ir.integers import ceil_div
from ..ir.machine import LINE_BYTES, get_item_size
from ..templates.window import WindowPlan
from .cost import EventCounts
from .memory_cost import (
    CACHE_WAYS,
    count_conflicting_lines,
    estimate_miss_rate,
    estimate_stride_penalty,
    get_overflow_fraction,
    list_inputs,
)
from .window_tasks import WIDE_CHUNK, can_split_channels, get_min_chunk


def count_copies(counts: EventCounts, plan: WindowPlan, lanes: int) -> None:
    geometry, knobs, (inputs, outputs) = plan.stage.geometry, plan.knobs, _count_image_vectors(plan, lanes)
    # Every chunk of a wide group's outputs copies the group's inputs again.
    chunk_count = (
        plan.grid.channels.chunks_per_group if knobs.winograd else ceil_div(geometry.group_outputs, WIDE_CHUNK)
    )
    counts["transpose" if knobs.transpose else "copy"] += inputs * knobs.stage * chunk_count + outputs * knobs.transpose
    if knobs.pack and not plan.stage.has_constant_filter:
        counts["copy"] += geometry.tap_count * geometry.group_inputs * geometry.output_channels / lanes
    counts["copy"] += knobs.separate * outputs / 2


def count_memory_events(counts: EventCounts, plan: WindowPlan, lanes: int) -> None:
    """Add to `counts`, which must already have the tile's instructions."""
    geometry, knobs, columns = plan.stage.geometry, plan.knobs, plan.tile.size[1]
    count_copies(counts, plan, lanes)
    if knobs.scatter:
        return
    if geometry.group_inputs > 1 and not geometry.channels_last and not knobs.stage:
        # Each input is in a separate line, and too many lines are evicted before the next tile.
        overflow = get_overflow_fraction(geometry.group_inputs, 64, 128)
        counts["strided_inputs"] += counts["issue"] * overflow * (3 if geometry.tap_count == 1 else 1) / min(columns, 8)
    if not knobs.transpose:
        _count_evictions(counts, plan, lanes)
        _count_strided_accesses(counts, plan, lanes, *_count_image_vectors(plan, lanes))


def _count_image_vectors(plan: WindowPlan, lanes: int) -> tuple[float, float]:
    geometry = plan.stage.geometry
    width = min(lanes, geometry.output_channels)
    return geometry.input_elements / width, geometry.output_elements / width


def _count_strided_accesses(counts: EventCounts, plan: WindowPlan, lanes: int, inputs: float, outputs: float) -> None:
    """`inputs` and `outputs` are the vectors of one image."""
    geometry, knobs, (rows, columns) = plan.stage.geometry, plan.knobs, plan.tile.size
    miss_rate = estimate_miss_rate(geometry)
    if geometry.group_inputs > 1:
        if geometry.channels_last and geometry.groups > 1 and not knobs.stage and miss_rate > 0.5:
            counts["strided_group_access"] += inputs * estimate_stride_penalty(rows * columns) * miss_rate
        return
    input_rows = len(list_inputs(geometry.rows, rows))
    if plan.tile.is_planar:
        is_whole_plane = (rows, columns) == (geometry.rows.outputs, geometry.columns.outputs)
        plane_penalty = estimate_stride_penalty(1 if is_whole_plane else knobs.channels)
        counts["strided_plane_access"] += (inputs + outputs) * plane_penalty
        accesses = (inputs + outputs) * estimate_stride_penalty(rows) + inputs * max(input_rows - 10, 0) / 4
        counts["strided_row_access"] += accesses * miss_rate
        return
    in_place = (inputs * (not knobs.stage) + outputs) * estimate_stride_penalty(columns / geometry.columns.period)
    counts["strided_column_access"] += in_place * miss_rate
    counts["output_row_access"] += outputs * max(rows - 4, 0) / 4 * miss_rate
    counts["partial_line"] += (inputs + outputs) * (knobs.channels * get_item_size(geometry.stored_dtype) < LINE_BYTES)
    if knobs.stage and geometry.channels_last and can_split_channels(geometry, lanes):
        counts["shared_pixel_store"] += outputs * min(8 * get_min_chunk(lanes) / geometry.output_channels, 1)
    if not knobs.stage:
        # The rows that two bands share are evicted from L1 between them.
        counts["load"] += inputs * input_rows * geometry.rows.divisor / (rows * geometry.rows.stride)
        counts["strided_row_access"] += inputs * max(input_rows - 8, 0) / 4 * miss_rate


def _count_evictions(counts: EventCounts, plan: WindowPlan, lanes: int) -> None:
    """A tile's lines may evict each other before it, or the next tile, has finished with them."""
    geometry, knobs, tile = plan.stage.geometry, plan.knobs, plan.tile
    item_size, input_strides = get_item_size(geometry.stored_dtype), geometry.input_strides[1:3]
    reader, (rows, columns) = tile.passes[0], tile.passes[-1].size
    if geometry.group_inputs > 1:
        # Outputs are accessed only once, but the weights pass through every set.
        lines = 3
    else:
        output_columns = range(1 if tile.is_planar else columns)
        lines = count_conflicting_lines(range(rows), output_columns, geometry.output_strides[1:3], item_size)
        if tile.kind == "product" and not (knobs.pack or tile.is_planar):
            taps = map(range, tile.unrolled_taps)
            lines += count_conflicting_lines(*taps, plan.stage.window.filter_strides[:2], item_size)
    if not knobs.stage:
        axes, is_shared = (
            reader.geometry.axes,
            [is_unrolled and knobs.share != "none" for is_unrolled in reader.unrolled],
        )
        live_rows, live_columns = map(list_inputs, axes, reader.size, is_shared, strict=True)
        lines += count_conflicting_lines(live_rows, (0,) if tile.is_planar else live_columns, input_strides, item_size)
        if geometry.group_inputs == 1 and not tile.is_planar:
            input_rows, input_columns = map(list_inputs, axes, reader.size, strict=True)
            tile_count = ceil_div(axes[0].outputs, reader.size[0]) * ceil_div(axes[1].outputs, reader.size[1])
            loads = tile_count * len(input_rows) * len(input_columns) * geometry.output_channels / lanes
            conflicts = count_conflicting_lines(input_rows, input_columns, input_strides, item_size)
            counts["evicted_load"] += loads * get_overflow_fraction(conflicts, CACHE_WAYS - 1, 6)
    counts["cache_conflict"] += counts["issue"] * get_overflow_fraction(lines, CACHE_WAYS, 14)
