"""The vector form of each operation of a te expression."""

from collections.abc import Callable, Sequence

from tvm import ir, tirx

from .builder import Builder
from .expressions import (
    COMPARISONS,
    Expr,
    get_call_name,
    get_lane_count,
    get_llvm_intrinsic_name,
    get_operands,
    get_scalar_dtype,
    is_conditional,
    is_read,
)
from .machine import get_register_dtype, get_storage_dtype
from .math_functions import VECTOR_FUNCTIONS
from .vectors import (
    broadcast,
    concatenate,
    extract_lane,
    get_vector_dtype,
    narrow_value,
    prevent_narrowing,
    round_to_dtype,
    widen_value,
)

type Operation = Callable[[Builder, Sequence[Expr]], Expr]

# TVM lowers these to instructions on whole vectors.
_NATIVE_FUNCTIONS = {
    "sqrt",
    "rsqrt",
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "round",
    "nearbyint",
    "fma",
    "isnan",
    "popcount",
}
_C_FUNCTIONS = {"exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "erf", "hypot", "fmod", "nextafter"}
_C_FUNCTIONS |= {
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
}
# The instruction count of a math function.
_FUNCTION_COST = 25


def estimate_instruction_count(nodes: Sequence[Expr]) -> int:
    """Return the approximate number of arithmetic instructions for one vector of `nodes`."""
    operations = [node for node in nodes if get_operands(node) and not is_read(node)]
    return sum(_FUNCTION_COST if is_math_function(node) else 1 for node in operations)


def is_math_function(node: Expr) -> bool:
    return get_call_name(node) in _C_FUNCTIONS or get_call_name(node) in VECTOR_FUNCTIONS


def to_register_constant(constant: Expr) -> Expr:
    if not isinstance(constant, tirx.FloatImm) or get_register_dtype(dtype := get_scalar_dtype(constant)) == dtype:
        return constant
    return tirx.const(constant.value, get_register_dtype(dtype))


def create_operation(node: Expr) -> Operation:
    """Return a function that applies the operation of `node` to any mix of scalars and vectors of one width.

    Half-precision values are computed in float32, and rounded by a cast only. Both branches of a conditional are
    evaluated.
    """
    name, dtype = get_call_name(node), get_scalar_dtype(node)
    if isinstance(node, tirx.Cast):
        return lambda builder, operands: _emit_cast(builder, operands[0], dtype)
    if is_conditional(node):
        return lambda _, operands: tirx.Select(*match_lanes(operands))
    if isinstance(node, (*COMPARISONS, tirx.Max, tirx.Min)) and get_scalar_dtype(node.a) == "bool":
        # TVM would compare bools as floats.
        def compare_bools(builder: Builder, operands: Sequence[Expr]) -> Expr:
            result = type(node)(*(narrow_value(operand, "bool") for operand in match_lanes(operands)))
            return _emit_cast(builder, result, "bool")

        return compare_bools
    if isinstance(node, (tirx.Add, tirx.Sub, tirx.Mul)) and dtype in ("uint32", "uint64"):
        return lambda _, operands: _emit_wrapping_operation(type(node), match_lanes(operands))
    if not name:
        return lambda _, operands: type(node)(*match_lanes(operands))
    if name == "likely":
        return lambda _, operands: operands[0]
    if name == "reinterpret":
        return lambda _, operands: _emit_reinterpret(operands[0], get_scalar_dtype(node.args[0]), dtype)
    if comparison := {"llvm.maximum": tirx.GT, "llvm.minimum": tirx.LT}.get(get_llvm_intrinsic_name(node) or ""):
        # LLVM cannot compile these two for every type and target.
        return lambda builder, operands: _emit_extremum(
            comparison, *match_lanes([*map(builder.bind_value, operands[1:])])
        )
    dtype = get_register_dtype(dtype)
    if name in VECTOR_FUNCTIONS and dtype == "float32":
        return lambda builder, operands: VECTOR_FUNCTIONS[name](builder, operands[0])
    if name in _NATIVE_FUNCTIONS:
        return lambda _, operands: _emit_call(node.op, dtype, match_lanes(operands))
    if name == "copysign":
        return lambda _, operands: _emit_copysign(*match_lanes(operands))
    return lambda builder, operands: _emit_for_each_lane(builder, node, dtype, operands)


def match_lanes(values: Sequence[Expr]) -> list[Expr]:
    lanes = max(map(get_lane_count, values))
    return [broadcast(value, lanes) for value in values]


def _emit_call(function: ir.Op, dtype: str, operands: Sequence[Expr]) -> Expr:
    return ir.Call(function, list(operands), ret_ty=get_vector_dtype(dtype, get_lane_count(operands[0])))


def _emit_wrapping_operation(operation: type, operands: Sequence[Expr]) -> Expr:
    """TVM tells LLVM that unsigned arithmetic never wraps. With twice the bits it does not, and LLVM narrows it."""
    dtype, lanes = get_scalar_dtype(operands[0]), get_lane_count(operands[0])
    wide_dtype = f"{'uint' if operation is tirx.Mul else 'int'}{2 * int(dtype.removeprefix('uint'))}"
    result = operation(*(tirx.Cast(get_vector_dtype(wide_dtype, lanes), operand) for operand in operands))
    return tirx.Cast(get_vector_dtype(dtype, lanes), result)


def _emit_copysign(magnitude: Expr, sign: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(magnitude.ty.dtype, "llvm.copysign", magnitude, sign)


def _emit_extremum(comparison: type, old: Expr, new: Expr) -> Expr:
    return tirx.Select(tirx.Or(tirx.isnan(new), comparison(new, old)), new, old)


def _emit_for_each_lane(builder: Builder, node: Expr, dtype: str, operands: Sequence[Expr]) -> Expr:
    """Call a function that has no vector form once for each lane."""
    name, results = get_call_name(node), []
    is_vector = [not isinstance(operand, ir.expr.Constant) and get_lane_count(operand) > 1 for operand in operands]
    operands = [
        builder.bind_value(operand) if flag else operand for operand, flag in zip(operands, is_vector, strict=True)
    ]
    lanes = max((get_lane_count(operand) for operand, flag in zip(operands, is_vector, strict=True) if flag), default=1)
    for lane in range(lanes):
        scalars = [
            extract_lane(operand, lane) if flag else operand for operand, flag in zip(operands, is_vector, strict=True)
        ]
        if name == "ldexp":
            scalars[1] = scalars[1].astype("int32")
        if name in _C_FUNCTIONS or name == "ldexp":
            # TVM has no lowering for some of them, and inaccurate ones for others.
            results.append(tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *scalars))
        else:
            results.append(ir.Call(node.op, scalars, ret_ty=dtype))
    return concatenate(results)


def _emit_cast(builder: Builder, value: Expr, dtype: str) -> Expr:
    lanes = get_lane_count(value)
    if dtype == "int32" and get_scalar_dtype(value) in ("uint8", "int64"):
        return prevent_narrowing(tirx.Cast(get_vector_dtype(dtype, lanes), value))
    if dtype == "bool" and get_scalar_dtype(value) != "bool":
        return tirx.Not(tirx.EQ(value, broadcast(tirx.const(0, get_scalar_dtype(value)), lanes)))
    if get_scalar_dtype(value) != get_register_dtype(dtype):
        value = tirx.Cast(get_vector_dtype(get_register_dtype(dtype), lanes), value)
    return round_to_dtype(builder, value, dtype)


def _emit_reinterpret(value: Expr, source_dtype: str, dtype: str) -> Expr:
    stored = get_vector_dtype(get_storage_dtype(dtype), get_lane_count(value))
    return widen_value(tirx.reinterpret(stored, narrow_value(value, source_dtype)), dtype)
