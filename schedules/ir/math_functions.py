"""float32 math functions on whole vectors. LLVM would call the C library once for each lane.

Each propagates NaN, and returns the exact limit at an infinity. `MAX_ULP_ERRORS` bounds their error.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from .builder import Builder
from .expressions import Expr, get_lane_count
from .vectors import broadcast, get_vector_dtype

MAX_ULP_ERRORS = {"exp": 2, "log": 2, "tanh": 3, "erf": 7}

# Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 127
# ln 2 with so few bits that its product with any exponent is exact, and the remainder.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_SIGN_BIT = 0x80000000
_SQRT_HALF_BITS = 0x3F3504F3


def _fit_polynomial(function: Callable[..., np.ndarray], low: float, high: float, term_count: int) -> list[float]:
    """Return the coefficients of the truncated Chebyshev series of `function`, the constant first."""
    series = np.polynomial.Chebyshev.interpolate(function, term_count | 1, (low, high)).truncate(term_count)
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


# 2^r = (c + r) / (c - r) for |r| <= 1/2, where c is this polynomial in r^2.
_EXP2_RATIO = _fit_polynomial(lambda square: np.sqrt(square) / np.tanh(np.sqrt(square) * math.log(2) / 2), 0, 0.25, 3)
_EXPM1_TAIL = _fit_polynomial(lambda r: (np.expm1(r) - r) / r**2, -0.35, 0.35, 5)
_LOG1P_TAIL = _fit_polynomial(lambda f: (np.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 9)
# erf(x) / x as a rational function of x^2, from a minimax fit of the relative error. erf rounds to 1 past the limit.
_ERF_LIMIT = 3.92
_ERF_NUMERATOR = 1.12837915, 0.190406786, 0.0527487692, 0.00376563158, 0.000284883209, 2.05008689e-06
_ERF_DENOMINATOR = 1.0, 0.502076361, 0.114109247, 0.0149692459, 0.00116253933, 3.80917362e-05


def emit_exp(builder: Builder, x: Expr) -> Expr:
    bias = _to_float(_ROUNDING_BIAS, x)
    biased, remainder = _emit_range_reduction(builder, _emit_clamp(builder, x, -105, 89))
    # Two factors, since one cannot represent both the subnormals and infinity.
    first = builder.bind_value((biased - bias) * _to_float(0.5, x) + bias)
    second = biased - (first - bias)
    return (_emit_expm1(remainder) + _to_float(1, x)) * _to_power_of_two(first) * _to_power_of_two(second)


def emit_sigmoid(builder: Builder, x: Expr) -> Expr:
    """Shorter than through `emit_exp`, since a subnormal result may be 0."""
    # 2^128 is infinite, and gives 0.
    x, bias, scale = _emit_clamp(builder, x, -89, 87), _to_float(_ROUNDING_BIAS, x), _to_float(-math.log2(math.e), x)
    biased = builder.bind_value(x * scale + bias)
    r = builder.bind_value(x * scale + (bias - biased))
    square = builder.bind_value(r * r)
    constant, linear, quadratic = (_to_float(coefficient, x) for coefficient in _EXP2_RATIO)
    c = builder.bind_value((square * quadratic + linear) * square + constant)
    denominator = builder.bind_value(c - r)
    return denominator / ((c + r) * _to_power_of_two(biased) + denominator)


def emit_tanh(builder: Builder, x: Expr) -> Expr:
    """t / (t + 2) with t = expm1(2|x|), which does not cancel near 0."""
    x, limit = builder.bind_value(x), _to_float(20, x)
    doubled = builder.bind_value(tirx.abs(x) + tirx.abs(x))
    biased, r = _emit_range_reduction(builder, builder.bind_value(tirx.Select(doubled > limit, limit, doubled)))
    scale = builder.bind_value(_to_power_of_two(biased))
    t = builder.bind_value(scale * _emit_expm1(r) + (scale - _to_float(1, x)))
    return _copy_sign(t / (t + _to_float(2, x)), x)


def emit_erf(builder: Builder, x: Expr) -> Expr:
    x, one = builder.bind_value(x), _to_float(1, x)
    square = builder.bind_value(x * x)
    numerator, denominator = (
        _emit_polynomial(square, coefficients) for coefficients in (_ERF_NUMERATOR, _ERF_DENOMINATOR)
    )
    ratio = builder.bind_value(tirx.abs(x) * numerator / denominator)
    is_saturated = tirx.Or(square > _to_float(_ERF_LIMIT**2, x), ratio > one)
    return _copy_sign(tirx.Select(is_saturated, one, ratio), x)


def emit_log(builder: Builder, x: Expr) -> Expr:
    """x = (1 + f) * 2^exponent, with 1 + f between sqrt(1/2) and sqrt(2)."""
    x, lanes, zero = builder.bind_value(x), get_lane_count(x), _to_float(0, x)
    is_subnormal = x < _to_float(2**-126, x)
    normal = tirx.Select(is_subnormal, x * _to_float(2**23, x), x)
    bits = builder.bind_value(_to_bits(normal) - _to_word(_SQRT_HALF_BITS, x))
    signed = tirx.reinterpret(get_vector_dtype("int32", lanes), bits) >> broadcast(tirx.const(23, "int32"), lanes)
    exponent = builder.bind_value(tirx.Cast(x.ty.dtype, signed) - tirx.Select(is_subnormal, _to_float(23, x), zero))
    mantissa = tirx.reinterpret(x.ty.dtype, (bits & _to_word(2**23 - 1, x)) + _to_word(_SQRT_HALF_BITS, x))
    f = builder.bind_value(mantissa - _to_float(1, x))
    correction = f * f * _emit_polynomial(f, _LOG1P_TAIL) + exponent * _to_float(_LN2_LOW, x)
    result = exponent * _to_float(_LN2_HIGH, x) + (correction + f)
    outside_domain = tirx.Select(tirx.EQ(x, zero), _to_float(-math.inf, x), _to_float(math.nan, x))
    return tirx.Select(x > zero, tirx.Select(x < _to_float(math.inf, x), result, x), outside_domain)


VECTOR_FUNCTIONS = {"exp": emit_exp, "sigmoid": emit_sigmoid, "tanh": emit_tanh, "erf": emit_erf, "log": emit_log}


def _emit_range_reduction(builder: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Return n + _ROUNDING_BIAS and r, where x = n * ln 2 + r and |r| <= ln 2 / 2."""
    biased = builder.bind_value(x * _to_float(math.log2(math.e), x) + _to_float(_ROUNDING_BIAS, x))
    n = builder.bind_value(biased - _to_float(_ROUNDING_BIAS, x))
    return biased, builder.bind_value(n * _to_float(-_LN2_LOW, x) + (n * _to_float(-_LN2_HIGH, x) + x))


