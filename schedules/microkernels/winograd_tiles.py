"""The loops over a region's Winograd tiles, and the transform of an image to scratch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from ..analysis.geometry import Axis, Geometry, Span
from ..ir.builder import Builder, Index, Variable, View
from ..ir.expressions import Expr, get_lane_count, get_scalar_dtype
from ..ir.integers import ceil_div, round_down_to_power_of_two
from ..ir.machine import Machine
from ..ir.vectors import broadcast, load_vector, reduce_mask, store_vector
from .tasks import Grid, iterate_tiles
from .tiling import Range
from .winograd_transforms import TAPS, Line, LineTransform, transform_square


def supports_winograd(geometry: Geometry) -> bool:
    return (
        geometry.dtype in ("float32", "float64")
        and min(geometry.group_inputs, geometry.group_outputs) > 1
        and all(axis.taps == TAPS and axis.stride == axis.divisor == abs(axis.dilation) == 1 for axis in geometry.axes)
    )


@dataclass(frozen=True)
class WinogradTiling:
    """Divides each region of `grid` into squares of `size` outputs. A transformed tile has `point_count` values."""

    grid: Grid
    size: int
    machine: Machine

    @property
    def side(self) -> int:
        return self.size + TAPS - 1

    @property
    def point_count(self) -> int:
        return self.side**2

    @property
    def tile_counts(self) -> list[int]:
        """The distinct numbers of tiles in a region, in ascending order."""
        rows, columns = ((part.min_size, part.size) for part in (self.grid.rows, self.grid.columns))
        return sorted({ceil_div(row, self.size) * ceil_div(column, self.size) for row in rows for column in columns})

    @cached_property
    def tile_count(self) -> int:
        return self.tile_counts[-1]

    @property
    def product_geometry(self) -> Geometry:
        """The pointwise convolution that is applied to each point, with a tile as a pixel."""
        geometry, tiles = self.grid.geometry, Axis(self.tile_count, self.tile_count)
        return replace(
            geometry,
            rows=Axis(1, 1),
            columns=tiles,
            channels_last=True,
            stored_dtype=geometry.dtype,
            input_pitch=0,
            output_pitch=0,
        )

    @property
    def input_axes(self) -> tuple[Axis, ...]:
        """The geometry's axes, with the taps in the order of their inputs."""
        axes = self.grid.geometry.axes
        return tuple(replace(a, dilation=1, offset=a.offset + min(a.dilation, 0) * (TAPS - 1)) for a in axes)

    @property
    def output_axes(self) -> tuple[Axis, ...]:
        return tuple(Axis(axis.outputs, axis.outputs) for axis in self.grid.geometry.axes)

    def get_point(self, row: int, column: int) -> int:
        """Points are numbered in the order in which `transform_square` yields them."""
        return column * self.side + row

    def get_point_offsets(self, points: View) -> dict[tuple[int, int], int]:
        """Return the offset of each (row, column) in `points`, whose first axis is the point."""
        pairs = itertools.product(range(self.side), range(self.side))
        return {pair: self.get_point(*pair) * points.strides[0] for pair in pairs}

    def store_points(self, builder: Builder, points: View, values: Iterable[tuple[int, int, Expr]]) -> None:
        offsets = self.get_point_offsets(points)
        for row, column, value in values:
            store_vector(builder, points, offsets[row, column], value)

    def get_vector_lanes(self, channel_count: int) -> int:
        return round_down_to_power_of_two(min(self.machine.get_lane_count(self.grid.geometry.dtype), channel_count))

    def split_axis(self, axis: Axis) -> list[Span]:
        return axis.split_unrolled(self.size, range(axis.taps))


