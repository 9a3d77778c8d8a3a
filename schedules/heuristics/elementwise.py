"""Configs of the elementwise template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ..analysis.loop_nest import LoopNest
from ..analysis.stage import Stage
from ..ir.machine import LINE_BYTES, Machine
from ..microkernels.tiling import Tiling
from ..templates.elementwise import ElementwisePlan
from .loop_sizes import choose_block_sizes, choose_tile_sizes, divide_evenly
from .scheduler import Scheduler


@dataclass(frozen=True)
class ElementwiseKnobs:
    # The float32 vectors of a tile, and the elements of a task.
    vectors: int
    block: int


class ElementwiseScheduler(Scheduler[ElementwiseKnobs]):
    template = "elementwise"
    revision = 1
    knobs_type = ElementwiseKnobs

    def __init__(self, nest: LoopNest, machine: Machine) -> None:
        self._nest, self._machine = nest, machine

    @classmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        return None if stage.reduction else cls(LoopNest(stage), machine)

    @cached_property
    def default_knobs(self) -> ElementwiseKnobs:
        if self._transposed_index is not None:
            return ElementwiseKnobs(1 if self._machine.vector_bytes == LINE_BYTES else 2, 16384)
        # Several vectors hide the latency of a long chain of instructions, until they need too many registers.
        instruction_count = self._nest.instruction_count
        return ElementwiseKnobs(4 if instruction_count <= 600 else 1, 8192 if instruction_count < 16 else 2048)

    def _get_domains(self) -> Mapping[str, Sequence[Any]]:
        return {"vectors": (1, 2, 4, 8), "block": range(1, 2**20 + 1)}

    def _list_candidates(self, batch: int) -> Sequence[ElementwiseKnobs]:
        return [ElementwiseKnobs(vectors, block) for vectors in (1, 2, 4, 8) for block in (1024, 4096, 16384, 65536)]

    @cached_property
    def _transposed_index(self) -> int | None:
        """The index of an outer loop along which a read is contiguous, if the innermost loop strides through it."""
        nest, lanes = self._nest, self._machine.get_lane_count("float32")
        if nest.has_side_effects or len(nest.spatial_loops) < 2:
            return None
        *outer, inner = nest.spatial_loops
        if not nest.has_constant_strides(inner) or (isinstance(inner.extent, int) and inner.extent < lanes // 2):
            return None
        strided = [access for access in nest.reads.values() if abs(access.get_stride(inner) or 0) > 1]
        for index, loop in enumerate(outer):
            if nest.has_constant_strides(loop) and any(access.get_stride(loop) == 1 for access in strided):
                return index
        return None

    def _create_plan(self, knobs: ElementwiseKnobs) -> ElementwisePlan:
        loops, lanes = list(self._nest.spatial_loops), self._machine.get_lane_count("float32")
        if (index := self._transposed_index) is None:
            tile_sizes = choose_tile_sizes(self._nest, loops, knobs.vectors * lanes)
            block_sizes = choose_block_sizes(loops, tile_sizes, knobs.block)
        else:
            # A block is narrow, so that it reads a few long streams and writes whole cache lines.
            loops.insert(-1, loops.pop(index))
            tile_sizes = [1] * (len(loops) - 2) + [min(lanes, 8), knobs.vectors * lanes]
            rows = divide_evenly(loops[-2], max(knobs.block // max(tile_sizes[-1], LINE_BYTES // 4), 1))
            block_sizes = choose_block_sizes(loops, [*tile_sizes[:-2], rows, tile_sizes[-1]], knobs.block)
        return ElementwisePlan(self._nest, self._machine, Tiling.create(loops, tile_sizes, block_sizes))
