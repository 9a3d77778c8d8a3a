"""The taps, inputs and vectors of a filter gradient's tiles. The emitter and the cost model both read them here."""

import functools
import itertools
from dataclasses import dataclass
from functools import cached_property

from ..analysis.geometry import Axis, Geometry, Span
from ..ir.integers import ceil_div
from ..ir.machine import Machine
from .knobs import FilterKnobs
from .lanes import Lane, Vector, split_into_vectors, swap_middle_quarters


@dataclass(frozen=True)
class TapGroup:
    """The taps of one axis that a tile unrolls, and the spans of the outputs that it passes over."""

    taps: range
    spans: list[Span]


@dataclass(frozen=True, eq=False)
class FilterTilePlan:
    """Pairs are (rows, columns). The heuristics create many plans for one stage, so every property is lazy."""

    geometry: Geometry
    machine: Machine
    knobs: FilterKnobs

    @property
    def size(self) -> tuple[int, int]:
        """The pixels that one basic block unrolls."""
        return self.knobs.rows, self.knobs.columns

    @property
    def tap_counts(self) -> tuple[int, int]:
        return self.knobs.row_taps or 1, self.knobs.column_taps or 1

    @property
    def unrolled_taps(self) -> tuple[int, int]:
        """The taps of all the tiles together, or 1 for an axis whose taps are in a loop."""
        geometry, knobs = self.geometry, self.knobs
        return geometry.rows.taps if knobs.row_taps else 1, geometry.columns.taps if knobs.column_taps else 1

    @property
    def tap_groups(self) -> tuple[list[TapGroup], list[TapGroup]]:
        """An axis has none if its taps are in a loop."""
        geometry, knobs = self.geometry, self.knobs
        return (
            split_taps(geometry.rows, knobs.row_taps, knobs.rows),
            split_taps(geometry.columns, knobs.column_taps, knobs.columns),
        )

    @property
    def input_spans(self) -> list[Span]:
        return split_extent(self.geometry.group_inputs, self.knobs.inputs)

    @property
    def column_step(self) -> int:
        """The columns in one vector."""
        return self.knobs.lanes if self.knobs.planar else 1

    @property
    def vector_count(self) -> int:
        """The accumulators for one tap and one input."""
        return self.knobs.channels if self.knobs.planar else ceil_div(self.knobs.channels, self.knobs.lanes)

    @cached_property
    def vectors(self) -> list[Vector]:
        geometry, lanes = self.geometry, self.knobs.lanes
        channels = itertools.product(*map(range, geometry.get_block_shape(self.knobs.channels)))
        block = [Lane(0, 0, *channel) for channel in channels]
        if not self.knobs.planar:
            return split_into_vectors(block, lanes)
        vectors = [tuple(lane._replace(column=column) for column in range(lanes)) for lane in block]
        is_swapped = self.machine.prefers_swapped_quarters(geometry.dtype, lanes, geometry.columns.stride)
        return list(map(swap_middle_quarters, vectors)) if is_swapped else vectors

    @cached_property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """The (count, row taps, column taps, inputs) of the tiles that pass over a region for one block of channels."""
        tap_spans = map(
            split_extent, (self.geometry.rows.taps, self.geometry.columns.taps), self.tap_counts, strict=True
        )
        return [
            (rows.tile_count * columns.tile_count * inputs.tile_count, rows.size, columns.size, inputs.size)
            for rows, columns, inputs in itertools.product(*tap_spans, self.input_spans)
        ]

    @property
    def tile_count(self) -> int:
        return sum(count for count, *_ in self.shapes)


@functools.lru_cache(maxsize=1024)
def split_extent(extent: int, size: int) -> list[Span]:
    """Return the span of the full tiles of `size` and the span of the remainder, where they are not empty."""
    stop = extent - extent % size
    return [span for span in (Span(0, stop, size), Span(stop, extent, extent - stop)) if span.start < span.stop]


@functools.lru_cache(maxsize=1024)
def split_taps(axis: Axis, tap_count: int, tile_size: int) -> list[TapGroup]:
    starts = range(0, axis.taps, tap_count) if tap_count else ()
    ranges = [range(start, min(start + tap_count, axis.taps)) for start in starts]
    return [TapGroup(taps, axis.split_unrolled(tile_size, taps)) for taps in ranges]
