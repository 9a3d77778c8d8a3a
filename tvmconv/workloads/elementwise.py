"""The elementwise functions of a network, on scalar expressions. Floating-point functions propagate NaN."""

import operator
from collections.abc import Callable

from tvm import tirx

from tvmconv.workloads.definitions import ACTIVATIONS, Expr


def _is_float(value: Expr) -> bool:
    return "float" in str(value.ty.dtype)


def _to_constant(value: float, like: Expr) -> Expr:
    return tirx.const(value, like.ty.dtype)


def _select_first(is_first: Expr, a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(is_first, tirx.isnan(a)) if _is_float(a) else is_first, a, b)


def _clip(x: Expr, low: Expr, high: Expr) -> Expr:
    raised = tirx.Select(x < low, low, x)
    return tirx.Select(raised > high, high, raised)


def _guard_division(divide: Callable[[Expr, Expr], Expr], a: Expr, b: Expr, by_minus_one: Expr) -> Expr:
    """An integer division by 0 gives 0, and one by -1 wraps around, where the instruction would trap."""
    zero = _to_constant(0, a)
    if str(a.ty.dtype).startswith("uint"):
        return tirx.if_then_else(tirx.EQ(b, zero), zero, divide(a, b))
    quotient = tirx.if_then_else(tirx.EQ(b, _to_constant(-1, a)), by_minus_one, divide(a, b))
    return tirx.if_then_else(tirx.EQ(b, zero), zero, quotient)


def _divide(a: Expr, b: Expr) -> Expr:
    return tirx.Div(a, b) if _is_float(a) else _guard_division(tirx.Div, a, b, _to_constant(0, a) - a)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return tirx.floor(a / b) if _is_float(a) else _guard_division(tirx.FloorDiv, a, b, _to_constant(0, a) - a)


def _truncate_modulo(a: Expr, b: Expr) -> Expr:
    return tirx.fmod(a, b) if _is_float(a) else _guard_division(tirx.Mod, a, b, _to_constant(0, a))


def _floor_modulo(a: Expr, b: Expr) -> Expr:
    remainder, zero = _truncate_modulo(a, b), _to_constant(0, a)
    has_wrong_sign = tirx.Or(tirx.And(remainder < zero, b > zero), tirx.And(remainder > zero, b < zero))
    return tirx.Select(has_wrong_sign, remainder + b, remainder)


def _softplus(x: Expr) -> Expr:
    one, power = _to_constant(1, x), tirx.exp(-tirx.abs(x))
    shifted = one + power
    # log1p(power), with the rounding error of `shifted` compensated.
    logarithm = tirx.Select(shifted > one, tirx.log(shifted) * power / (shifted - one), power)
    return ACTIVATIONS["relu"](x) + logarithm


def _sign(x: Expr) -> Expr:
    zero, one = _to_constant(0, x), _to_constant(1, x)
    return tirx.Select(x > zero, one, tirx.Select(x < zero, tirx.Sub(zero, one), x))


# The node classes are used where Python's operators would fold x * 0 or x + 0, which differ for NaN and -0.
ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **ACTIVATIONS,
    **{name: getattr(tirx, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "sigmoid", "abs", "isnan")},
    **{name: getattr(tirx, name) for name in ("floor", "ceil", "sin", "cos", "tan", "atan", "power")},
    "copy": lambda x: x,
    "round": tirx.nearbyint,
    "negative": operator.neg,
    "sign": _sign,
    "softplus": _softplus,
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "fmod": _truncate_modulo,
    "mod": _floor_modulo,
    "maximum": lambda a, b: _select_first(a > b, a, b),
    "minimum": lambda a, b: _select_first(a < b, a, b),
    "clip": _clip,
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_not": lambda x: tirx.Select(x, tirx.const(False), tirx.const(True)),
    "where": tirx.Select,
}
