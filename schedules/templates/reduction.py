"""The template for any reduction that no other template accepts, matrix-vector products included.

The reduce loops are divided into blocks. A tile accumulates one block in registers, and keeps its state in scratch
memory between blocks. A float sum starts each block from zero and adds it to its state, which is float64 if there
are many blocks, so its error is bounded. With few outputs, the blocks are also divided into partitions that run in
parallel. All of that follows from the shapes, so the result does not depend on the thread count.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..analysis.loop_nest import LoopNest
from ..ir.builder import Builder, Index, Variable, View, emit_max, emit_min, emit_quotient, unravel_index
from ..ir.expressions import Expr
from ..ir.integers import ceil_div, round_up
from ..ir.machine import LINE_BYTES, Machine
from ..ir.vectors import load_vector, store_vector
from ..microkernels.reduction_tile import ReductionTile
from ..microkernels.tiling import Range, Tile, Tiling
from .elementwise import estimate_cycles

# The number of tasks that partitioning aims for, and the minimum number of terms in one.
PARTITIONED_TASK_COUNT, MIN_PARTITION_TERMS = 64, 8192
# A partition's state is written and read again, which this many terms for each output amortise.
MIN_TERMS_PER_STATE = 64


@dataclass(frozen=True, eq=False)
class ReductionPlan:
    nest: LoopNest
    machine: Machine
    spatial: Tiling
    reduced: Tiling
    # The innermost reduce loop varies fastest across a tile's lanes. Otherwise it varies slowest.
    is_reduce_minor: bool
    is_partitioned: bool

    @cached_property
    def tile(self) -> ReductionTile:
        return ReductionTile(self.nest, self.machine, self.reduced, self.is_reduce_minor)

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        if self.nest.is_empty:
            return
        cycles = estimate_cycles(self.nest, self.machine)
        if self.is_partitioned:
            self._emit_partitioned(builder, memory, cycles)
            return
        is_one_block = self.reduced.is_one_block or any(loop.is_irregular for loop in self.reduced.loops)
        with builder.open_parallel_region(self.spatial.block_count, cycles) as tasks:
            states = [] if is_one_block else self._allocate_states(builder, 1)
            with builder.open_loop(*tasks, name="task") as task:
                ranges = self.spatial.emit_block_ranges(builder, task)
                if not is_one_block:
                    self._emit_blocks(builder, memory, ranges, states, (0, self.reduced.block_count))
                for tile in self.spatial.iterate_tiles(builder, ranges):
                    if is_one_block:
                        values = self.tile.create_state(builder, memory, tile)
                        values = self.tile.accumulate_block(builder, memory, tile, values, 0)
                    else:
                        values = self._load_state(self._locate_state(builder, states, ranges, tile), tile)
                    self.tile.store_outputs(builder, memory, tile, values)

    def _emit_partitioned(self, builder: Builder, memory: Mapping[Any, View], cycles: Index) -> None:
        block_count, term_blocks = self.spatial.block_count, self.reduced.block_count
        block_terms = math.prod((*self.spatial.block_sizes, *self.reduced.block_sizes))
        min_terms = max(MIN_PARTITION_TERMS, MIN_TERMS_PER_STATE * math.prod(self.spatial.block_sizes))
        max_count = term_blocks // ceil_div(min_terms, block_terms)
        count = emit_max(emit_min(emit_quotient(PARTITIONED_TASK_COUNT, emit_max(block_count, 1)), max_count), 1)
        count = builder.bind_index(count, "partition_count")
        states = self._allocate_states(builder, count * block_count)
        region = builder.open_parallel_region(count * block_count, cycles, [count])
        with region as tasks, builder.open_loop(*tasks, name="task") as task:
            partition, block = unravel_index(builder, task, [count, block_count])
            first, stop = (builder.bind_index(emit_quotient((partition + end) * term_blocks, count)) for end in (0, 1))
            own_states = [view.add_offset(task * self._block_state_size) for view in states]
            ranges = self.spatial.emit_block_ranges(builder, block)
            self._emit_blocks(builder, memory, ranges, own_states, (first, stop))
        cycles = count * block_count * (self._block_state_size // 4)
        with builder.open_parallel_region(block_count, cycles, [count]) as tasks, builder.open_loop(*tasks) as block:
            ranges = self.spatial.emit_block_ranges(builder, block)
            for tile in self.spatial.iterate_tiles(builder, ranges):
                views = self._locate_state(builder, states, ranges, tile)
                accumulators = [
                    Variable(builder, value, "accumulator") for value in self.tile.create_state(builder, memory, tile)
                ]
                with builder.open_loop(0, count, name="partition") as partition:
                    offset = (partition * block_count + block) * self._block_state_size
                    partial = self._load_state([view.add_offset(offset) for view in views], tile)
                    self.tile.update_accumulators(builder, accumulators, partial)
                self.tile.store_outputs(builder, memory, tile, [accumulator.value for accumulator in accumulators])

    def _emit_blocks(
        self, builder: Builder, memory: Mapping[Any, View], ranges: Sequence[Range], states: list[View], blocks: Range
    ) -> None:
        """Reduce a range of the reduce loops' blocks into `states`, for one block of outputs."""
        for tile in self.spatial.iterate_tiles(builder, ranges):
            views = self._locate_state(builder, states, ranges, tile)
            self._store_state(builder, views, self.tile.create_state(builder, memory, tile))
        with builder.open_loop(*blocks, name="block") as block:
            for tile in self.spatial.iterate_tiles(builder, ranges):
                views = self._locate_state(builder, states, ranges, tile)
                values = self.tile.accumulate_block(builder, memory, tile, self._load_state(views, tile), block)
                self._store_state(builder, views, values)

    @property
    def _tile_state_size(self) -> int:
        return self.tile.get_state_width(self.spatial.lane_count)

    @property
    def _block_state_size(self) -> int:
        return round_up(math.prod(self.spatial.slot_counts) * self._tile_state_size, LINE_BYTES // 4)

    def _allocate_states(self, builder: Builder, block_count: Index) -> list[View]:
        size = block_count * self._block_state_size
        return [builder.allocate_scratch(dtype, size, "state") for dtype in self.tile.state_dtypes]

    def _locate_state(self, builder: Builder, states: list[View], ranges: Sequence[Range], tile: Tile) -> list[View]:
        """Return the views of the state of `tile`, one of the tiles of the block at `ranges`."""
        index: Index = 0
        tiling = self.spatial
        for segment, (start, _), size, count in zip(tile, ranges, tiling.tile_sizes, tiling.slot_counts, strict=True):
            position = segment.start - start
            index = index * count + position // size + (0 if segment.size == size else position % size)
        return [builder.move_view(view.add_offset(index * self._tile_state_size)) for view in states]

    def _load_state(self, views: Sequence[View], tile: Tile) -> list[Expr]:
        width = self.tile.get_state_width(math.prod(segment.size for segment in tile))
        return [load_vector(view, 0, width) for view in views]

    def _store_state(self, builder: Builder, views: Sequence[View], values: Sequence[Expr]) -> None:
        for view, value in zip(views, values, strict=True):
            store_vector(builder, view, 0, value)
