"""The register tile of the filter gradient: the accumulators of some weights, summed over a region of pixels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ..analysis.geometry import Axis, Span
from ..ir.builder import Builder, Index, View, emit_max, emit_min
from ..ir.integers import ceil_div, round_up_to_power_of_two
from ..ir.vector_loader import VectorLoader
from ..ir.vectors import broadcast, load_vector, store_vector, sum_lanes
from .accumulators import Accumulators
from .filter_tile_plan import FilterTilePlan, TapGroup
from .lanes import Vector
from .multiply_add import MultiplyAdder, Operand, Term
from .prefetch import Prefetcher
from .taps import TapWindow
from .tasks import iterate_tiles
from .tiling import Range
from .window_terms import InputPosition


class _AxisTaps(NamedTuple):
    """The taps of one axis in a tile: an unrolled `group`, or else one tap, the loop variable `first`."""

    axis: Axis
    group: TapGroup | None
    first: Index

    @property
    def taps(self) -> range:
        return self.group.taps if self.group else range(1)


class _Weights(NamedTuple):
    """The weights in one accumulator."""

    row_tap: int
    column_tap: int
    input: int
    vector: Vector


@dataclass(frozen=True, slots=True)
class _FilterTerm(Term):
    """`left` reads the image, and `right` the output's gradient at the (column, row) `pixel`."""

    position: InputPosition
    pixel: tuple[int, int]


