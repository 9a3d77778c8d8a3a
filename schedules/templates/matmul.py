"""The template for matrix products.

A task computes one block of the result. For each block of the depth, it evaluates both factors into packed scratch
buffers, and multiplies them one register tile at a time. So a factor may be transposed, converted or computed.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ..analysis.loop_nest import LoopNest
from ..analysis.matmul import Matmul
from ..ir.builder import Builder, Index, View, as_expr, emit_max
from ..ir.expressions import Expr
from ..ir.integers import ceil_div, round_up
from ..ir.machine import LINE_BYTES, Machine, get_item_size
from ..ir.vectors import broadcast, load_vector, store_vector
from ..ir.wide_vectors import load_affine, store_affine
from ..microkernels.accumulators import Accumulators, cast_lanes
from ..microkernels.evaluator import TileEvaluator
from ..microkernels.multiply_add import MultiplyAdder, Operand, Term
from ..microkernels.tiling import Range, Segment, Tile, Tiling, get_offsets


@dataclass(frozen=True, eq=False)
class MatmulPlan:
    """`output` has the batch loops, the row and the column. `left` has (row, depth), and `right` (depth, column)."""

    nest: LoopNest
    machine: Machine
    matmul: Matmul
    output: Tiling
    left: Tiling
    right: Tiling
    tile_rows: int
    # The dtype of the sums between blocks of the depth.
    state_dtype: str

    @property
    def tile_columns(self) -> int:
        return round_up(self.right.tile_sizes[1], self._lanes)

    @property
    def _lanes(self) -> int:
        return self.machine.get_lane_count(self.matmul.dtype)

    @property
    def _left_stride(self) -> int:
        """Rows a power of two apart would share a few sets of the cache."""
        return self.left.block_sizes[1] + LINE_BYTES // get_item_size(self.matmul.dtype)

    @property
    def _panel_size(self) -> int:
        return self.right.block_sizes[0] * self.tile_columns

    @property
    def _state_stride(self) -> int:
        return self.right.tile_counts[1] * self.tile_columns + self._lanes

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        matmul, row_count = self.matmul, round_up(self.left.block_sizes[0], self.tile_rows)
        cycles = math.prod(loop.extent for loop in (*self.output.loops, matmul.depth)) // (2 * self._lanes)
        sizes = {"left": row_count * self._left_stride, "right": self.right.tile_counts[1] * self._panel_size}
        with builder.open_parallel_region(self.output.block_count, cycles) as tasks:
            left, right = (builder.allocate_scratch(matmul.dtype, size, name) for name, size in sizes.items())
            state = builder.allocate_scratch(self.state_dtype, row_count * self._state_stride, "state")
            with builder.open_loop(*tasks, name="task") as task:
                self._emit_task(builder, memory, self.output.emit_block_ranges(builder, task), left, right, state)

    def _emit_task(
        self, builder: Builder, memory: Mapping[Any, View], ranges: list[Range], left: View, right: View, state: View
    ) -> None:
        *batch_ranges, rows, columns = ranges
        batch = tuple(Segment(loop, start) for loop, (start, _) in zip(self.matmul.batch, batch_ranges, strict=True))
        depth_tiling = Tiling((self.matmul.depth,), (1,), self.right.block_sizes[:1])

        def pack_factor(factor: Expr, tile: Tile, view: View, row_stride: int) -> None:
            [value] = TileEvaluator(builder, self.machine, self.nest, memory, (*batch, *tile)).evaluate([factor])
            store_affine(builder, self.machine, view, get_offsets(tile, (row_stride, 1)), value)

        # An empty depth takes one block, which stores zeros.
        with builder.open_loop(0, emit_max(depth_tiling.block_count, 1), name="block") as block:
            [depths] = depth_tiling.emit_block_ranges(builder, block)
            for tile in self.left.iterate_tiles(builder, (rows, depths)):
                view = left.add_offset(-rows[0] * self._left_stride - depths[0])
                pack_factor(self.matmul.left, tile, view, self._left_stride)
            for tile in self.right.iterate_tiles(builder, (depths, columns)):
                panel = (tile[1].start - columns[0]) // self.tile_columns
                offset = panel * (self._panel_size - self.tile_columns) - depths[0] * self.tile_columns - columns[0]
                pack_factor(self.matmul.right, tile, right.add_offset(offset), self.tile_columns)
            with (
                builder.open_loop(0, ceil_div(columns[1] - columns[0], self.tile_columns), name="panel") as panel,
                builder.open_loop(0, rows[1] - rows[0], self.tile_rows, "row") as row,
            ):
                views = left.add_offset(row * self._left_stride), right.add_offset(panel * self._panel_size)
                accumulators = self._emit_register_tile(builder, *views, depths[1] - depths[0])
                view = builder.move_view(state.add_offset(row * self._state_stride + panel * self.tile_columns))
                self._update_state(builder, view, accumulators, block)
        view = state.add_offset(-rows[0] * self._state_stride - columns[0])
        for tile in self.output.iterate_tiles(builder, ranges):
            sums = load_affine(builder, self.machine, view, get_offsets(tile[-2:], (self._state_stride, 1)))
            sums = cast_lanes(sums, self.matmul.dtype)
            TileEvaluator(builder, self.machine, self.nest, memory, tile).store_outputs([sums])

    @property
    def _tile_positions(self) -> list[tuple[int, int]]:
        """The (row, first column) of each accumulator of a tile."""
        return list(itertools.product(range(self.tile_rows), range(0, self.tile_columns, self._lanes)))

    def _emit_register_tile(self, builder: Builder, left: View, right: View, depth: Index) -> Accumulators:
        lanes, machine, dtype = self._lanes, self.machine, self.matmul.dtype
        zero = broadcast(tirx.const(0, dtype), lanes)
        accumulators = Accumulators(builder, machine, [[zero]] * len(self._tile_positions))

        def create_term(step: int, index: int, row: int, column: int) -> Term:
            row_start, column_start = row * self._left_stride, step * self.tile_columns + column
            columns = Operand(tuple(range(column_start, column_start + lanes)))
            return Term(index, columns, Operand((row_start + step,) * lanes, row_start))

        unroll = lanes if machine.multiplies_by_lane else 2
        whole_depth = builder.bind_index(depth - depth % unroll)
        for start, stop, count in (0, whole_depth, unroll), (whole_depth, depth, 1):
            terms = [create_term(s, index, *p) for s in range(count) for index, p in enumerate(self._tile_positions)]
            with builder.open_loop(start, stop, count, "depth") as first:
                panel, rows = map(
                    builder.move_view, (right.add_offset(first * self.tile_columns), left.add_offset(first))
                )
                MultiplyAdder(builder, machine, panel, rows, terms, dtype).emit_group(accumulators, terms)
        return accumulators

    def _update_state(self, builder: Builder, state: View, accumulators: Accumulators, block: Index) -> None:
        for is_first in (True, False):
            with builder.open_if((tirx.EQ if is_first else tirx.NE)(as_expr(block), as_expr(0))):
                for index, (row, column) in enumerate(self._tile_positions):
                    offset = row * self._state_stride + column
                    value = cast_lanes(accumulators.get_values(index)[0], self.state_dtype)
                    store_vector(
                        builder, state, offset, value if is_first else value + load_vector(state, offset, self._lanes)
                    )
