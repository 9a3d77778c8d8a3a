"""Which reducers may combine their terms in any order and grouping."""

import math
from typing import Any

from tvm import tirx

from ..ir.expressions import Expr, get_llvm_intrinsic_name, get_node_id, get_operands, get_scalar_dtype, inline_lets
from ..ir.machine import get_register_dtype

_NEUTRAL_VALUES = {tirx.Add: 0, tirx.Mul: 1, tirx.Or: 0, tirx.And: 1, tirx.BitwiseOr: 0, tirx.BitwiseXor: 0}
_EXTREMUM_SIGNS = {tirx.Max: 1, tirx.Min: -1, "llvm.maximum": 1, "llvm.minimum": -1}


def get_neutral_elements(reducer: Any) -> tuple[Expr, ...] | None:
    """Return the neutral element of each value of `reducer`, in its register dtype.

    Return None unless each value is one commutative and associative operation on its own two operands. The identity
    that a reducer declares is only its initial value, and is not trusted to be neutral.
    """
    elements = []
    for result, old, new in zip(inline_lets(list(reducer.result)), reducer.lhs, reducer.rhs, strict=True):
        operation, dtype = get_llvm_intrinsic_name(result) or type(result), get_register_dtype(get_scalar_dtype(old))
        if set(map(get_node_id, get_operands(result)[-2:])) != {get_node_id(old), get_node_id(new)}:
            return None
        if operation in _NEUTRAL_VALUES:
            elements.append(tirx.const(_NEUTRAL_VALUES[operation], dtype))
        elif operation not in _EXTREMUM_SIGNS:
            return None
        elif "float" in dtype:
            elements.append(tirx.const(-math.inf * _EXTREMUM_SIGNS[operation], dtype))
        else:
            elements.append((tirx.min_value if _EXTREMUM_SIGNS[operation] > 0 else tirx.max_value)(dtype))
    return tuple(elements)


def is_float_sum(reducer: Any) -> bool:
    is_sum = all(isinstance(result, tirx.Add) and "float" in get_scalar_dtype(result) for result in reducer.result)
    return is_sum and get_neutral_elements(reducer) is not None
