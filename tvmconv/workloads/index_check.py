"""The tensor expression that detects a max-pool index outside its window.

It runs before each gradient, so it avoids divisions and comparisons. In unsigned arithmetic a negative offset is a
large one, and `max(value, limit) - limit` is non-zero exactly if `value` exceeds `limit`.
"""

import functools
import operator

from tvm import te, tirx

from tvmconv.arguments import INDEX_LIMIT
from tvmconv.geometry import Slide
from tvmconv.workloads.definitions import Expr, Slides


def define_index_check(indices: te.Tensor, layout: str, slides: Slides) -> te.Tensor:
    """Return a uint32 tensor of one element, which is 0 if each of `indices` is an input element of its window."""
    axes = [te.reduce_axis((0, size), axis.lower()) for axis, size in zip(layout, indices.shape, strict=True)]
    # A pool over channels is a single row of columns.
    rows, (column_axis, columns) = slides.get("H"), list(slides.items())[-1]
    padded_size = (rows.before + rows.size + rows.after + rows.stride if rows else 1) * columns.size
    bits = 32 if padded_size < INDEX_LIMIT else 64
    signed, unsigned = f"int{bits}", f"uint{bits}"

    def compute_excess(value: Expr, limit: Expr) -> Expr:
        limit = tirx.const(limit, unsigned) if isinstance(limit, int) else limit.astype(unsigned)
        return te.max(value, limit) - limit

    index = indices(*axes)
    violations = [(index >> tirx.const(32, "int64")).astype(unsigned)]
    first_column, max_offset = _get_column_range(columns, axes[layout.index(column_axis)].var.astype(signed))
    origin = first_column
    if rows:
        origin += rows.get_coordinate(axes[layout.index("H")].var.astype(signed), 0) * columns.size
    offset = index.astype(unsigned) - origin.astype(unsigned)
    if rows:
        # Subtract whole rows of the window by bisection. A subtraction that wraps around is discarded by the minimum.
        row_count = rows.taps
        while step := row_count // 2:
            offset = te.min(offset, offset - tirx.const(step * rows.dilation * columns.size, unsigned))
            row_count -= step
        if rows.reads_padding():
            violations.append(compute_excess(index.astype(unsigned), max(rows.size * columns.size - 1, 0)))
    violations.append(compute_excess(offset, max_offset))
    if columns.dilation > 1:
        violations.append(tirx.truncmod(offset, tirx.const(columns.dilation, unsigned)))
    violation = functools.reduce(operator.or_, violations)
    if bits == 64:
        violation = te.min(violation, tirx.const(1, unsigned)).astype("uint32")
    reduce_or = te.comm_reducer(lambda a, b: a | b, lambda dtype: tirx.const(0, dtype), "bitwise_or")
    return te.compute((1,), lambda _: reduce_or(violation, axes), name="is_invalid")


def _get_column_range(columns: Slide, output: Expr) -> tuple[Expr, Expr]:
    """Return the first input column that a window reads, and the largest offset from it within the input."""
    first, max_offset = columns.get_coordinate(output, 0), (columns.taps - 1) * columns.dilation
    if not columns.reads_padding():
        return first, max_offset
    clamped = te.max(first, first % columns.dilation)
    return clamped, te.min(first + max_offset, columns.size - 1) - clamped
