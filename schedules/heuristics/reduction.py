"""Configs of the reduction template."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ..analysis.loop_nest import Loop, LoopNest
from ..analysis.stage import Stage
from ..ir.expressions import collect_variables, get_node_id
from ..ir.integers import round_down_to_power_of_two
from ..ir.machine import Machine
from ..microkernels.tiling import Tiling, clamp_to_extent
from ..templates.reduction import MIN_PARTITION_TERMS, PARTITIONED_TASK_COUNT, ReductionPlan
from .loop_sizes import choose_block_sizes, choose_tile_sizes
from .scheduler import Scheduler

# The terms of a task, and the factor that stands for a symbolic extent in estimates.
TASK_TERMS, SYMBOLIC_EXTENT = 16384, 1024


@dataclass(frozen=True)
class ReductionKnobs:
    # The float32 vectors of a tile.
    vectors: int
    # The terms that each lane accumulates in one block.
    steps: int
    # The outputs that a task completes one block for, before the next block.
    strip: int


class ReductionScheduler(Scheduler[ReductionKnobs]):
    template = "reduction"
    revision = 1
    knobs_type = ReductionKnobs

    def __init__(self, nest: LoopNest, machine: Machine) -> None:
        self._nest, self._machine, self._lanes = nest, machine, machine.get_lane_count("float32")
        self._is_irregular = any(loop.is_irregular for loop in nest.reduce_loops)

    @classmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        return cls(LoopNest(stage), machine) if stage.reduction else None

    @cached_property
    def _is_reduce_minor(self) -> bool:
        """Whether consecutive terms are nearer in memory than the terms of consecutive outputs."""
        nest = self._nest
        if not nest.reduce_loops or not nest.spatial_loops or self._is_irregular:
            return bool(nest.reduce_loops) and not self._is_irregular
        return nest.get_dominant_stride(nest.reduce_loops[-1]) < nest.get_dominant_stride(nest.spatial_loops[-1])

    @cached_property
    def default_knobs(self) -> ReductionKnobs:
        vectors = 4 if self._nest.instruction_count <= 600 else 1
        inner = self._nest.spatial_loops[-1:]
        if self._is_reduce_minor or _estimate_iterations(inner) <= vectors * self._lanes:
            return ReductionKnobs(vectors, 128, 1)
        # The terms of an output are far apart. A few long rows at a time suit the hardware's prefetchers.
        return ReductionKnobs(vectors, 8 if _estimate_iterations(self._nest.reduce_loops) > 16 else 16, 4096)

    def _get_domains(self) -> Mapping[str, Sequence[Any]]:
        return {"vectors": (1, 2, 4, 8), "steps": range(1, 257), "strip": range(1, 16385)}

    def _list_candidates(self, batch: int) -> Sequence[ReductionKnobs]:
        blocks = [(128, 1), (256, 1), (4, 4096), (8, 512), (8, 2048), (16, 2048), (32, 256)]
        return [ReductionKnobs(vectors, steps, strip) for vectors in (2, 4, 8) for steps, strip in blocks]

    def _choose_tile(self, lane_count: int) -> tuple[list[int], int]:
        """Return the tile sizes of the spatial loops, and that of the innermost reduce loop."""
        nest, spatial = self._nest, self._nest.spatial_loops
        if self._is_irregular:
            extents = [loop.extent for loop in nest.reduce_loops if loop.is_irregular]
            bound_ids = set(map(get_node_id, collect_variables(extents)))
            first = max((n + 1 for n, loop in enumerate(spatial) if get_node_id(loop.variable) in bound_ids), default=0)
            return [1] * first + choose_tile_sizes(nest, spatial[first:], lane_count), 1
        if nest.has_side_effects or not nest.reduce_loops:
            return choose_tile_sizes(nest, spatial, lane_count), 1
        inner = nest.reduce_loops[-1]
        if not self._is_reduce_minor:
            sizes = choose_tile_sizes(nest, spatial, lane_count)
            is_reassociable = nest.neutral_elements is not None and nest.has_constant_strides(inner)
            return sizes, round_down_to_power_of_two(lane_count // math.prod(sizes)) if is_reassociable else 1
        can_span_outputs = bool(spatial) and nest.has_constant_strides(spatial[-1])
        if nest.neutral_elements is None:
            # The lanes of the state are outputs, so the terms are loaded as a block and transposed.
            depth = self._machine.transposed_bytes // 4 if can_span_outputs else 1
            return choose_tile_sizes(nest, spatial, self._lanes), depth
        depth = clamp_to_extent(self._lanes, inner)
        sizes = choose_tile_sizes(nest, spatial, lane_count // depth) if can_span_outputs else [1] * len(spatial)
        return sizes, round_down_to_power_of_two(lane_count // math.prod(sizes)) if depth == self._lanes else depth

    def _create_plan(self, knobs: ReductionKnobs) -> ReductionPlan:
        nest, spatial_loops, reduce_loops = self._nest, self._nest.spatial_loops, self._nest.reduce_loops
        spatial_sizes, depth = self._choose_tile(knobs.vectors * self._lanes)
        reduce_sizes = [*[1] * (len(reduce_loops) - 1), depth][: len(reduce_loops)]
        reduced = Tiling.create(
            reduce_loops, reduce_sizes, choose_block_sizes(reduce_loops, reduce_sizes, knobs.steps * depth)
        )
        term_count = _estimate_iterations(reduce_loops)
        strip = max(knobs.strip, TASK_TERMS // term_count if term_count <= knobs.steps * depth else 1)
        spatial = Tiling.create(spatial_loops, spatial_sizes, choose_block_sizes(spatial_loops, spatial_sizes, strip))
        task_count = math.prod(count for count in spatial.block_counts if isinstance(count, int))
        is_long = term_count * math.prod(spatial.block_sizes) >= 2 * MIN_PARTITION_TERMS or any(
            not isinstance(loop.extent, int) for loop in reduce_loops
        )
        can_partition = nest.neutral_elements is not None and not self._is_irregular and not nest.has_side_effects
        is_partitioned = can_partition and is_long and 2 * task_count <= PARTITIONED_TASK_COUNT
        is_reduce_minor = self._is_reduce_minor and nest.neutral_elements is not None
        return ReductionPlan(
            nest, self._machine, spatial, reduced, is_reduce_minor, is_partitioned and not reduced.is_one_block
        )


def _estimate_iterations(loops: Sequence[Loop]) -> int:
    return max(math.prod(loop.extent if isinstance(loop.extent, int) else SYMBOLIC_EXTENT for loop in loops), 1)
