"""The template for stages without a reduction: arithmetic with broadcasting, copies, transposes and gathers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..analysis.loop_nest import LoopNest
from ..ir.builder import Builder, Index, View
from ..ir.machine import Machine
from ..microkernels.evaluator import TileEvaluator
from ..microkernels.tiling import Tiling


@dataclass(frozen=True, eq=False)
class ElementwisePlan:
    """A task is one block of `tiling`."""

    nest: LoopNest
    machine: Machine
    tiling: Tiling

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        if self.nest.is_empty:
            return
        cycles = estimate_cycles(self.nest, self.machine)
        with builder.open_parallel_region(self.tiling.block_count, cycles) as tasks, builder.open_loop(*tasks) as task:
            for tile in self.tiling.iterate_tiles(builder, self.tiling.emit_block_ranges(builder, task)):
                TileEvaluator(builder, self.machine, self.nest, memory, tile).store_outputs()


def estimate_cycles(nest: LoopNest, machine: Machine) -> Index:
    """Return the approximate time of `nest` on one core, at two instructions a cycle."""
    loops = [loop for loop in (*nest.spatial_loops, *nest.reduce_loops) if not loop.is_irregular]
    instruction_count = nest.instruction_count + len(nest.reads) + len(nest.stage.outputs)
    return math.prod(loop.extent for loop in loops) * instruction_count // (2 * machine.get_lane_count("float32"))