class RegionTiles:
    """The tiles of one region, numbered in row-major order."""

    def __init__(self, builder: Builder, tiling: WinogradTiling, ranges: tuple[Range, Range]) -> None:
        self._builder, self._tiling, self._ranges = builder, tiling, ranges
        partitions = tiling.grid.rows, tiling.grid.columns
        extents = (partition.get_extent(outputs) for partition, outputs in zip(partitions, ranges, strict=True))
        row_count, self._column_count = (builder.bind_index(ceil_div(extent, tiling.size)) for extent in extents)
        self.count = builder.bind_index(row_count * self._column_count)

    def iterate_tiles(self, axes: Sequence[Axis]) -> Iterator[tuple[tuple[Span, Span], tuple[Index, Index], Index]]:
        """Emit the loops over the tiles. Yield the spans, the first output and the index of each kind of tile."""
        builder, tiling, (rows, columns) = self._builder, self._tiling, self._ranges
        for row_span, row in iterate_tiles(builder, tiling.split_axis(axes[0]), rows, "row"):
            for column_span, column in iterate_tiles(builder, tiling.split_axis(axes[1]), columns, "column"):
                index = (row - rows[0]) // tiling.size * self._column_count + (column - columns[0]) // tiling.size
                yield (row_span, column_span), (row, column), builder.bind_index(index, "tile")

    def transform_image(
        self, transform: LineTransform, axes: Sequence[Axis], image: View, target: View, channel_count: int
    ) -> None:
        """`image` is indexed by (row, column, channel), and `target` by (point, tile, channel)."""
        builder, tiling = self._builder, self._tiling
        lanes, side = tiling.get_vector_lanes(channel_count), tiling.size + axes[0].taps - 1
        for spans, origin, index in self.iterate_tiles(axes):
            # The inputs that the tile's outputs read, relative to the first one.
            rows, columns = (
                {n for n in range(span.size + axis.taps - 1) if 0 <= span.start + axis.offset + n < axis.inputs}
                for axis, span in zip(axes, spans, strict=True)
            )
            with builder.open_covering_loop(channel_count, lanes, "channel") as channel:
                source = builder.move_view(image, origin[0] + axes[0].offset, origin[1] + axes[1].offset, channel)
                points = builder.move_view(target, 0, index, channel)
                offsets = {(row, column): source.get_offset(row, column, 0) for row in rows for column in columns}
                tiling.store_points(builder, points, emit_transform(builder, transform, side, source, offsets, lanes))


def emit_transform(
    builder: Builder, transform: LineTransform, side: int, source: View, offsets: dict[tuple[int, int], int], lanes: int
) -> Iterator[tuple[int, int, Expr]]:
    """Transform the square of vectors at `offsets`, in which a missing (row, column) is 0."""
    zero = broadcast(tirx.const(0, get_scalar_dtype(load_vector(source))), lanes)

    def load_value(row: int, column: int) -> Expr:
        is_present = (row, column) in offsets
        return builder.bind_value(load_vector(source, offsets[row, column], lanes)) if is_present else zero

    def bind_line(values: Line) -> Line:
        line = [builder.bind_value(value) for value in values]
        builder.emit_fence()
        return line

    return transform_square(transform, side, load_value, bind_line)


class FiniteCheck:
    """Detects an infinity or a NaN among vectors, by their sum.

    A transform subtracts infinities from each other, and may overflow, where the direct sum does neither.
    """

    def __init__(self, builder: Builder, dtype: str, lanes: int) -> None:
        self._sum = Variable(builder, broadcast(tirx.const(0, dtype), lanes), "check_sum")
        self._line: list[Expr] = []

    def add_value(self, value: Expr, ends_line: bool) -> None:
        """A line is summed first, which keeps the dependency chain through the loop short."""
        self._line.append(value)
        if ends_line:
            self._sum.set(self._sum.value + sum(self._line[1:], self._line[0]))
            self._line.clear()

    def has_failed(self) -> Expr:
        value = self._sum.value
        infinity = broadcast(tirx.const(float("inf"), get_scalar_dtype(value)), get_lane_count(value))
        return tirx.Not(reduce_mask("and", tirx.LT(tirx.abs(value), infinity)))
