"""Prefetches the next region's memory, a few cache lines for each tile of the current region.

A tile reads many short runs at large strides, which hardware prefetchers predict badly, and a copy has no arithmetic
to overlap its cache misses with.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ..ir.builder import Builder, Index, Variable, View, as_expr
from ..ir.integers import ceil_div
from ..ir.machine import LINE_BYTES, get_item_size
from ..ir.vectors import load_bits
from .tasks import Region

# A batch up to this size stays in the last-level cache, where prefetching only costs instructions.
CACHED_BATCH_BYTES = 8 << 20
# More prefetches in one step would queue behind each other.
MAX_LINES_PER_STEP = 48
# The arguments of llvm.prefetch for reading data into L2.
_READ_DATA_TO_L2 = 0, 2, 1


@dataclass(frozen=True)
class PrefetchPlan:
    # The calls of `advance` during one region.
    step_count: int
    # A region follows the band above it, so the input rows that they share are already in cache.
    is_next_band: bool


@dataclass(frozen=True)
class Prefetcher:
    """Without cursors it emits nothing."""

    cursors: Sequence[_Cursor] = ()

    @staticmethod
    def create(
        builder: Builder,
        plan: PrefetchPlan,
        batch: Index,
        region: Region,
        inputs: Sequence[View],
        outputs: Sequence[View],
    ) -> Prefetcher:
        """Return a prefetcher for `region` of the arrays. It does nothing at run time if `batch` fits the cache."""
        grid, axis = region.grid, region.grid.geometry.rows
        is_enabled = as_expr(batch * grid.geometry.image_bytes) > CACHED_BATCH_BYTES
        rows, *other_extents = grid.input_extents
        new_rows = min(rows, ceil_div(grid.rows.size * axis.stride, axis.divisor)) if plan.is_next_band else rows
        origin = region.input_origin[0] + (rows - new_rows), region.input_origin[1], 0
        views = [builder.move_view(region.select_input(array), *origin) for array in inputs]
        views += [builder.move_view(region.select_output(array), *region.origin, 0) for array in outputs]
        extents = [(new_rows, *other_extents)] * len(inputs) + [grid.output_extents] * len(outputs)
        pairs = zip(views, extents, strict=True)
        return Prefetcher([_Cursor(builder, *pair, plan.step_count, is_enabled) for pair in pairs])

    def advance(self) -> None:
        for cursor in self.cursors:
            cursor.advance()


class _Cursor:
    """A position in one array's region, which it traverses in address order."""

    def __init__(
        self, builder: Builder, view: View, extents: Sequence[int], step_count: int, is_enabled: Index
    ) -> None:
        self._builder, self._view = builder, view.with_strides(())
        self._line_size = LINE_BYTES // get_item_size(view.dtype)
        # The region, or its first part, as `run_count` runs of `length` elements.
        length, run_count, self._run_stride = 1, 1, 0
        for stride, extent in sorted(zip(view.strides, extents, strict=True)):
            if run_count == 1 and stride <= length + self._line_size:
                length += (extent - 1) * stride
            elif extent > 1 and (run_count == 1 or stride == run_count * self._run_stride):
                run_count, self._run_stride = run_count * extent, self._run_stride or stride
        lines = ceil_div(length, self._line_size) + (run_count > 1)
        self._runs_per_step = min(ceil_div(run_count, step_count), max(MAX_LINES_PER_STEP // lines, 1))
        self._step = min(ceil_div(lines, max(step_count // run_count, 1)), MAX_LINES_PER_STEP) * self._line_size
        self._run_length = lines * self._line_size
        self._end = run_count * self._run_stride or self._run_length
        self._run_start = Variable(builder, tirx.Select(is_enabled, as_expr(0), as_expr(self._end)), "run_start")
        self._offset = Variable(builder, as_expr(0), "offset")

    def advance(self) -> None:
        builder, start, offset, step = self._builder, self._run_start, self._offset, self._step
        with builder.open_if(start.value + offset.value < self._end):
            view = builder.move_view(self._view.add_offset(builder.bind_value(start.value + offset.value)))
            for run in range(self._runs_per_step):
                for line_start in range(0, step, self._line_size):
                    _emit_prefetch(builder, view, run * self._run_stride + line_start)
            if not self._run_stride:
                start.set(start.value + step)
            elif step >= self._run_length:
                start.set(start.value + self._runs_per_step * self._run_stride)
            else:
                is_complete = builder.bind_value(offset.value + step >= self._run_length)
                start.set(tirx.Select(is_complete, start.value + self._run_stride, start.value))
                offset.set(tirx.Select(is_complete, as_expr(0), offset.value + step))


class FilterPrefetcher:
    """Prefetches the next chunk of a packed filter, `step` elements in each iteration of a tile's innermost loop.

    A chunk's first tile would otherwise wait for all of its weights. A network's last chunk precedes the next layer's.
    """

    def __init__(self, builder: Builder, weights: View, step: int) -> None:
        self._builder, self._weights, self._step = builder, weights.with_strides(()), step
        self._offset = Variable(builder, as_expr(0), "filter_offset")

    def seek(self, offset: Index) -> None:
        self._offset.set(as_expr(offset))

    def advance(self) -> None:
        offset = self._builder.bind_value(self._offset.value)
        for line_start in range(0, self._step, LINE_BYTES // get_item_size(self._weights.dtype)):
            _emit_prefetch(self._builder, self._weights.add_offset(offset), line_start)
        self._offset.set(offset + self._step)


def _emit_prefetch(builder: Builder, view: View, offset: int) -> None:
    """The address may be past the array's end: a prefetch never faults."""
    address = tirx.address_of(load_bits(view, offset, 1))
    builder.add_statement(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *_READ_DATA_TO_L2)))
