"""Partitions an image into regions of outputs, and locates the inputs that a region reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..analysis.geometry import Axis, Geometry, Span
from ..ir.builder import Builder, Index, View, as_expr, emit_max, emit_min, emit_quotient
from ..ir.integers import ceil_div, round_up
from ..ir.machine import Machine
from .channels import ChannelPartition
from .knobs import FilterKnobs, WindowKnobs
from .tiling import Range


@dataclass(frozen=True)
class AxisPartition:
    """The outputs of an axis in parts of `size`. The last part may be shorter."""

    axis: Axis
    size: int

    @staticmethod
    def create(axis: Axis, size: int, tile_size: int) -> AxisPartition:
        return AxisPartition(axis, min(round_up(size, tile_size), axis.outputs))

    @property
    def count(self) -> int:
        return ceil_div(self.axis.outputs, self.size)

    @property
    def min_size(self) -> int:
        return self.axis.outputs % self.size or self.size

    @property
    def input_extent(self) -> int:
        return self.axis.get_input_extent(self.size)

    def emit_range(self, builder: Builder, part: Index) -> Range:
        start = builder.bind_index(part * self.size)
        return start, builder.bind_index(emit_min(start + self.size, self.axis.outputs))

    def get_extent(self, outputs: Range) -> Index:
        return self.size if self.min_size == self.size else outputs[1] - outputs[0]

    def find_nearest_task(self, position: Index, tasks_per_part: int) -> Index:
        """Return the task that starts nearest to `position`, which numbers the tasks as if `size` were 1."""
        outer, inner = _divide(position, self.axis.outputs * tasks_per_part)
        part, rest = _divide(inner, self.size * tasks_per_part)
        size = emit_min(self.axis.outputs - part * self.size, self.size)
        return (outer * self.count + part) * tasks_per_part + emit_quotient(rest + size // 2, size)

    def emit_first_input(self, builder: Builder, first_output: Index) -> Index:
        """Return the start of `input_extent` inputs that are inside the image and include all that the part reads."""
        axis = self.axis
        if self.input_extent == axis.inputs:
            return 0
        first = ceil_div(axis.get_numerator(first_output, 0 if axis.dilation > 0 else axis.taps - 1), axis.divisor)
        return builder.bind_index(emit_max(emit_min(first, axis.inputs - self.input_extent), 0))


@dataclass(frozen=True)
class Grid:
    """The regions of one image's outputs: bands of rows, strips of columns and chunks of channels."""

    geometry: Geometry
    rows: AxisPartition
    columns: AxisPartition
    channels: ChannelPartition

    @staticmethod
    def create(geometry: Geometry, knobs: WindowKnobs | FilterKnobs, tile_size: tuple[int, int]) -> Grid:
        return Grid(
            geometry,
            AxisPartition.create(geometry.rows, knobs.band, tile_size[0]),
            AxisPartition.create(geometry.columns, knobs.strip, tile_size[1]),
            ChannelPartition.create(geometry, knobs.chunk, knobs.channels),
        )

    @property
    def region_count(self) -> int:
        return self.rows.count * self.columns.count * self.channels.chunk_count

    @property
    def input_extents(self) -> tuple[int, int, int]:
        return self.rows.input_extent, self.columns.input_extent, self.channels.chunk_inputs

    @property
    def output_extents(self) -> tuple[int, int, int]:
        return self.rows.size, self.columns.size, self.channels.chunk_outputs


class Region:
    """One region of a grid, at run-time coordinates."""

    def __init__(self, builder: Builder, grid: Grid, chunk: Index, image: Index, band: Index, strip: Index) -> None:
        self._builder, self.grid, self.chunk, self.image = builder, grid, chunk, image
        geometry, rows, columns = grid.geometry, grid.rows, grid.columns
        self.group, self.output = map(builder.bind_index, grid.channels.get_origin(chunk))
        self.channel = builder.bind_index(self.group * geometry.group_outputs + self.output)
        self.ranges = rows.emit_range(builder, band), columns.emit_range(builder, strip)
        self.origin = row, column = self.ranges[0][0], self.ranges[1][0]
        self.input_origin = rows.emit_first_input(builder, row), columns.emit_first_input(builder, column)
        # Regions with equal keys read the same inputs.
        self.input_key = ((image * geometry.groups + self.group) * rows.count + band) * columns.count + strip

    @property
    def output_extents(self) -> tuple[Index, Index, int]:
        """The last band and the last strip may be shorter than the others."""
        grid = self.grid
        return (
            grid.rows.get_extent(self.ranges[0]),
            grid.columns.get_extent(self.ranges[1]),
            grid.channels.chunk_outputs,
        )

    @property
    def min_output_extents(self) -> tuple[int, int, int]:
        return self.grid.rows.min_size, self.grid.columns.min_size, self.grid.channels.chunk_outputs

    def select_input(self, array: View) -> View:
        """Return the region's image in `array` by (row, column, channel), starting at the region's first channel."""
        geometry = self.grid.geometry
        return self._select_image(array, geometry.input_strides, self.group * geometry.group_inputs)

    def select_output(self, array: View, strides: Sequence[int] = ()) -> View:
        return self._select_image(array, strides or self.grid.geometry.output_strides, self.channel)

    def _select_image(self, array: View, strides: Sequence[int], channel: Index) -> View:
        return self._builder.move_view(array.with_strides(strides), self.image, 0, 0, channel).with_strides(strides[1:])


def _divide(dividend: Index, divisor: int) -> tuple[Index, Index]:
    quotient = emit_quotient(dividend, divisor)
    return quotient, dividend - quotient * divisor


def iterate_tiles(builder: Builder, spans: Sequence[Span], outputs: Range, name: str) -> Iterator[tuple[Span, Index]]:
    """Emit a loop for each span, over its tiles within `outputs`. The caller emits each loop's body."""
    for span in spans:
        start, stop = emit_max(outputs[0], span.start), emit_min(outputs[1], span.stop)
        if span.stop - span.start == span.size and not isinstance(stop, int):
            with builder.open_if(as_expr(start) < stop):
                yield span, span.start
        else:
            with builder.open_loop(start, stop, span.size, name) as position:
                yield span, position


def estimate_image_cycles(geometry: Geometry, machine: Machine) -> int:
    """Estimate one core's cycles for one image: two vectors of terms per cycle, and one per vector loaded or stored."""
    return ceil_div(geometry.term_count // 2 + geometry.image_elements, machine.get_lane_count(geometry.dtype))