class FilterTile:
    def __init__(self, builder: Builder, plan: FilterTilePlan, prefetcher: Prefetcher) -> None:
        self._builder, self._plan, self._prefetcher = builder, plan, prefetcher

    def emit(self, image: View, head: View, sums: View, ranges: tuple[Range, Range]) -> None:
        """Add the terms of the output pixels in `ranges` to the `sums` of one block of channels."""
        builder, plan, geometry = self._builder, self._plan, self._plan.geometry
        for span, first_input in iterate_tiles(builder, plan.input_spans, (0, geometry.group_inputs), "input"):
            for rows in self._iterate_taps(geometry.rows, plan.tap_groups[0]):
                for columns in self._iterate_taps(geometry.columns, plan.tap_groups[1]):
                    keys = itertools.product(rows.taps, columns.taps, range(span.size), plan.vectors)
                    weights = list(itertools.starmap(_Weights, keys))
                    inputs = builder.move_view(image, 0, 0, first_input)
                    accumulators = self._sum_region(inputs, head, ranges, rows, columns, weights)
                    view = builder.move_view(sums, rows.first, columns.first, first_input, 0, 0)
                    self._update_sums(view, weights, accumulators)

    def _iterate_taps(self, axis: Axis, groups: Sequence[TapGroup]) -> Iterator[_AxisTaps]:
        yield from (_AxisTaps(axis, group, 0) for group in groups)
        if not groups:
            with self._builder.open_loop(0, axis.taps, name="tap") as tap:
                yield _AxisTaps(axis, None, tap)

    def _iterate_pixels(self, taps: _AxisTaps, outputs: Range) -> Iterator[tuple[TapWindow, Index]]:
        """Emit the loops over one axis of the region, without the outputs whose taps are all in the padding."""
        builder, axis = self._builder, taps.axis
        if taps.group:
            spans = [
                span
                for span in taps.group.spans
                if any(itertools.starmap(axis.has_input, itertools.product(span.first_tile, taps.taps)))
            ]
            for span, output in iterate_tiles(builder, spans, outputs, "pixel"):
                yield TapWindow(axis, span, output * axis.stride, 0, True), output
            return
        start = axis.get_numerator(0, taps.first)
        first, stop = (ceil_div(edge - start, axis.stride) for edge in (0, axis.inputs))
        first, stop = builder.bind_index(emit_max(first, outputs[0])), builder.bind_index(emit_min(stop, outputs[1]))
        with builder.open_loop(first, stop, name="pixel") as output:
            yield TapWindow(axis, Span(0, 1, 1), axis.get_numerator(output, taps.first), taps.first, False), output

    def _sum_region(
        self,
        image: View,
        head: View,
        ranges: tuple[Range, Range],
        row_taps: _AxisTaps,
        column_taps: _AxisTaps,
        weights: Sequence[_Weights],
    ) -> Accumulators:
        builder, machine, dtype = self._builder, self._plan.machine, self._plan.geometry.dtype
        zeros = ([broadcast(tirx.const(0, dtype), round_up_to_power_of_two(len(key.vector)))] for key in weights)
        accumulators = Accumulators(builder, machine, zeros)
        orders: list[Callable[[_FilterTerm], object]] = [
            (lambda term: (term.pixel[0], term.position)) if self._plan.knobs.planar else lambda term: term.position,
            lambda term: (term.position.group, term.position.column, term.position.row, term.position.input),
            lambda term: (term.pixel, weights[term.accumulator].vector),
        ]
        for rows, row in self._iterate_pixels(row_taps, ranges[0]):
            self._prefetcher.advance()
            for columns, column in self._iterate_pixels(column_taps, ranges[1]):
                left = builder.move_view(image, rows.origin, columns.origin, 0)
                right = builder.move_view(head, row, column, 0)
                terms = [*self._iterate_terms(*entry, left, right, rows, columns) for entry in enumerate(weights)]
                MultiplyAdder(builder, machine, left, right, terms, dtype).emit_group(accumulators, terms, orders)
        return accumulators

    def _iterate_terms(
        self, accumulator: int, weights: _Weights, image: View, head: View, rows: TapWindow, columns: TapWindow
    ) -> Iterator[_FilterTerm]:
        geometry, step, vector, width = self._plan.geometry, self._plan.column_step, weights.vector, columns.span.size
        input_rows = rows.list_inputs(weights.row_tap)
        input_columns = columns.list_inputs(weights.column_tap) + [None] * step
        for (row, input_row), column in itertools.product(enumerate(input_rows), range(0, width, step)):
            sources = [(input_columns[column + lane.column], lane.group * geometry.group_inputs) for lane in vector]
            if input_row is None or all(source is None for source, _ in sources):
                continue
            image_offsets = tuple(
                None if source is None else image.get_offset(input_row, source, channel + weights.input)
                for source, channel in sources
            )
            head_offsets = tuple(
                head.get_offset(row, column + lane.column, lane.group * geometry.group_outputs + lane.output)
                if column + lane.column < width
                else None
                for lane in vector
            )
            input_column, first_channel = columns.get_input(column, weights.column_tap), sources[0][1]
            anchor = image.get_offset(input_row, input_column, first_channel)
            if self._plan.knobs.planar:
                anchor = image.get_offset(input_row, columns.get_input(column, 0), first_channel + weights.input)
            position = InputPosition(vector[0].group, input_row, input_column, weights.input)
            yield _FilterTerm(
                accumulator, Operand(image_offsets, anchor), Operand(head_offsets), position, (column, row)
            )

    def _update_sums(self, sums: View, weights: Sequence[_Weights], accumulators: Accumulators) -> None:
        builder, indices = self._builder, range(len(weights))
        offsets = [sums.get_offset(*key[:3], *key.vector[0][2:]) for key in weights]
        values = [*accumulators.get_values(index) for index in indices]
        if self._plan.knobs.planar:
            for offset, value in zip(offsets, values, strict=True):
                store_vector(builder, sums, offset, load_vector(sums, offset) + sum_lanes(builder, value))
            return
        patterns = [tuple(range(offsets[index], offsets[index] + len(weights[index].vector))) for index in indices]
        loader = VectorLoader(builder, self._plan.machine, sums, patterns)
        # Vectors may overlap, so all sums of a tap are loaded before any is stored.
        for _, group in itertools.groupby(indices, lambda index: weights[index][:3]):
            for index, old in [(index, loader.load_vector(patterns[index])) for index in group]:
                store_vector(builder, sums, offsets[index], old + values[index], len(patterns[index]))
