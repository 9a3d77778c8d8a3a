"""Vector shuffles, conversions, loads and stores.

A vector of n used lanes occupies a register of the next power of two. Its other lanes are undefined.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tvm import tirx

from .builder import Builder, View, as_expr
from .expressions import Expr, get_lane_count, get_scalar_dtype
from .integers import round_down_to_power_of_two, round_up_to_power_of_two
from .machine import get_register_dtype


def get_vector_dtype(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if get_lane_count(value) == lanes else tirx.Broadcast(value, lanes)


@functools.lru_cache(maxsize=1024)
def create_constant_vector(values: tuple[int, ...], dtype: str) -> Expr:
    return concatenate([tirx.const(value, dtype) for value in values])


def create_prefix_mask(count: int) -> Expr:
    """Return the mask of the used lanes of a vector of `count`."""
    return create_constant_vector(tuple(lane < count for lane in range(round_up_to_power_of_two(count))), "bool")


@functools.cache
def _create_lane_index(lane: int) -> Expr:
    return tirx.IntImm("int32", lane)


def shuffle(sources: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    return tirx.Shuffle(list(sources), [_create_lane_index(lane) for lane in lanes])


def concatenate(parts: Sequence[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else shuffle(parts, range(len(parts) * get_lane_count(parts[0])))


def extract_lane(value: Expr, lane: int) -> Expr:
    return value if get_lane_count(value) == 1 else shuffle([value], [lane])


def shuffle_lanes(
    sources: Sequence[Expr], selections: Sequence[tuple[int, int] | None], fill: Expr | None = None
) -> Expr:
    """Return the vector of `selections`, each a (source, lane). None is `fill`, or undefined without one."""
    width = round_up_to_power_of_two(len(selections))
    # Undefined lanes continue the first lane's shift, which keeps the shuffle a simple shift or blend.
    first, (first_source, first_lane) = next((j, chosen) for j, chosen in enumerate(selections) if chosen)
    default_source = first_source if fill is None else len(sources)
    operands = [*sources, fill]
    origins = [chosen or (default_source, (first_lane + j - first) % width) for j, chosen in enumerate(selections)]
    origins += [(first_source, (first_lane + j - first) % width) for j in range(len(selections), width)]
    used = list(dict.fromkeys(source for source, _ in origins))
    size = max(width, *(get_lane_count(operands[source]) for source in used))

    def extend_to_size(value: Expr) -> Expr:
        lanes = get_lane_count(value)
        return broadcast(value, size) if lanes == 1 else concatenate([value] * (size // lanes))

    result, positions = extend_to_size(operands[used[0]]), [lane for _, lane in origins]
    if get_lane_count(operands[used[0]]) == 1:
        positions = list(range(width))
    for source in used[1:]:
        is_scalar = get_lane_count(operands[source]) == 1
        indices = [
            size + (j if is_scalar else lane) if s == source else positions[j] for j, (s, lane) in enumerate(origins)
        ]
        result = shuffle([result, extend_to_size(operands[source])], indices * (size // width))
        positions = [lane if s in used[used.index(source) + 1 :] else j for j, (s, lane) in enumerate(origins)]
    return result if size == width and positions == list(range(width)) else shuffle([result], positions)


def transpose_vectors(builder: Builder, vectors: list[Expr]) -> list[Expr]:
    """Transpose each square of len(vectors) lanes, by one interleaving for each bit of its side."""
    side, lanes = len(vectors), get_lane_count(vectors[0])
    half = side // 2
    for _ in range(side.bit_length() - 1):
        orders = [
            [j // side * side + start + j % side // 2 + j % 2 * lanes for j in range(lanes)] for start in (0, half)
        ]
        vectors = [builder.bind_value(shuffle(vectors[n::half], order)) for n in range(half) for order in orders]
    return vectors


def sum_lanes(builder: Builder, value: Expr) -> Expr:
    while (half := get_lane_count(value) // 2) > 0:
        value = builder.bind_value(shuffle([value], range(half)) + shuffle([value], range(half, 2 * half)))
    return value


def reduce_mask(operation: str, mask: Expr) -> Expr:
    """Return the "and" or the "or" of the lanes of `mask`."""
    if get_lane_count(mask) == 1:
        return mask
    return tirx.call_llvm_pure_intrin("bool", f"llvm.vector.reduce.{operation}", mask)


def widen_value(bits: Expr, dtype: str) -> Expr:
    """Convert the elements of a buffer of `dtype` to its register dtype."""
    lanes = get_lane_count(bits)
    if dtype == "bool":
        return tirx.NE(bits, broadcast(tirx.const(0, "uint8"), lanes))
    if dtype == "bfloat16" and lanes == 8:
        # With the elements in both halves of a register, one byte shuffle replaces an extension and a shift.
        halves = tirx.reinterpret(
            "uint16x16", emit_arithmetic_fence(tirx.reinterpret("float32x8", concatenate([bits, bits])))
        )
        order = [*(16, lane + lane // 4 * 8) for lane in range(lanes)]
        return tirx.reinterpret("float32x8", shuffle([halves, broadcast(tirx.const(0, "uint16"), 16)], order))
    if dtype == "bfloat16":
        word = tirx.Cast(get_vector_dtype("uint32", lanes), bits) << broadcast(tirx.const(16, "uint32"), lanes)
        return tirx.reinterpret(get_vector_dtype("float32", lanes), word)
    return emit_arithmetic_fence(tirx.Cast(get_vector_dtype("float32", lanes), bits)) if dtype == "float16" else bits


def narrow_value(value: Expr, dtype: str) -> Expr:
    """The inverse of `widen_value`. It rounds to the nearest, ties to even."""
    lanes = get_lane_count(value)
    if dtype == "bool":
        return tirx.Cast(get_vector_dtype("uint8", lanes), value)
    if dtype != "bfloat16":
        return tirx.Cast(get_vector_dtype(dtype, lanes), value) if dtype == "float16" else value
    one, sixteen, half, nan = (broadcast(tirx.const(n, "uint32"), lanes) for n in (1, 16, 0x7FFF, 0x7FC00000))
    word = tirx.reinterpret(get_vector_dtype("uint32", lanes), value)
    rounded = prevent_narrowing(tirx.Select(tirx.isnan(value), nan, word + half + ((word >> sixteen) & one)))
    return tirx.Cast(get_vector_dtype("uint16", lanes), rounded >> sixteen)


def round_to_dtype(builder: Builder, value: Expr, dtype: str) -> Expr:
    """Return the register value that storing `value` as `dtype` and loading it again would give."""
    if get_register_dtype(dtype) == dtype:
        return value
    return widen_value(narrow_value(builder.bind_value(value), dtype), dtype)


def prevent_narrowing(value: Expr) -> Expr:
    """Keep 32-bit integer lanes as wide as the floats that they are selected with."""
    if get_scalar_dtype(value) not in ("int32", "uint32") or (lanes := get_lane_count(value)) == 1:
        return value
    floats = tirx.reinterpret(get_vector_dtype("float32", lanes), value)
    return tirx.reinterpret(value.ty.dtype, emit_arithmetic_fence(floats))


def emit_arithmetic_fence(floats: Expr) -> Expr:
    """Hide how `floats` is computed. LLVM would merge shuffles, or compare and select in a narrower source type."""
    return tirx.call_llvm_pure_intrin(floats.ty.dtype, "llvm.arithmetic.fence", floats)


def fix_base_address(builder: Builder, view: View, offset: int) -> View:
    """Make LLVM address `view` from its element at `offset`. NEON's long offsets must be positive and aligned."""
    if isinstance(view.origin, int):
        return view
    base = tirx.reinterpret("int64", emit_arithmetic_fence(tirx.reinterpret("float64", as_expr(view.origin + offset))))
    return replace(view, origin=builder.bind_index(base, "base") - offset)


