"""Configs of the matmul template."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ..analysis.loop_nest import Loop, LoopNest
from ..analysis.matmul import Matmul, match_matmul
from ..analysis.stage import Stage
from ..ir.expressions import Expr, collect_reads, get_node_id
from ..ir.integers import ceil_div, round_up
from ..ir.machine import Machine, get_item_size
from ..microkernels.tiling import Tiling
from ..templates.matmul import MatmulPlan
from .loop_sizes import divide_evenly
from .scheduler import Scheduler

# With fewer rows or columns, a product is bound by memory, and the reduction template reads each element once.
MIN_ROWS, MIN_COLUMNS = 4, 5
# A longer sum is accumulated in float64 between its blocks.
MAX_FLOAT32_DEPTH = 16384


@dataclass(frozen=True)
class MatmulKnobs:
    # The register tile.
    rows: int
    vectors: int
    # The maximum rows and columns of a task, and the depth that is packed at once.
    band: int
    strip: int
    depth: int


class MatmulScheduler(Scheduler[MatmulKnobs]):
    template = "matmul"
    revision = 1
    knobs_type = MatmulKnobs

    def __init__(self, nest: LoopNest, matmul: Matmul, machine: Machine) -> None:
        self._nest, self._matmul, self._machine = nest, matmul, machine
        self._lanes = machine.get_lane_count(matmul.dtype)

    @classmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        if stage.reduction is None or (matmul := match_matmul(nest := LoopNest(stage))) is None:
            return None
        minimums = (matmul.row, MIN_ROWS), (matmul.column, MIN_COLUMNS), (matmul.depth, 2)
        is_small = any(isinstance(loop.extent, int) and loop.extent < minimum for loop, minimum in minimums)
        return None if is_small or nest.is_empty else cls(nest, matmul, machine)

    def _count_registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + vectors + (rows if self._machine.multiplies_by_lane else 1)

    def _list_tiles(self) -> list[tuple[int, int]]:
        """Return the (rows, vectors) that fit the registers, the fastest first."""

        def estimate_cost(tile: tuple[int, int]) -> float:
            rows, vectors = tile
            pairs = (self._matmul.row.extent, rows), (self._matmul.column.extent, vectors * self._lanes)
            padding = math.prod(round_up(extent, size) / extent for extent, size in pairs if isinstance(extent, int))
            # A load costs a fraction of a multiply-add, and fewer than 10 accumulators wait for each other.
            return padding * (max(rows * vectors, 10) + 0.3 * (rows + vectors)) / (rows * vectors)

        tiles = itertools.product(range(1, 13), range(1, 5))
        return sorted((t for t in tiles if self._count_registers(*t) < self._machine.registers), key=estimate_cost)

    @cached_property
    def default_knobs(self) -> MatmulKnobs:
        rows, vectors = self._list_tiles()[0]
        knobs = MatmulKnobs(rows, vectors, 192, 256, 1024 // get_item_size(self._matmul.dtype))
        # A small product is divided further, so that several threads have work.
        while min(knobs.band, knobs.strip) > 48 and _count_static_blocks(tiling := self._create_plan(knobs).output) < 8:
            band, strip = tiling.block_sizes[-2:]
            knobs = replace(knobs, band=ceil_div(band, 2)) if band > strip else replace(knobs, strip=ceil_div(strip, 2))
        return knobs

    def _get_domains(self) -> Mapping[str, Sequence[Any]]:
        return {"rows": range(1, 17), "vectors": range(1, 5)} | dict.fromkeys(
            ("band", "strip", "depth"), range(1, 1025)
        )

    def _list_candidates(self, batch: int) -> Sequence[MatmulKnobs]:
        blocks = itertools.product((48, 96, 192, 384), (64, 128, 256, 512), (128, 256, 512))
        return [MatmulKnobs(*tile, *block) for block in blocks for tile in self._list_tiles()[:3]]

    def _is_contiguous_along(self, factor: Expr, loop: Loop) -> bool:
        return any(self._nest.reads[get_node_id(read)].get_stride(loop) == 1 for read in collect_reads(factor))

    def _create_plan(self, knobs: MatmulKnobs) -> MatmulPlan:
        matmul, nest, lanes = self._matmul, self._nest, self._lanes
        row, column, depth = matmul.row, matmul.column, matmul.depth
        tile_columns, side = knobs.vectors * lanes, self._machine.transposed_bytes // get_item_size(matmul.dtype)
        # A factor that is contiguous along its outer loop is packed by transposing blocks.
        left_rows, right_depth = (
            side if self._is_contiguous_along(factor, loop) and nest.has_constant_strides(loop) else 1
            for factor, loop in ((matmul.left, row), (matmul.right, depth))
        )
        band = round_up(divide_evenly(row, knobs.band), math.lcm(knobs.rows, left_rows))
        strip = round_up(divide_evenly(column, knobs.strip), tile_columns)
        depth_size = round_up(divide_evenly(depth, knobs.depth), 2 * lanes)
        ones = [1] * len(matmul.batch)
        is_short = isinstance(depth.extent, int) and depth.extent <= MAX_FLOAT32_DEPTH
        return MatmulPlan(
            nest,
            self._machine,
            matmul,
            output=Tiling.create((*matmul.batch, row, column), (*ones, 1, tile_columns), (*ones, band, strip)),
            left=Tiling.create((row, depth), (left_rows, 2 * lanes), (band, depth_size)),
            right=Tiling.create((depth, column), (right_depth, tile_columns), (depth_size, strip)),
            tile_rows=knobs.rows,
            state_dtype=matmul.dtype if is_short else "float64",
        )


def _count_static_blocks(tiling: Tiling) -> int:
    return math.prod(count for count in tiling.block_counts if isinstance(count, int))
