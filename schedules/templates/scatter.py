"""An alternative to the window tile, for a sum in which each source selects the one output that it contributes to.

That is max-pool's gradient. A tile compares the argmax at every tap of every output, which is wasteful for a large
window. Here each source is decoded once and added to its output, in the task's scratch and in a fixed order, so no
atomic operation is necessary.
"""

import functools
from collections.abc import Sequence

from tvm import tirx

from ..analysis.patterns import Selection
from ..ir.builder import Builder, Index, Variable, View, as_expr, emit_max, emit_min
from ..ir.expressions import Expr
from ..ir.integers import round_down_to_power_of_two
from ..ir.vectors import broadcast, create_constant_vector, get_vector_dtype, load_vector, store_vector
from ..microkernels.tasks import Grid, Region
from ..microkernels.tiling import Range


class Scatter:
    def __init__(self, builder: Builder, grid: Grid, selection: Selection, lanes: int) -> None:
        self._builder, self._geometry, self._selection = builder, grid.geometry, selection
        _, columns, channels = grid.input_extents
        self._lanes = round_down_to_power_of_two(min(lanes, channels))
        self._zeros = broadcast(tirx.const(0, grid.geometry.dtype), self._lanes)
        self._offsets = builder.allocate_scratch("int32", columns * channels, "offsets")
        self._values = builder.allocate_scratch(grid.geometry.dtype, columns * channels, "values")

    def emit(self, region: Region, images: Sequence[View], outputs: View, are_keys: bool) -> None:
        """All views have channels last. With `are_keys`, the saved argmax values are already converted to keys."""
        builder, axis, (start, stop) = self._builder, self._geometry.rows, region.ranges[0]
        first, (rows, columns, channels) = region.input_origin, region.grid.input_extents
        outputs = builder.move_view(outputs, *region.origin, 0)
        cleared = Variable(builder, as_expr(start), "cleared")
        with builder.open_loop(first[0], first[0] + rows, name="row") as row:
            # Outputs are cleared just before the first sources that may contribute to them, so they stay in cache.
            self._clear_rows(region, outputs, cleared, emit_min(axis.get_output_stop(row), stop))
            # A whole row is decoded first, so that no addition waits for its address.
            with (
                builder.open_loop(0, columns, name="column") as column,
                builder.open_covering_loop(channels, self._lanes) as channel,
            ):
                source = row, first[1] + column
                key, value = (
                    load_vector(builder.move_view(images[n], *source, channel), 0, self._lanes)
                    for n in self._selection.images
                )
                is_valid, (output_row, output_column) = self._decode_key(
                    key if are_keys else self._selection.emit_keys(builder, key), source, region.ranges
                )
                lane_indices = create_constant_vector(tuple(range(self._lanes)), "int32")
                channel_offset = self._broadcast_index(channel) + lane_indices
                row_stride, column_stride = map(self._broadcast_index, outputs.strides[:2])
                offset = channel_offset + output_row * row_stride + output_column * column_stride
                # A source that contributes to no output of this task adds 0 to the first pixel.
                slot = builder.bind_index(column * channels + channel)
                store_vector(builder, self._offsets.add_offset(slot), 0, tirx.Select(is_valid, offset, channel_offset))
                store_vector(builder, self._values.add_offset(slot), 0, tirx.Select(is_valid, value, self._zeros))
            builder.emit_fence()
            with builder.open_loop(0, columns * channels) as slot:
                output = outputs.add_offset(
                    builder.bind_value(load_vector(self._offsets.add_offset(slot)).astype("uint32")).astype("int64")
                )
                value = load_vector(self._values.add_offset(slot)).astype(outputs.dtype)
                store_vector(builder, output, 0, load_vector(output) + value)
        self._clear_rows(region, outputs, cleared, stop)

    def _clear_rows(self, region: Region, outputs: View, cleared: Variable, stop: Index) -> None:
        """Clear the region's rows from `cleared` to `stop`, and at least its first row."""
        builder, (_, columns, channels) = self._builder, region.output_extents
        zeros = broadcast(tirx.const(0, outputs.dtype), self._lanes)
        first, stop = (
            builder.bind_value(cleared.value),
            builder.bind_value(emit_max(emit_max(stop, cleared.value), region.origin[0] + 1)),
        )
        with (
            builder.open_loop(first, stop) as row,
            builder.open_loop(0, columns) as column,
            builder.open_covering_loop(channels, self._lanes) as channel,
        ):
            store_vector(builder, builder.move_view(outputs, row - region.origin[0], column, channel), 0, zeros)
        cleared.set(stop)

    def _decode_key(self, key: Expr, source: Sequence[Index], ranges: Sequence[Range]) -> tuple[Expr, list[Expr]]:
        """Return whether each lane's output is in the task and in the source's window, and its (row, column)."""
        builder, geometry = self._builder, self._geometry
        by_position = self._selection.by_position
        key = builder.bind_value(self._as_unsigned(key))
        width = geometry.columns.outputs if by_position else geometry.columns.taps
        divisor = self._as_unsigned(self._broadcast_index(width))
        quotient = builder.bind_value(tirx.Div(key, divisor))
        signed = get_vector_dtype("int32", self._lanes)
        conditions, coordinates = [], []
        parts = quotient, key - quotient * divisor
        for axis, part, index, (start, stop) in zip(geometry.axes, parts, source, ranges, strict=True):
            origin = builder.bind_index(index * axis.divisor - axis.offset)
            output = part.astype(signed)
            if not by_position:
                output = self._broadcast_index(origin) - output * self._broadcast_index(axis.dilation)
            elif (dilation := abs(axis.dilation)) > 1:
                remainder = tirx.Mod(self._broadcast_index(origin) - output, self._broadcast_index(dilation))
                conditions.append(remainder.equal(self._broadcast_index(0)))
            span = (axis.taps - 1) * axis.dilation
            low = builder.bind_index(emit_max(origin - max(span, 0), start))
            count = emit_max(emit_min(origin - min(span, 0) + 1, stop) - low, 0)
            # 0 <= output - low < count, in one comparison.
            distance = self._as_unsigned(output - self._broadcast_index(low))
            conditions.append(distance < self._as_unsigned(self._broadcast_index(count)))
            coordinates.append(output - self._broadcast_index(start))
        return functools.reduce(tirx.And, conditions), coordinates

    def _as_unsigned(self, value: Expr) -> Expr:
        return tirx.reinterpret(get_vector_dtype("uint32", self._lanes), value)

    def _broadcast_index(self, index: Index) -> Expr:
        return broadcast(as_expr(index).astype("int32"), self._lanes)