def _emit_expm1(r: Expr) -> Expr:
    """For |r| <= ln 2 / 2."""
    return r * r * _emit_polynomial(r, _EXPM1_TAIL) + r


def _emit_clamp(builder: Builder, x: Expr, low: float, high: float) -> Expr:
    """Propagates NaN."""
    x = builder.bind_value(x)
    x = builder.bind_value(tirx.Select(x < _to_float(low, x), _to_float(low, x), x))
    return builder.bind_value(tirx.Select(x > _to_float(high, x), _to_float(high, x), x))


def _emit_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule in x^2 over pairs of terms, which halves the length of the dependency chain."""
    constants = [_to_float(coefficient, x) for coefficient in coefficients]
    pairs = [
        pair[1] * x + pair[0] if len(pair) == 2 else pair[0] for pair in itertools.batched(constants, 2, strict=False)
    ]
    return functools.reduce(lambda result, pair: result * (x * x) + pair, reversed(pairs))


def _to_float(value: float, like: Expr) -> Expr:
    return broadcast(tirx.const(float(value), "float32"), get_lane_count(like))


def _to_word(value: int, like: Expr) -> Expr:
    return broadcast(tirx.const(value, "uint32"), get_lane_count(like))


def _to_bits(value: Expr) -> Expr:
    return tirx.reinterpret(get_vector_dtype("uint32", get_lane_count(value)), value)


def _to_power_of_two(biased: Expr) -> Expr:
    return tirx.reinterpret(biased.ty.dtype, _to_bits(biased) << _to_word(23, biased))


def _copy_sign(magnitude: Expr, source: Expr) -> Expr:
    return tirx.reinterpret(source.ty.dtype, _to_bits(magnitude) | (_to_bits(source) & _to_word(_SIGN_BIT, source)))
