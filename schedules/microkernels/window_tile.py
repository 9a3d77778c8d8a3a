"""The register tile of every forward kernel and input gradient.

A tile is a region of outputs (rows x columns x channels) whose accumulators stay in vector registers while the window
passes over it. The input of each lane is known at compile time, so the code has no bounds test: a tap in the padding
is not emitted.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ..analysis.geometry import Span
from ..analysis.patterns import Window, get_identities
from ..ir.builder import Builder, Index, View, as_expr
from ..ir.expressions import Expr, find_expression_index, get_scalar_dtype
from ..ir.integers import round_up_to_power_of_two
from ..ir.vector_loader import VectorLoader
from ..ir.vectorizer import ExpressionVectorizer
from ..ir.vectors import broadcast, fix_base_address, shuffle_lanes
from .accumulators import Accumulators, BlockedAccumulators, StreamingAccumulators
from .epilogue import Epilogue
from .maxima import PartialMaximum
from .multiply_add import MultiplyAdder
from .outputs import Destination, OutputWriter
from .pooling import PartialSum, emit_pooling
from .prefetch import FilterPrefetcher
from .taps import TapWindow, open_tap_loop
from .window_terms import WindowTerm, iterate_terms, sort_by_input
from .window_tile_plan import WindowTilePlan


@dataclass(frozen=True)
class Sources:
    """The images by (row, column, channel), and the filter by (row tap, column tap, input, group, output)."""

    images: Sequence[View]
    filter: View | None
    filter_prefetcher: FilterPrefetcher | None = None


@dataclass(frozen=True)
class _BasicBlock:
    """The unrolled taps of a tile, for some inputs of a group. `sources` have their origins at its first tap."""

    windows: tuple[TapWindow, TapWindow]
    first_taps: tuple[Index, Index, Index]
    sources: Sources
    terms: Sequence[WindowTerm]
    writer: OutputWriter


class WindowTile:
    def __init__(self, builder: Builder, plan: WindowTilePlan, window: Window, epilogue: Epilogue | None) -> None:
        self._builder, self.plan, self._window, self._epilogue = builder, plan, window, epilogue
        self._machine = plan.loader_machine
        self._identities = get_identities(window.reducer)
        self._term = ExpressionVectorizer(window.terms)
        self._reducer = ExpressionVectorizer(window.reducer.result)
        variables = [*window.images, *window.axis_variables, *window.tap_variables]
        self._term_leaves = [find_expression_index(leaf, variables) for leaf in self._term.leaves]
        operands = [*window.reducer.lhs, *window.reducer.rhs]
        self._reducer_leaves = [find_expression_index(leaf, operands) or 0 for leaf in self._reducer.leaves]

    def emit(
        self, sources: Sources, destination: Destination, spans: tuple[Span, Span], origin: tuple[Index, Index]
    ) -> None:
        """Emit the tile at the (row, column) `origin`, for the block of channels at the origins of the views."""
        builder, plan, geometry = self._builder, self.plan, self.plan.geometry
        # A vector spans several pixels only if they are contiguous in every output.
        layout = plan.create_layout(spans[0].size, spans[1].size, max(view.strides for view in destination.outputs))
        writer = OutputWriter(builder, self._machine, geometry, layout, self._epilogue, destination, origin)
        widths = [round_up_to_power_of_two(len(vector)) for vector in layout.accumulators]
        initial_values = [[broadcast(identity, width) for identity in self._identities] for width in widths]
        accumulators = self._create_loop_accumulators(initial_values if plan.has_loop else [])
        step, stop = plan.knobs.inputs, geometry.group_inputs - plan.remaining_inputs
        with (
            open_tap_loop(builder, geometry.rows, spans[0], origin[0], plan.unrolled[0]) as rows,
            open_tap_loop(builder, geometry.columns, spans[1], origin[1], plan.unrolled[1]) as columns,
        ):
            for start, end, count in (0, stop, step), (stop, geometry.group_inputs, plan.remaining_inputs):
                if not count:
                    continue
                with builder.open_loop(start, end, count, "input") as first_input:
                    block = self._create_block(sources, writer, rows, columns, first_input, count)
                    if not plan.has_loop:
                        accumulators = self._create_streaming_accumulators(block, initial_values)
                    if sources.filter_prefetcher:
                        sources.filter_prefetcher.advance()
                    self._emit_block(block, accumulators)
                    accumulators.end_iteration()
        accumulators.end_loops()
        writer.store_vectors(accumulators)

    def _create_block(
        self, sources: Sources, writer: OutputWriter, rows: TapWindow, columns: TapWindow, first: Index, count: int
    ) -> _BasicBlock:
        builder, first_taps = self._builder, (rows.first_tap, columns.first_tap, first)
        images = [builder.move_view(view, rows.origin, columns.origin, first) for view in sources.images]
        weights = sources.filter and builder.move_view(sources.filter, *first_taps, 0, 0)
        strides = *images[0].strides, self.plan.geometry.group_inputs * images[0].strides[2]
        anchors = [columns.get_input(*anchor) for anchor in self.plan.list_anchors(writer.vectors)]
        filter_strides = weights.strides if weights else (0,) * 5
        terms = iterate_terms(writer.vectors, rows, columns, count, strides, filter_strides, anchors)
        return _BasicBlock((rows, columns), first_taps, Sources(images, weights), list(terms), writer)

    def _create_loop_accumulators(self, initial_values: list[list[Expr]]) -> Accumulators:
        if iterations := self.plan.iterations_per_sum_block:
            return BlockedAccumulators(self._builder, self._machine, initial_values, iterations)
        return Accumulators(self._builder, self._machine, initial_values)

    def _create_streaming_accumulators(self, block: _BasicBlock, initial_values: list[list[Expr]]) -> Accumulators:
        indices = [term.accumulator for term in block.terms]
        updates = set(indices) if self.plan.is_pooling else indices
        return StreamingAccumulators(self._builder, self._machine, initial_values, updates, block.writer.store_vectors)

    def _emit_block(self, block: _BasicBlock, accumulators: Accumulators) -> None:
        builder, machine, images = self._builder, self._machine, block.sources.images
        if block.sources.filter:
            self._emit_products(block, accumulators, block.sources.filter)
            return
        loaders = [VectorLoader(builder, machine, view, (t.left.offsets for t in block.terms)) for view in images]
        if self.plan.is_pooling:

            def load_input(term: WindowTerm) -> Expr:
                return loaders[0].load_vector(term.left.offsets, self._identities[0], term.left.anchor)

            partial_type: Any = PartialMaximum if self.plan.kind == "maximum" else PartialSum
            emit_pooling(builder, machine, accumulators, block.terms, block.windows, partial_type, load_input)
            return
        for group in self._group_terms(block):
            for term in sort_by_input(group, *block.windows):
                self._combine_values(accumulators, term.accumulator, self._evaluate_term(block, loaders, term))
            for loader in loaders:
                loader.clear_cache()
            builder.emit_fence()

    def _group_terms(self, block: _BasicBlock) -> list[list[WindowTerm]]:
        def get_key(term: WindowTerm) -> tuple[int, ...]:
            return self.plan.get_load_group(*term.taps)

        return [list(group) for _, group in itertools.groupby(sorted(block.terms, key=get_key), get_key)]

    def _emit_products(self, block: _BasicBlock, accumulators: Accumulators, weights: View) -> None:
        image, dtype = block.sources.images[0], self.plan.geometry.dtype
        # A de-interleaving load takes no offset, and the short body of a loop over the inputs has few offsets.
        has_many_offsets = self.plan.geometry.group_inputs == 1 and not self.plan.deinterleaves_inputs
        if self._machine.needs_static_schedule and has_many_offsets:
            image = fix_base_address(self._builder, image, min((t.left.anchor or 0 for t in block.terms), default=0))
        adder = MultiplyAdder(self._builder, self._machine, image, weights, block.terms, dtype)
        # Either the inputs or the weights pass through one register, while the others stay in theirs.
        orders: list[Callable[[WindowTerm], object]] = [
            lambda term: term.position,
            lambda term: (block.writer.vectors[term.accumulator][0][2:], term.taps),
        ]
        for group in self._group_terms(block):
            adder.emit_group(accumulators, group, orders)

    def _evaluate_term(self, block: _BasicBlock, loaders: Sequence[VectorLoader], term: WindowTerm) -> list[Expr]:
        """Return the reducer's operands. A lane in the padding has the identity."""
        vector = block.writer.vectors[term.accumulator]

        def get_leaf(leaf_index: int) -> Expr:
            leaf, index = self._term.leaves[leaf_index], self._term_leaves[leaf_index]
            dtype = get_scalar_dtype(leaf)
            if index is None:
                return (
                    leaf if find_expression_index(leaf, self._window.idle_variables) is None else tirx.const(0, dtype)
                )
            if index < len(loaders):
                return loaders[index].load_vector(term.left.offsets, None, term.left.anchor)
            if (axis := index - len(loaders)) < 4:
                return block.writer.get_coordinate(vector, axis, dtype)
            return as_expr(block.first_taps[axis - 4] + term.taps[axis - 4]).astype(dtype)

        selections = [None if offset is None else (0, lane) for lane, offset in enumerate(term.left.offsets)]
        width = round_up_to_power_of_two(len(vector))
        return [
            self._builder.bind_value(shuffle_lanes([broadcast(value, width)], selections, identity))
            for value, identity in zip(self._term.emit(self._builder, get_leaf), self._identities, strict=True)
        ]

    def _combine_values(self, accumulators: Accumulators, index: int, values: list[Expr]) -> None:
        if accumulators.has_value(index):
            operands = [*map(self._builder.bind_value, accumulators.get_values(index)), *values]
            values = self._reducer.emit(self._builder, lambda leaf_index: operands[self._reducer_leaves[leaf_index]])
        accumulators.set_values(index, values)
