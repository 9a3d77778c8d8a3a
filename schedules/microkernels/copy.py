"""Copies a region between two layouts with whole vectors, and transposes and converts it as necessary."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ..ir.builder import Builder, Index, View
from ..ir.expressions import Expr
from ..ir.integers import round_down_to_power_of_two
from ..ir.machine import Machine, get_item_size, get_register_dtype
from ..ir.vectors import concatenate, load_bits, store_vector, transpose_vectors, widen_value


@dataclass(frozen=True)
class _Dimension:
    extent: Index
    min_extent: int
    target_stride: int
    source_stride: int


def emit_copy(
    builder: Builder,
    machine: Machine,
    target: View,
    source: View,
    extents: Sequence[Index],
    min_extents: Sequence[int] = (),
    convert: Callable[[Expr], Expr] | None = None,
) -> None:
    """`min_extents` has a lower bound for each of `extents`. It is required if some are known only at run time."""
    region = map(_Dimension, extents, min_extents or extents, target.strides, source.strides, strict=True)
    dimensions = _merge_dimensions([d for d in region if not isinstance(d.extent, int) or d.extent > 1])
    target_minor = next((d for d in dimensions if d.target_stride == 1), None)
    source_minor = next((d for d in dimensions if d.source_stride == 1), None)
    max_lanes = target_minor.min_extent if target_minor else 1
    lanes = round_down_to_power_of_two(min(machine.get_lane_count(target.dtype), max_lanes))
    depth = 1
    if source_minor and source_minor is not target_minor:
        max_depth = machine.transposed_bytes // get_item_size(get_register_dtype(target.dtype))
        depth = round_down_to_power_of_two(min(max_depth, source_minor.min_extent, lanes))

    with ExitStack() as nest:
        # The side in main memory is traversed in address order. The other side is scratch, which is in cache.
        sides = "target_stride", "source_stride"
        memory_side = max(sides, key=lambda side: sum(getattr(d, side) for d in dimensions))
        for dimension in sorted(dimensions, key=lambda d: -getattr(d, memory_side)):
            step = lanes if dimension is target_minor else depth if dimension is source_minor else 1
            start = nest.enter_context(builder.open_covering_loop(dimension.extent, step))
            target = target.add_offset(start * dimension.target_stride)
            source = source.add_offset(start * dimension.source_stride)
        target, source = (builder.move_view(view.with_strides(())) for view in (target, source))

        def convert_bits(bits: Expr) -> Expr:
            value = builder.bind_value(widen_value(bits, source.dtype))
            return builder.bind_value(convert(value)) if convert else value

        if target_minor is None or target_minor is source_minor:
            store_vector(builder, target, 0, convert_bits(load_bits(source, 0, lanes)))
            return
        # Concatenating short loads replaces the wide shuffles of the transpose.
        rows = [load_bits(source, lane * target_minor.source_stride, depth) for lane in range(lanes)]
        vectors = [convert_bits(concatenate(rows[first::depth])) for first in range(depth)]
        for index, vector in enumerate(transpose_vectors(builder, vectors)):
            store_vector(builder, target, index * source_minor.target_stride if source_minor else 0, vector)


def _merge_dimensions(dimensions: list[_Dimension]) -> list[_Dimension]:
    """Merge the dimensions that are contiguous with each other in both layouts."""
    merged: list[_Dimension] = []
    for outer in sorted(dimensions, key=lambda d: d.target_stride):
        inner = merged[-1] if merged and isinstance(merged[-1].extent, int) else None
        strides = (outer.target_stride, outer.source_stride)
        if inner and strides == (inner.extent * inner.target_stride, inner.extent * inner.source_stride):
            merged[-1] = replace(
                inner, extent=inner.extent * outer.extent, min_extent=inner.min_extent * outer.min_extent
            )
        else:
            merged.append(outer)
    return merged