def _create_ramp(view: View, offset: int, lanes: int) -> Expr:
    return view.get_index(offset) if lanes == 1 else tirx.Ramp(view.get_index(offset), as_expr(1), lanes)


def load_bits(view: View, offset: int, lanes: int) -> Expr:
    return tirx.BufferLoad(view.buffer, [_create_ramp(view, offset, lanes)])


def load_vector(view: View, offset: int = 0, lanes: int = 1) -> Expr:
    return widen_value(load_bits(view, offset, lanes), view.dtype)


def load_masked(view: View, offset: int, mask: Expr, fill: Expr) -> Expr:
    """Load the lanes in `mask` only. `fill` is the others' value, in the storage dtype."""
    address, others = tirx.address_of(load_bits(view, offset, 1)), broadcast(fill, get_lane_count(mask))
    return widen_value(tirx.call_llvm_intrin(others.ty.dtype, "llvm.masked.load", address, mask, others), view.dtype)


def store_vector(builder: Builder, view: View, offset: int, value: Expr, lanes: int | None = None) -> None:
    """Store the first `lanes` of `value`. A count that is no power of two takes two overlapping stores."""
    lanes = lanes or get_lane_count(value)
    bits = narrow_value(builder.bind_value(value), view.dtype)
    size = round_down_to_power_of_two(lanes)
    for start in sorted({0, lanes - size}):
        part = bits if size == get_lane_count(bits) else shuffle([bits], range(start, start + size))
        builder.add_statement(tirx.BufferStore(view.buffer, part, [_create_ramp(view, offset + start, size)]))


def store_masked(builder: Builder, view: View, offset: int, value: Expr, lanes: int) -> None:
    """Like `store_vector`, in one instruction if the machine `has_masked_stores`."""
    mask = create_constant_vector(tuple(lane < lanes for lane in range(get_lane_count(value))), "bool")
    arguments = narrow_value(builder.bind_value(value), view.dtype), tirx.address_of(load_bits(view, offset, 1)), mask
    builder.add_statement(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", *arguments)))
