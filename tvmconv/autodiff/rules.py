"""The table of derivatives.

A rule takes the derivative `g` of the result and the operands, and returns the derivative of each operand: an
expression, `Where` for one that counts only under a condition, or None for a derivative of 0.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tvmconv.schedules.ir.expressions import Expr, get_call_name, get_llvm_intrinsic_name

from .conditions import negate_condition
from .expressions import cast, const_like, get_dtype, is_nan, widen_float


class Where(NamedTuple):
    condition: Expr
    value: Expr


type Derivatives = Sequence[Expr | Where | None]


def _route_by_condition(g: Expr, condition: Expr) -> Derivatives:
    return Where(condition, g), Where(negate_condition(condition), g)


def _differentiate_conditional(g: Expr, condition: Expr, *_: Expr) -> Derivatives:
    return None, *_route_by_condition(g, condition)


def _differentiate_fmod(g: Expr, a: Expr, b: Expr) -> Derivatives:
    return g, -g * tirx.trunc(a / b)


def _compute_sign(x: Expr) -> Expr:
    return tirx.Select(x > 0, const_like(1, x), tirx.Select(x < 0, const_like(-1, x), const_like(0, x)))


def _copy_sign_to_one(x: Expr) -> Expr:
    return tirx.copysign(const_like(1, x), x)


def _is_not_zero(x: Expr) -> Expr:
    return negate_condition(tirx.EQ(x, const_like(0, x)))


def _differentiate_power(g: Expr, x: Expr, y: Expr) -> Derivatives:
    # x ** 0 and 0 ** y are constant, but the formulas give NaN there.
    base_derivative = g * y * tirx.power(x, y - const_like(1, y))
    if isinstance(y, tirx.FloatImm):
        return base_derivative if y.value else None, None
    return Where(_is_not_zero(y), base_derivative), Where(_is_not_zero(x), g * tirx.power(x, y) * tirx.log(x))


def _differentiate_step(g: Expr, *operands: Expr) -> Derivatives:
    return [None] * len(operands)


def _subtract_square_from_one(x: Expr) -> Expr:
    return (const_like(1, x) - x) * (const_like(1, x) + x)


RULES: dict[type | str, Any] = {
    tirx.Add: lambda g, a, b: (g, g),
    tirx.Sub: lambda g, a, b: (g, -g),
    tirx.Mul: lambda g, a, b: (g * b, g * a),
    tirx.Div: lambda g, a, b: (g / b, -g * (a / b) / b),
    tirx.FloorDiv: _differentiate_step,
    tirx.FloorMod: lambda g, a, b: (g, -g * tirx.floor(a / b)),
    tirx.Mod: _differentiate_fmod,
    tirx.Max: lambda g, a, b: _route_by_condition(g, a >= b),
    tirx.Min: lambda g, a, b: _route_by_condition(g, a <= b),
    tirx.Select: _differentiate_conditional,
    # The derivative keeps the wider type, so that sums are rounded once.
    tirx.Cast: lambda g, x: (widen_float(g, get_dtype(x)),),
    "if_then_else": _differentiate_conditional,
    "likely": lambda g, x: (g,),
    "fma": lambda g, a, b, c: (g * b, g * a, g),
    "fmod": _differentiate_fmod,
    "fabs": lambda g, x: (g * _compute_sign(x),),
    "copysign": lambda g, x, y: (g * _compute_sign(x) * _copy_sign_to_one(y), None),
    "nextafter": lambda g, x, y: (g, None),
    "ldexp": lambda g, x, y: (g * tirx.exp2(cast(y, get_dtype(x))), None),
    "floor": _differentiate_step,
    "ceil": _differentiate_step,
    "trunc": _differentiate_step,
    "round": _differentiate_step,
    "nearbyint": _differentiate_step,
    "pow": _differentiate_power,
    "sqrt": lambda g, x: (g / (tirx.sqrt(x) * const_like(2, x)),),
    "rsqrt": lambda g, x: (g * tirx.rsqrt(x) / (x * const_like(-2, x)),),
    "hypot": lambda g, x, y: (g * x / tirx.hypot(x, y), g * y / tirx.hypot(x, y)),
    "exp": lambda g, x: (g * tirx.exp(x),),
    "exp2": lambda g, x: (g * tirx.exp2(x) * const_like(math.log(2), x),),
    "exp10": lambda g, x: (g * tirx.exp10(x) * const_like(math.log(10), x),),
    "log": lambda g, x: (g / x,),
    "log2": lambda g, x: (g / (x * const_like(math.log(2), x)),),
    "log10": lambda g, x: (g / (x * const_like(math.log(10), x)),),
    "log1p": lambda g, x: (g / (x + const_like(1, x)),),
    "sigmoid": lambda g, x: (g * tirx.sigmoid(x) * tirx.sigmoid(-x),),
    "erf": lambda g, x: (g * tirx.exp(-x * x) * const_like(2 / math.sqrt(math.pi), x),),
    "sin": lambda g, x: (g * tirx.cos(x),),
    "cos": lambda g, x: (-g * tirx.sin(x),),
    "tan": lambda g, x: (g / (tirx.cos(x) * tirx.cos(x)),),
    "asin": lambda g, x: (g / tirx.sqrt(_subtract_square_from_one(x)),),
    "acos": lambda g, x: (-g / tirx.sqrt(_subtract_square_from_one(x)),),
    "atan": lambda g, x: (g / (x * x + const_like(1, x)),),
    "atan2": lambda g, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    "sinh": lambda g, x: (g * tirx.cosh(x),),
    "cosh": lambda g, x: (g * tirx.sinh(x),),
    "tanh": lambda g, x: (g * _subtract_square_from_one(tirx.tanh(x)),),
    "asinh": lambda g, x: (g / tirx.sqrt(x * x + const_like(1, x)),),
    "acosh": lambda g, x: (g / tirx.sqrt(-_subtract_square_from_one(x)),),
    "atanh": lambda g, x: (g / _subtract_square_from_one(x),),
    "llvm.maximum": lambda g, _, a, b: (None, *_route_by_condition(g, tirx.Or(a >= b, is_nan(a)))),
    "llvm.minimum": lambda g, _, a, b: (None, *_route_by_condition(g, tirx.Or(a <= b, is_nan(a)))),
}


def get_rule(expr: Expr) -> Callable[..., Derivatives] | None:
    return RULES.get(get_llvm_intrinsic_name(expr) or get_call_name(expr) or type(expr))
