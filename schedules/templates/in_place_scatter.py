"""A scatter for keys that are known to be positions inside their windows, such as validated max-pool indices.

A key is then its output's offset, so nothing is decoded or copied. A task has whole planes, and is their only writer.
"""

from collections.abc import Sequence

from tvm import tirx

from ..analysis.patterns import Selection
from ..ir.builder import Builder, Variable, View, as_expr, emit_max, emit_min
from ..ir.integers import round_down_to_power_of_two
from ..ir.vectors import broadcast, load_vector, store_vector
from ..microkernels.tasks import Grid


def emit_in_place_scatter(
    builder: Builder, grid: Grid, selection: Selection, lanes: int, images: Sequence[View], outputs: View
) -> None:
    """The views are indexed by (row, column, channel). A block's channels are unrolled, since they are independent."""
    geometry, (rows, columns), block = grid.geometry, grid.geometry.axes, grid.channels.block[0]
    last_pixel = tirx.const(geometry.output_pixels - 1, "uint32")
    cleared = Variable(builder, as_expr(0), "cleared")
    with builder.open_loop(0, rows.inputs, name="row") as row:
        # Outputs are cleared just before the first sources that may contribute to them, so they stay in cache.
        required_rows = emit_max(emit_min(rows.get_output_stop(row), rows.outputs), cleared.value)
        stop = builder.bind_value(tirx.Select(as_expr(row) + 1 < rows.inputs, required_rows, as_expr(rows.outputs)))
        with builder.open_loop(builder.bind_value(cleared.value), stop, name="cleared_row") as cleared_row:
            _clear_row(builder, grid, builder.move_view(outputs, cleared_row, 0, 0), lanes)
        cleared.set(stop)
        with (
            builder.open_loop(0, columns.inputs, name="column") as column,
            builder.open_loop(0, grid.channels.chunk_outputs, block, "channel") as channel,
        ):
            keys, values = (builder.move_view(images[n], row, column, channel) for n in selection.images)
            planes = builder.move_view(outputs, 0, 0, channel)
            for lane in range(block):
                key = selection.emit_keys(builder, load_vector(keys, keys.get_offset(0, 0, lane)))
                # An invalid key gives a wrong result, but no access outside the planes.
                pixel = builder.bind_value(tirx.Min(tirx.reinterpret("uint32", key), last_pixel)).astype("int64")
                output = planes.add_offset(planes.get_offset(0, pixel, lane))
                store_vector(
                    builder, output, 0, load_vector(output) + load_vector(values, values.get_offset(0, 0, lane))
                )


def _clear_row(builder: Builder, grid: Grid, row: View, lanes: int) -> None:
    extents = grid.geometry.columns.outputs, grid.channels.chunk_outputs
    (_, length), (stride, count) = sorted(zip(row.strides[1:], extents, strict=True))
    if stride == length:
        length, count = length * count, 1
    lanes = round_down_to_power_of_two(min(lanes, length))
    with builder.open_loop(0, count, name="run") as run, builder.open_covering_loop(length, lanes) as start:
        store_vector(builder, row.add_offset(run * stride + start), 0, broadcast(tirx.const(0, row.dtype), lanes))
