"""The instructions, registers and code size of a window plan's tile."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..analysis.geometry import Axis, Span
from ..ir.integers import ceil_div
from ..ir.machine import LINE_BYTES, get_item_size
from ..microkernels.window_tile_plan import WindowTilePlan, split_axis
from ..templates.window import WindowPlan
from .cost import LATENCY, EventCounts, InputVectors, estimate_channel_vectors, estimate_width_vectors
from .memory_cost import get_overflow_fraction


class _AxisSummary(NamedTuple):
    """The spans of one axis that have the same tile size. The means are per tile, and exclude the padding."""

    size: int
    tile_count: int
    span_count: int
    # The mean iterations of the loop over the taps.
    iterations: float
    # The mean (output, tap) pairs, distinct inputs and distinct taps of one iteration.
    pairs: float
    inputs: float
    taps: float


class _Instructions(NamedTuple):
    """For one input of a group, and one iteration of the loops over the taps."""

    arithmetic: float
    input_loads: float
    shuffles: float
    weight_loads: float


def fits_registers(plan: WindowPlan) -> bool:
    limit, value_count = plan.stage.machine.usable_registers, len(plan.stage.window.terms)
    return all(_count_registers(tile, value_count) <= limit for tile in plan.tile.passes)


def count_tile_instructions(counts: EventCounts, plan: WindowPlan) -> None:
    for tile, rows, columns in _iterate_shapes(plan):
        _count_shape(counts, tile, rows, columns, len(plan.stage.window.terms))


def estimate_code_size(plan: WindowPlan) -> int:
    """Return the number of multiply-adds that take as long to compile as the plan."""
    stage, size = plan.stage, 0
    weight = (plan.knobs.inputs + plan.tile.remaining_inputs) * (1 if stage.kind == "product" else 2)
    for tile, rows, columns in _iterate_shapes(plan):
        arithmetic = _count_arithmetic(tile, rows, columns, len(stage.window.terms))
        epilogue = stage.epilogue.instruction_count * math.prod(tile.count_vectors(rows.size, columns.size))
        size += int(rows.span_count * columns.span_count * (arithmetic * weight + epilogue))
    return size


def _iterate_shapes(plan: WindowPlan) -> Iterator[tuple[WindowTilePlan, _AxisSummary, _AxisSummary]]:
    for tile in plan.tile.passes:
        for rows, columns in itertools.product(
            *map(_summarize_axis, tile.geometry.axes, tile.size, tile.unrolled, strict=True)
        ):
            yield tile, rows, columns


@functools.lru_cache(maxsize=1024)
def _summarize_axis(axis: Axis, tile_size: int, is_unrolled: bool) -> list[_AxisSummary]:
    def count_span(span: Span) -> tuple[float, ...]:
        if not is_unrolled:
            return min(axis.taps, axis.inputs * axis.divisor) / axis.period, span.size, span.size, 1
        pairs = [pair for pair in itertools.product(span.first_tile, range(axis.taps)) if axis.has_input(*pair)]
        return 1, len(pairs), len({axis.get_input(*pair) for pair in pairs}), len({tap for _, tap in pairs})

    spans_by_size, summaries = defaultdict(list), []
    for span in split_axis(axis, tile_size, is_unrolled):
        spans_by_size[span.size].append(span)
    for size, spans in spans_by_size.items():
        weights = [span.tile_count for span in spans]
        means = (math.sumprod(weights, values) / sum(weights) for values in zip(*map(count_span, spans), strict=True))
        summaries.append(_AxisSummary(size, sum(weights), len(spans), *means))
    return summaries


def _estimate_input_vectors(tile: WindowTilePlan) -> InputVectors:
    geometry, knobs = tile.geometry, tile.knobs
    if not tile.is_along_width:
        return estimate_channel_vectors(geometry, tile.machine, knobs.channels, knobs.lanes)
    shared_taps = tile.unrolled_taps[1] if knobs.share == "all" else 1
    if tile.deinterleaves_inputs and geometry.group_inputs == 1 and geometry.columns.outputs >= knobs.lanes:
        # One load of two vectors provides two taps, and each other tap is a shift.
        return InputVectors(tile.block_shape[0], 2 / shared_taps, 1 - 2 / shared_taps)
    vector_count, pixel_stride = 1, geometry.group_inputs + (geometry.group_outputs > 1)
    if tile.is_planar:
        vector_count, pixel_stride = tile.block_shape[0], 1
    return estimate_width_vectors(geometry.columns, tile.machine, vector_count, knobs.lanes, pixel_stride, shared_taps)


def _count_live_accumulators(tile: WindowTilePlan, vectors: tuple[int, int, int], inputs: InputVectors) -> int:
    (row_vectors, column_vectors, channel_vectors), rows = vectors, tile.geometry.rows
    if not all(tile.unrolled) or tile.geometry.group_inputs > 1 or tile.knobs.share != "all":
        return row_vectors * column_vectors * channel_vectors
    # The input is loaded row by row, and an accumulator is live only during the rows of its window.
    live_rows = min(row_vectors, ceil_div(rows.window_extent * rows.divisor, rows.stride))
    return live_rows * column_vectors * ceil_div(channel_vectors, inputs.vector_count)


def _count_registers(tile: WindowTilePlan, value_count: int) -> float:
    (rows, columns), knobs = tile.geometry.axes, tile.knobs
    vectors = row_vectors, column_vectors, channel_vectors = tile.count_vectors(*tile.size)
    if math.prod(vectors) > 4 * tile.machine.registers:
        return math.inf
    input_vectors = _estimate_input_vectors(tile)
    accumulators = _count_live_accumulators(tile, vectors, input_vectors)
    if tile.kind != "product":
        if rows.window_extent == 1 and all(tile.unrolled):
            accumulators = min(accumulators, columns.window_extent * columns.period * rows.period)
        return accumulators * (1.3 if tile.kind == "maximum" else value_count) + 4
    # Either the weights or the inputs stay in registers while the others are loaded one at a time.
    vectors_per_input = ceil_div(channel_vectors, input_vectors.vector_count)
    if 0 < input_vectors.shuffles < 1 and not tile.is_along_width:
        # A vector that blends two groups keeps the broadcasts of both live.
        return accumulators + channel_vectors * math.prod(tile.unrolled_taps) + 3
    row_taps, column_taps = tile.unrolled_taps[0], 1 if knobs.share == "down" else tile.unrolled_taps[1]
    weights: float = vectors_per_input
    inputs: float = row_vectors * column_vectors
    if knobs.share != "none":
        live_column_taps = column_taps if row_taps > 1 else min(column_taps, column_vectors * columns.stride)
        if tile.deinterleaves_inputs and column_vectors > 1:
            # Each vector takes all of its taps before the next one starts.
            live_column_taps = column_taps
        weights *= min(row_taps, row_vectors * rows.stride) * live_column_taps
        inputs = math.inf if row_taps > 1 else inputs * columns.stride
        if vectors_per_input > 1 and row_taps == 1:
            # Each vector of weights is multiplied by all the inputs, so all of them are live.
            width = column_vectors * column_taps if tile.is_along_width else columns.get_input_extent(column_vectors)
            inputs = row_vectors * width
    if tile.machine.multiplies_by_lane:
        weights = weights / knobs.lanes + 1 if tile.is_along_width else weights * knobs.inputs
        if knobs.inputs > 1 and not tile.is_along_width and knobs.share == "all" and row_taps == 1:
            # A vector of inputs is live until all its lanes have been multiplied by all the taps.
            inputs = row_vectors * columns.get_input_extent(column_vectors)
    return accumulators + min(weights, inputs) + 1 + (input_vectors.shuffles > 0.5)


def _convert_to_vectors(
    tile: WindowTilePlan, rows: _AxisSummary, columns: _AxisSummary, vectors: tuple[int, int, int]
) -> tuple[float, float, float, float]:
    """Return the pairs and the inputs of `rows`, then those of `columns`, counted in vectors instead of pixels."""
    if not tile.is_along_width:
        return rows.pairs, rows.inputs, columns.pairs, columns.inputs
    column_pairs = vectors[1] * columns.taps / min(tile.geometry.columns.period, columns.size)
    if vectors[0] == rows.size:
        return rows.pairs, rows.inputs, column_pairs, column_pairs
    row_pairs = rows.taps / min(tile.geometry.rows.period, rows.size)
    return row_pairs, row_pairs, column_pairs, column_pairs


def _count_arithmetic(tile: WindowTilePlan, rows: _AxisSummary, columns: _AxisSummary, value_count: int) -> float:
    vectors = row_vectors, column_vectors, channel_vectors = tile.count_vectors(rows.size, columns.size)
    row_pairs, input_rows, column_pairs, input_columns = _convert_to_vectors(tile, rows, columns, vectors)
    if not tile.is_pooling:
        return row_pairs * column_pairs * channel_vectors * (1.5 * value_count if tile.kind == "other" else 1)
    if columns.taps <= 1:
        operations = _count_shared_operations(row_pairs, input_rows, row_vectors)
        return channel_vectors * column_vectors * (operations + (rows.iterations > 1) * row_vectors)
    per_row = input_columns - column_vectors
    if not tile.is_along_width:
        per_row = _count_shared_operations(column_pairs, input_columns, column_vectors)
    return channel_vectors * (
        input_rows * per_row + (row_pairs - (rows.iterations == 1) * row_vectors) * column_vectors
    )


def _count_shared_operations(pairs: float, inputs: float, outputs: int) -> float:
    """Overlapping windows take a prefix and a suffix for each input, if that is fewer than reducing each window."""
    return max(min(pairs - outputs, inputs + outputs), 0)


def _count_iteration(
    tile: WindowTilePlan, rows: _AxisSummary, columns: _AxisSummary, input_vectors: InputVectors, value_count: int
) -> _Instructions:
    knobs, vectors = tile.knobs, tile.count_vectors(rows.size, columns.size)
    row_pairs, input_rows, column_pairs, input_columns = _convert_to_vectors(tile, rows, columns, vectors)
    inputs = input_vectors.vector_count * (row_pairs if knobs.share == "none" else input_rows)
    inputs *= input_columns if knobs.share == "all" else column_pairs
    loads, weights = input_vectors.loads, 0.0
    if tile.kind == "product":
        weights_per_load = knobs.lanes if tile.machine.multiplies_by_lane and tile.is_planar else 1
        weights = vectors[2] * rows.taps * columns.taps / weights_per_load
    if tile.is_along_width and tile.geometry.columns.stride > 1 and knobs.share != "all":
        # Adjacent taps would otherwise select their lanes from the same loads.
        loads *= 1.4
    has_adjacent_taps = columns.taps > 1 and abs(tile.geometry.columns.dilation) == 1
    if tile.is_planar and tile.machine.needs_static_schedule and knobs.share == "all" and has_adjacent_taps:
        # The taps of a row shift lanes from the next vector, so the last vector needs one more load.
        loads += 1 / (vectors[1] * columns.taps)
    if tile.machine.vector_bytes == LINE_BYTES and not tile.is_along_width:
        # NumPy aligns arrays to 16 bytes, so such a vector spans two cache lines unless it has been copied.
        loads *= 1 if knobs.stage or tile.block_shape[0] == 1 else 1.5
        weights *= 1 if knobs.pack else 1.5
    arithmetic = _count_arithmetic(tile, rows, columns, value_count)
    if tile.has_paired_vectors(columns.size):
        inputs /= 2
    return _Instructions(arithmetic, inputs * loads, inputs * input_vectors.shuffles, weights)


def _count_shape(
    counts: EventCounts, tile: WindowTilePlan, rows: _AxisSummary, columns: _AxisSummary, value_count: int
) -> None:
    """Add the instructions of all the tiles of one size."""
    geometry, machine, knobs = tile.geometry, tile.machine, tile.knobs
    tile_count = rows.tile_count * columns.tile_count * geometry.count_blocks(knobs.channels)
    vectors, input_vectors = tile.count_vectors(rows.size, columns.size), _estimate_input_vectors(tile)
    arithmetic, loads, shuffles, weights = _count_iteration(tile, rows, columns, input_vectors, value_count)
    accumulators, iterations = math.prod(vectors), rows.iterations * columns.iterations * geometry.group_inputs
    chain = arithmetic / accumulators
    if iterations == 1:
        chain = arithmetic / _count_live_accumulators(tile, vectors, input_vectors)
        if not machine.needs_static_schedule:
            # Out-of-order execution overlaps the chains of later accumulators, within its window.
            chain = chain * arithmetic / (arithmetic + 40)
    if geometry.is_half and not knobs.stage:
        shuffles += loads * (2 if geometry.stored_dtype == "bfloat16" else 1)
    repeats, previous_issue = tile_count * iterations, counts["issue"]
    counts.add_instructions(repeats, arithmetic, (loads + weights) * machine.load_cost, shuffles, chain)
    issue = counts["issue"] - previous_issue
    counts["guard"] += tile_count * (not all(tile.unrolled))
    counts["store"] += tile_count * accumulators
    # A loop iteration costs about as much as a load.
    counts["load"] += repeats / knobs.inputs
    if tile.is_planar:
        # A partial vector takes more shuffles, especially if its inputs are not contiguous.
        axis, full_width = geometry.columns, knobs.lanes * geometry.columns.period
        is_partial = columns.size < full_width or (axis.period > 1 and columns.size % full_width > 0)
        counts["partial_vector"] += issue * is_partial * min(axis.stride, 3)
        counts["multi_row_vector"] += issue * (2 * columns.size <= knobs.lanes)
        counts["single_plane"] += issue * (knobs.channels == 1 < geometry.group_inputs)
    elif geometry.group_inputs == 1:
        counts["unpacked_weight_load"] += repeats * weights * (not knobs.pack)
    else:
        # Every tile loads its block's weights, which must leave space in L2 for the inputs.
        block_bytes = geometry.tap_count * geometry.group_inputs * knobs.channels * get_item_size(geometry.dtype)
        capacity = machine.l2_bytes // 4
        counts["load"] += 2 * repeats * weights * get_overflow_fraction(block_bytes, capacity, capacity)
        counts["narrow_block"] += issue * (knobs.channels <= knobs.lanes < geometry.group_outputs)
        is_latency_bound = knobs.share == "all" and geometry.tap_count > 1 and accumulators < 2 * LATENCY
        counts["few_accumulators"] += issue * is_latency_bound
