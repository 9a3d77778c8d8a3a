"""The NumPy equivalent of each scalar operation of a tensor expression."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from tvmconv.schedules.ir.expressions import (
    Expr,
    get_call_name,
    get_llvm_intrinsic_name,
    get_operands,
    get_scalar_dtype,
)


def _divide(a: Any, b: Any) -> Any:
    """Integer division truncates."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _count_leading_zeros(x: Any) -> Any:
    bits = x.view(f"u{x.itemsize}")
    return sum((bits >> shift == 0).astype(np.int32) for shift in range(8 * x.itemsize))


# By node type or intrinsic. An intrinsic that is absent has the name of a NumPy ufunc.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    # With a NaN, TVM's maximum and minimum return the second operand.
    "Max": lambda a, b: np.where(a > b, a, b),
    "Min": lambda a, b: np.where(a < b, a, b),
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "Select": np.where,
    "if_then_else": np.where,
    "likely": np.asarray,
    "clz": _count_leading_zeros,
    "erf": np.vectorize(math.erf, [np.float64]),
    "exp10": lambda x: 10**x,
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "ldexp": lambda x, exponent: x * np.exp2(exponent.astype(np.float64)),
    "maxnum": np.fmax,
    "minnum": np.fmin,
    "nearbyint": np.rint,
    "popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def widen(values: Any, dtype: str) -> np.ndarray:
    """Return `values` in the dtype that represents `dtype` during evaluation: float64 for every float."""
    return np.asarray(values).astype(np.float64 if "float" in dtype else dtype, copy=False)


def round_to_dtype(values: Any, dtype: str) -> np.ndarray:
    """Like `widen`, but round to a half-precision `dtype` first."""
    return widen(np.asarray(values).astype(dtype) if dtype.endswith("float16") else values, dtype)


def apply_operation(node: Expr, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Return the operation of `node`, which is neither a variable nor a read, on the values of its operands."""
    if isinstance(node, ir.expr.StringImm):
        return np.array(node.value)
    dtype = get_scalar_dtype(node)
    if isinstance(node, ir.expr.Constant):
        return widen(np.array(node.value).astype(dtype), dtype)
    if isinstance(node, tirx.Cast):
        return round_to_dtype(operands[0], dtype)
    name = get_call_name(node) or type(node).__name__
    if name == "reinterpret":
        return widen(operands[0].astype(get_scalar_dtype(get_operands(node)[0])).view(dtype), dtype)
    if name == "large_uint_imm":
        return np.array(int(operands[1]) << 32 | int(operands[0]), dtype)
    if name == "nextafter":
        operands = [operand.astype(dtype) for operand in operands]
    elif intrinsic := get_llvm_intrinsic_name(node):
        name, operands = intrinsic.removeprefix("llvm."), operands[1:]
    elif name == "call_pure_extern":
        name, operands = str(operands[0]), operands[1:]
        name = name.removesuffix("f") if dtype == "float32" else name
    if name not in _FUNCTIONS and not isinstance(getattr(np, name, None), np.ufunc):
        raise ValueError(f"the function {name} has no NumPy equivalent")
    return widen((_FUNCTIONS.get(name) or getattr(np, name))(*operands), dtype)
