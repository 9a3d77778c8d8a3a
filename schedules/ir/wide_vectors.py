"""Loads and stores of a whole tile as one wide vector, which LLVM splits into registers."""

import itertools
from collections.abc import Sequence

from tvm import tirx

from .affine import AffineVector
from .builder import Builder, Variable, View
from .expressions import Expr, get_lane_count
from .integers import round_up_to_power_of_two
from .machine import Machine, get_item_size, get_register_dtype, get_storage_dtype
from .vector_loader import VectorLoader
from .vectors import (
    broadcast,
    concatenate,
    create_prefix_mask,
    extract_lane,
    load_bits,
    load_masked,
    load_vector,
    reduce_mask,
    shuffle_lanes,
    store_vector,
    transpose_vectors,
    widen_value,
)

type Pattern = tuple[int, ...]


def select_lanes(value: Expr, lanes: Sequence[int | None], fill: Expr | None = None) -> Expr:
    """Return the vector of the given `lanes` of `value`, with `fill` for None."""
    if get_lane_count(value) == 1 and None not in lanes:
        return broadcast(value, round_up_to_power_of_two(len(lanes)))
    return shuffle_lanes([value], [None if lane is None else (0, lane) for lane in lanes], fill)


def load_affine(builder: Builder, machine: Machine, view: View, offsets: AffineVector) -> Expr:
    """Load the element at each of `offsets`, all of which must be valid."""
    view = builder.move_view(view.add_offset(offsets.base))
    if offsets.is_uniform:
        return load_vector(view, offsets.first_offset)
    lanes = _get_register_lanes(machine, view, len(offsets.offsets))
    patterns = list(itertools.batched(offsets.offsets.tolist(), lanes, strict=False))
    loader, vectors = VectorLoader(builder, machine, view, patterns), _load_transposed(builder, machine, view, patterns)
    parts = [vectors[pattern] if pattern in vectors else loader.load_vector(pattern) for pattern in patterns]
    return _join_registers(parts, lanes)


def load_guarded(builder: Builder, machine: Machine, view: View, offsets: AffineVector, mask: Expr) -> Expr:
    """Load the lanes in `mask`, of which there is at least one. The others are undefined."""
    count = len(offsets.offsets)
    result = Variable(builder, broadcast(tirx.const(0, get_register_dtype(view.dtype)), get_lane_count(mask)), "loaded")
    is_full = builder.bind_value(reduce_mask("and", tirx.Or(mask, tirx.Not(create_prefix_mask(count)))))
    with builder.open_if(is_full):
        result.set(load_affine(builder, machine, view, offsets))
    with builder.open_if(tirx.Not(is_full)):
        if offsets.offsets.tolist() == list(range(offsets.first_offset, offsets.first_offset + count)):
            zero = tirx.const(0, get_storage_dtype(view.dtype))
            result.set(load_masked(view.add_offset(offsets.first_lane), 0, mask, zero))
        else:
            result.set(gather_elements(builder, view, offsets.to_expr("int64"), count, mask))
    return result.value


def gather_elements(builder: Builder, view: View, offsets: Expr, count: int, mask: Expr | None) -> Expr:
    """Load one element for each of the first `count` lanes of `offsets`. A lane outside `mask` loads element 0."""
    if mask is not None:
        offsets = tirx.Select(mask, offsets, broadcast(tirx.const(0, "int64"), get_lane_count(offsets)))
    offsets = builder.bind_value(offsets)
    elements = [load_bits(view.add_offset(extract_lane(offsets, lane)), 0, 1) for lane in range(count)]
    return widen_value(builder.bind_value(_join_registers(elements, 1)), view.dtype)


def store_affine(builder: Builder, machine: Machine, view: View, offsets: AffineVector, value: Expr) -> None:
    """Store each lane of `value` at its offset, one run of consecutive offsets at a time."""
    view, addresses = builder.move_view(view.add_offset(offsets.base)), offsets.offsets.ravel().tolist()
    value, lanes = builder.bind_value(value), _get_register_lanes(machine, view, len(addresses))
    for _, run in itertools.groupby(range(len(addresses)), lambda lane: addresses[lane] - lane):
        for part in itertools.batched(run, lanes, strict=False):
            store_vector(builder, view, addresses[part[0]], select_lanes(value, part), len(part))


def _get_register_lanes(machine: Machine, view: View, count: int) -> int:
    return min(machine.get_lane_count(view.dtype), round_up_to_power_of_two(count))


def _join_registers(parts: list[Expr], lanes: int) -> Expr:
    """Concatenate vectors of up to `lanes` lanes, with undefined lanes up to a power of two."""
    last, last_lanes = parts[-1], get_lane_count(parts[-1])
    if last_lanes < lanes:
        last = broadcast(last, lanes) if last_lanes == 1 else concatenate([last] * (lanes // last_lanes))
    return concatenate([*parts[:-1], *[last] * (round_up_to_power_of_two(len(parts)) - len(parts) + 1)])


def _load_transposed(builder: Builder, machine: Machine, view: View, patterns: list[Pattern]) -> dict[Pattern, Expr]:
    """Load the groups of patterns that are consecutive columns of a block, by rows and a transpose."""
    vectors: dict[Pattern, Expr] = {}
    available, lanes = set(patterns), len(patterns[0])
    depth = min(machine.transposed_bytes // get_item_size(get_register_dtype(view.dtype)), lanes)
    for pattern in patterns:
        columns = [tuple(offset + shift for offset in pattern) for shift in range(depth)]
        is_block = len(pattern) == round_up_to_power_of_two(lanes) and len(set().union(*columns)) == lanes * depth
        if depth > 1 and is_block and all(column in available and column not in vectors for column in columns):
            rows = [load_bits(view, offset, depth) for offset in pattern]
            # Loading short rows side by side performs the wide steps of the transpose.
            joined = [builder.bind_value(widen_value(concatenate(rows[n::depth]), view.dtype)) for n in range(depth)]
            vectors.update(zip(columns, transpose_vectors(builder, joined), strict=True))
    return vectors
