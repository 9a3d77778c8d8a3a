"""The register tile of a general reduction."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from tvm import tirx
from tvm_ffi import structural_equal

from ..analysis.loop_nest import LoopNest
from ..analysis.reducers import is_float_sum
from ..ir.builder import Builder, Index, Variable, View
from ..ir.expressions import Expr, find_expression_index, get_lane_count, get_scalar_dtype, inline_lets
from ..ir.integers import ceil_div, round_up_to_power_of_two
from ..ir.machine import Machine, get_register_dtype
from ..ir.vectorizer import ExpressionVectorizer
from ..ir.vectors import broadcast, get_vector_dtype
from ..ir.wide_vectors import select_lanes
from .evaluator import TileEvaluator
from .tiling import Segment, Tile, Tiling

# A sum with more blocks adds them in float64.
MAX_FLOAT32_BLOCKS = 128


class ReductionTile:
    """A tile covers some outputs, and some iterations of the innermost reduce loop.

    If the reducer is reassociable, the state has a lane for each output and iteration, and is folded at the end.
    Otherwise it has a lane for each output, and the iterations are combined in order.
    """

    def __init__(self, nest: LoopNest, machine: Machine, reduced: Tiling, is_reduce_minor: bool) -> None:
        assert nest.stage.reduction
        self._nest, self._machine, self._reduced, self._is_reduce_minor = nest, machine, reduced, is_reduce_minor
        self._reduction, self._neutral_elements = nest.stage.reduction, nest.neutral_elements
        reducer = self._reduction.reducer
        self._combiner = ExpressionVectorizer(inline_lets(list(reducer.result)))
        self._operand_indices = [
            find_expression_index(leaf, [*reducer.lhs, *reducer.rhs]) for leaf in self._combiner.leaves
        ]
        self._depth = reduced.lane_count if self._neutral_elements else 1
        self._dtypes = [get_register_dtype(get_scalar_dtype(term)) for term in self._reduction.terms]
        self._is_irregular = any(loop.is_irregular for loop in reduced.loops)
        self._is_blocked_sum = is_float_sum(reducer) and not reduced.is_one_block
        block_count = reduced.block_count
        has_few_blocks = isinstance(block_count, int) and block_count <= MAX_FLOAT32_BLOCKS and not self._is_irregular
        is_wide = self._is_blocked_sum and not has_few_blocks
        self.state_dtypes = ["float64"] * len(self._dtypes) if is_wide else self._dtypes

    def get_state_width(self, output_count: int) -> int:
        return round_up_to_power_of_two(output_count * self._depth)

    def create_state(self, builder: Builder, memory: Mapping[Any, View], tile: Tile) -> list[Expr]:
        if self._neutral_elements is None:
            return self._create_evaluator(builder, memory, tile).evaluate(self._reduction.initial)
        return _cast_values(self._create_neutral_vectors(tile), self.state_dtypes)

    def accumulate_block(
        self, builder: Builder, memory: Mapping[Any, View], tile: Tile, state: Sequence[Expr], block_index: Index
    ) -> list[Expr]:
        """Return `state` combined with the terms of one block of the reduce loops."""
        restarts = self._is_blocked_sum and not self._is_irregular
        initial = self._create_neutral_vectors(tile) if restarts else state
        accumulators = [Variable(builder, value, "accumulator") for value in initial]
        if self._is_irregular:
            self._accumulate_irregular(builder, memory, tile, accumulators)
        else:
            for terms in self._reduced.iterate_tiles(builder, self._reduced.emit_block_ranges(builder, block_index)):
                self._accumulate_terms(builder, memory, tile, terms, accumulators)
        values = [accumulator.value for accumulator in accumulators]
        return self._combine(builder, state, _cast_values(values, self.state_dtypes)) if restarts else values

    def update_accumulators(
        self, builder: Builder, accumulators: Sequence[Variable], terms: Sequence[Expr], condition: Expr | None = None
    ) -> None:
        old = [builder.bind_value(accumulator.value) for accumulator in accumulators]
        new = self._combine(builder, old, _cast_values(terms, list(map(get_scalar_dtype, old))))
        for accumulator, previous, value in zip(accumulators, old, new, strict=True):
            accumulator.set(value if condition is None else tirx.Select(condition, value, previous))

    def store_outputs(self, builder: Builder, memory: Mapping[Any, View], tile: Tile, state: Sequence[Expr]) -> None:
        evaluator, values = self._create_evaluator(builder, memory, tile), list(map(builder.bind_value, state))
        if self._neutral_elements is not None:
            depth = self._depth
            while depth > 1:
                half = ceil_div(depth, 2)
                low, high = (self._slice_terms(values, tile, depth, range(start, start + half)) for start in (0, half))
                values, depth = self._combine(builder, *([*map(builder.bind_value, x)] for x in (low, high))), half
                values = list(map(builder.bind_value, values))
            if not structural_equal(self._reduction.initial, self._neutral_elements):
                initial = _cast_values(evaluator.evaluate(self._reduction.initial), self.state_dtypes)
                values = self._combine(builder, list(map(builder.bind_value, initial)), values)
        evaluator.store_outputs(_cast_values(values, self._dtypes))

    def _create_evaluator(self, builder: Builder, memory: Mapping[Any, View], tile: Tile) -> TileEvaluator:
        return TileEvaluator(builder, self._machine, self._nest, memory, tile)

    def _create_neutral_vectors(self, tile: Tile) -> list[Expr]:
        width = self.get_state_width(math.prod(segment.size for segment in tile))
        return [broadcast(element, width) for element in self._neutral_elements or ()]

    def _combine(self, builder: Builder, old: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        operands, leaves, indices = [*old, *new], self._combiner.leaves, self._operand_indices
        values = self._combiner.emit(builder, lambda n: leaves[n] if (i := indices[n]) is None else operands[i])
        return [broadcast(value, get_lane_count(old[0])) for value in values]

    def _accumulate_irregular(
        self, builder: Builder, memory: Mapping[Any, View], tile: Tile, accumulators: Sequence[Variable]
    ) -> None:
        terms: Tile = ()
        with ExitStack() as loops:
            for loop in self._reduced.loops:
                extent = loop.extent
                if loop.is_irregular:
                    extent = self._create_evaluator(builder, memory, (*tile, *terms)).evaluate_index(extent)
                terms += (Segment(loop, loops.enter_context(builder.open_loop(0, extent, name=loop.variable.name))),)
            self._accumulate_terms(builder, memory, tile, terms, accumulators)

    def _accumulate_terms(
        self, builder: Builder, memory: Mapping[Any, View], tile: Tile, terms: Tile, accumulators: Sequence[Variable]
    ) -> None:
        evaluator = self._create_evaluator(
            builder, memory, (*tile, *terms) if self._is_reduce_minor else (*terms, *tile)
        )
        values, depth = evaluator.evaluate(self._nest.terms), math.prod(segment.size for segment in terms)
        if self._neutral_elements is not None:
            if depth < self._depth:
                values = self._slice_terms(list(map(builder.bind_value, values)), tile, depth, range(self._depth))
            self.update_accumulators(builder, accumulators, values)
            return
        values = list(map(builder.bind_value, [*values, *evaluator.evaluate([self._reduction.condition])]))
        for index in range(depth):
            *step, condition = map(builder.bind_value, self._slice_terms(values, tile, depth, range(index, index + 1)))
            self.update_accumulators(builder, accumulators, step, condition)

    def _slice_terms(self, values: Sequence[Expr], tile: Tile, depth: int, indices: range) -> list[Expr]:
        """From vectors of `depth` terms an output, return those at `indices`. A term past `depth` is neutral."""
        output_count = math.prod(segment.size for segment in tile)
        outputs, terms = np.arange(output_count)[:, None], np.array(indices)
        lanes = outputs * depth + terms if self._is_reduce_minor else terms * output_count + outputs
        lanes = np.where(terms < depth, lanes, -1).ravel("C" if self._is_reduce_minor else "F")
        selected = [None if lane < 0 else lane for lane in lanes.tolist()]
        if None not in selected:
            return [select_lanes(value, selected) for value in values]
        fills = _cast_values(self._neutral_elements or (), list(map(get_scalar_dtype, values)))
        return [select_lanes(value, selected, fill) for value, fill in zip(values, fills, strict=True)]


def _cast_values(values: Sequence[Expr], dtypes: Sequence[str]) -> list[Expr]:
    return [
        value if get_scalar_dtype(value) == dtype else tirx.Cast(get_vector_dtype(dtype, get_lane_count(value)), value)
        for value, dtype in zip(values, dtypes, strict=True)
    ]
