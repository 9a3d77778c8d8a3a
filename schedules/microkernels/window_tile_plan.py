"""The shape, unrolling and vector layout of a window tile. The emitter and the cost model both read them here."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ..analysis.geometry import Axis, Geometry, Span
from ..ir.integers import ceil_div, round_up
from ..ir.machine import Machine
from .knobs import WindowKnobs
from .lanes import Lane, Vector, group_by_phase, split_into_runs, split_into_vectors, swap_middle_quarters

# A sum of products, a maximum of inputs, a sum of inputs, or any other reduction.
type TileKind = Literal["product", "maximum", "sum", "other"]
# The terms of one block of a long float32 sum.
SUM_BLOCK_TERMS = 256


@dataclass(frozen=True)
class VectorLayout:
    """An accumulator holds outputs of one phase, and a store consecutive outputs. With one phase they are equal."""

    accumulators: Sequence[Vector]
    # For each vector to store, the (accumulator, lane) of each of its lanes.
    stores: Mapping[Vector, Sequence[tuple[int, int]]]


@dataclass(frozen=True, eq=False)
class WindowTilePlan:
    """Pairs are (rows, columns). The heuristics create many plans for one stage, so every property is lazy."""

    geometry: Geometry
    machine: Machine
    kind: TileKind
    # The reduction is a float32 sum whose rounding errors must not grow with its length.
    is_long_sum: bool
    knobs: WindowKnobs

    @cached_property
    def is_planar(self) -> bool:
        """Whether vectors run along the width of one channel."""
        return self.geometry.channels_last == self.knobs.transpose

    @cached_property
    def is_along_width(self) -> bool:
        """Whether a vector holds several pixels: of one channel, or of all of a few channels."""
        channels, pixel_stride = self.knobs.channels, self.geometry.output_pitch or self.geometry.output_channels
        return self.is_planar or (2 * channels <= self.knobs.lanes and channels == pixel_stride)

    @cached_property
    def unrolled(self) -> tuple[bool, bool]:
        (rows, columns), unroll = self.geometry.axes, self.knobs.unroll
        return (
            unroll in ("rows", "both") or rows.taps == rows.period == 1,
            unroll in ("columns", "both") or columns.taps == columns.period == 1,
        )

    @property
    def unrolled_taps(self) -> tuple[int, int]:
        geometry = self.geometry
        return geometry.rows.taps if self.unrolled[0] else 1, geometry.columns.taps if self.unrolled[1] else 1

    @cached_property
    def size(self) -> tuple[int, int]:
        """An unrolled axis has whole periods, so that consecutive tiles use the same taps."""
        (rows, columns), knobs = self.geometry.axes, self.knobs
        return (
            min(round_up(knobs.rows, rows.period if self.unrolled[0] else 1), rows.outputs),
            min(round_up(knobs.columns, columns.period if self.unrolled[1] else 1), columns.outputs),
        )

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        return self.geometry.get_block_shape(self.knobs.channels)

    @property
    def spans(self) -> list[list[Span]]:
        return list(map(split_axis, self.geometry.axes, self.size, self.unrolled, strict=True))

    @property
    def remaining_inputs(self) -> int:
        """The inputs of a group that are left after the loop that takes `knobs.inputs` at a time."""
        return self.geometry.group_inputs % self.knobs.inputs

    @property
    def has_loop(self) -> bool:
        return not all(self.unrolled) or self.knobs.inputs < self.geometry.group_inputs

    @property
    def is_pooling(self) -> bool:
        return self.kind in ("maximum", "sum")

    @property
    def iterations_per_sum_block(self) -> int | None:
        """The loop iterations after which the accumulators are added to float64 sums, or None if they never are."""
        terms = math.prod(self.unrolled_taps) * self.knobs.inputs
        return ceil_div(SUM_BLOCK_TERMS, terms) if self.is_long_sum and self.has_loop else None

    @property
    def loader_machine(self) -> Machine:
        """A shift replaces a load only if adjacent taps share their loads."""
        return replace(self.machine, shifts_cheaply=self.machine.shifts_cheaply and self.knobs.share == "all")

    @property
    def passes(self) -> Sequence[WindowTilePlan]:
        """With `separate`, a pass along each input row and a pass along the columns. Otherwise only this tile."""
        return self._separate_passes if self.knobs.separate else (self,)

    @cached_property
    def _separate_passes(self) -> Sequence[WindowTilePlan]:
        geometry, knobs = self.geometry, replace(self.knobs, separate=False)
        height, width = geometry.rows.inputs, geometry.columns.outputs
        # A strip is a multiple of `size`, so the tiles of both passes must divide it.
        columns = self.size[1] if self.is_planar or 2 * knobs.channels <= knobs.lanes else 1
        return (
            replace(self, geometry=replace(geometry, rows=Axis(height, height)), knobs=replace(knobs, rows=1)),
            replace(
                self, geometry=replace(geometry, columns=Axis(width, width)), knobs=replace(knobs, columns=columns)
            ),
        )

    def get_load_group(self, row_tap: int, column_tap: int, input_index: int) -> tuple[int, ...]:
        """Return a key that is equal for the terms that share their loads, and that orders those groups."""
        # With a multiply by lane, one load provides the inputs of a whole vector.
        inputs_per_load = self.knobs.lanes if self.machine.multiplies_by_lane and not self.is_planar else 1
        taps = {"all": (), "down": (column_tap,), "none": (row_tap, column_tap)}[self.knobs.share]
        return *taps, input_index // inputs_per_load

    @cached_property
    def deinterleaves_inputs(self) -> bool:
        """Whether the taps of a row at stride 2 share de-interleaving loads."""
        axis = self.geometry.columns
        return (
            self.machine.has_deinterleaving_loads
            and (axis.stride, axis.divisor, axis.dilation) == (2, 1, 1)
            and self.is_planar
            and self.unrolled_taps[1] > 1
            and self.loader_machine.can_deinterleave(self.geometry.stored_dtype, self.knobs.lanes)
        )

    def has_paired_vectors(self, columns: int) -> bool:
        """Return whether the vectors of a row of `columns` are pairs, with the even and the odd outputs of a range.

        The inputs of such a pair are one de-interleaving load, and its taps need half of the shifts.
        """
        return (
            self.deinterleaves_inputs
            and self.kind == "product"
            and self.geometry.group_inputs == self.geometry.group_outputs == 1
            and self.unrolled_taps[1] > 2
            and columns >= 2 * self.knobs.lanes
            and ceil_div(columns, self.knobs.lanes) % 2 == 0
        )

    def list_anchors(self, vectors: Sequence[Vector]) -> list[tuple[int, int]]:
        """Return the (output column, tap) at whose input the shared loads of each accumulator start."""
        columns = [vector[0].column for vector in vectors]
        if not self.deinterleaves_inputs:
            return [(column, 0) for column in columns]
        if self.has_paired_vectors(1 + max(vector[-1].column for vector in vectors)):
            columns = [columns[index - index % 2] for index in range(len(columns))]
        # Loads that start after the padding need no blend: a shift inserts it.
        tap = max(min(-self.geometry.columns.get_input(0, 0), self.unrolled_taps[1] - 1), 0)
        return [(column, tap) for column in columns]

    def create_layout(self, rows: int, columns: int, strides: Sequence[int]) -> VectorLayout:
        """Return the vectors of a tile of that size, for a destination with `strides`."""
        geometry, lanes = self.geometry, self.knobs.lanes
        runs = split_into_runs(Lane(rows, columns, *self.block_shape), strides, lanes)
        if self.has_paired_vectors(columns) and len(runs[0]) == columns:
            return _create_paired_layout([*split_into_vectors(run, 2 * lanes) for run in runs])
        phases = [*group_by_phase(run, geometry.rows.period, geometry.columns.period) for run in runs]
        vectors = [*split_into_vectors(phase, lanes) for phase in phases]
        step = geometry.columns.stride / geometry.columns.divisor
        if self.is_planar and self.machine.prefers_swapped_quarters(geometry.dtype, lanes, step):
            vectors = [swap_middle_quarters(vector) if len(vector) == lanes else vector for vector in vectors]
        indices = {vector: index for index, vector in enumerate(vectors)}
        sources = {lane: (index, n) for vector, index in indices.items() for n, lane in enumerate(vector)}
        stores = {
            vector: [(indices[vector], n) if vector in indices else sources[lane] for n, lane in enumerate(vector)]
            for run in runs
            for vector in split_into_vectors(run, lanes)
        }
        return VectorLayout(vectors, stores)

    def count_vectors(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Return the accumulators of `create_layout` along the rows, columns and channels, without listing them."""
        geometry, channels, lanes = self.geometry, self.knobs.channels, self.knobs.lanes
        if not self.is_along_width:
            return rows, columns, ceil_div(channels, lanes)
        phases, planes = min(geometry.columns.period, columns), channels if self.is_planar else 1
        run = columns * channels // planes
        if columns == geometry.columns.outputs and 2 * run <= lanes:
            phases *= min(geometry.rows.period, rows)
            return 1, phases * ceil_div(rows * run, phases * lanes), planes
        return rows, phases * ceil_div(run, phases * lanes), planes


def _create_paired_layout(ranges: Sequence[Vector]) -> VectorLayout:
    """Each of `ranges` has two vectors of consecutive outputs. Its accumulators are its even and its odd outputs."""
    stores: dict[Vector, Sequence[tuple[int, int]]] = {}
    for index, outputs in enumerate(ranges):
        selections, lanes = [(2 * index + n % 2, n // 2) for n in range(len(outputs))], len(outputs) // 2
        stores |= {outputs[:lanes]: selections[:lanes], outputs[lanes:]: selections[lanes:]}
    return VectorLayout([outputs[parity::2] for outputs in ranges for parity in (0, 1)], stores)


@functools.lru_cache(maxsize=1024)
def split_axis(axis: Axis, tile_size: int, is_unrolled: bool) -> list[Span]:
    return axis.split_unrolled(tile_size, range(axis.taps)) if is_unrolled else axis.split_rolled(tile_size)
