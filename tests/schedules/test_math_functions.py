import math

import numpy as np
import pytest
from tvm import te, tirx

import tvmconv
from tvmconv.schedules.ir.math_functions import MAX_ULP_ERRORS

SPECIAL_VALUES = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3e38, -3e38])
compute_erf = np.vectorize(math.erf)


def apply_function(function, *arrays):
    inputs = [te.placeholder(array.shape, array.dtype.name) for array in arrays]
    return tvmconv.build(te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs))), inputs)(*arrays)


@pytest.mark.parametrize(
    ("name", "reference"), [("exp", np.exp), ("log", np.log), ("tanh", np.tanh), ("erf", compute_erf)]
)
def test_the_error_is_within_the_stated_bound(name, reference):
    every_magnitude = np.arange(0, 2**32, 20011).astype("uint32").view("float32")
    values = np.concatenate([SPECIAL_VALUES, every_magnitude, np.linspace(-6, 6, 200_001, dtype="float32")])
    actual = apply_function(getattr(te, name), values)
    with np.errstate(all="ignore"):
        exact = reference(values.astype("float64"))
        rounded = exact.astype("float32")
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(actual[:2].view("uint32"), rounded[:2].view("uint32"))
    np.testing.assert_array_equal(actual[4:6], rounded[4:6])
    assert (
        np.abs(actual[is_finite] - exact[is_finite]) / np.spacing(np.abs(rounded[is_finite]))
    ).max() <= MAX_ULP_ERRORS[name]


def test_sigmoid_is_accurate_and_has_exact_limits():
    values = np.append(np.linspace(-87, 87, 4090, dtype="float32"), np.float32([0, -1e9, 1e9, -np.inf, np.inf, np.nan]))
    actual = apply_function(te.sigmoid, values)
    np.testing.assert_array_equal(actual[-6:], [0.5, 0, 1, 0, 1, np.nan])
    finite = values[:-6].astype(float)
    expected = 1 / (1 + np.exp(-finite))
    # One rounding of the argument moves the result by this much.
    assert np.all(np.abs(actual[:-6] - expected) <= expected * (4e-7 + 1.2e-7 * np.maximum(-finite, 0)))


UNARY = {
    name: getattr(np, name)
    for name in ["exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan"]
}
UNARY |= {
    name: getattr(np, name) for name in ["sinh", "cosh", "tanh", "asinh", "atanh", "floor", "ceil", "trunc", "abs"]
}
UNARY |= {"erf": compute_erf, "exp10": lambda x: 10**x, "rsqrt": lambda x: x**-0.5, "nearbyint": np.rint}
UNARY |= {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
BINARY = {name: getattr(np, name) for name in ["power", "hypot", "atan2", "copysign", "fmod", "nextafter"]}


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float64", 1e-14)])
def test_every_other_intrinsic_compiles(dtype, rtol):
    a, b = np.linspace(0.1, 0.9, 5, dtype=dtype), np.linspace(-3, 2, 5, dtype=dtype)
    x, y = te.placeholder((5,), dtype), te.placeholder((5,), dtype)
    outputs = [te.compute((5,), lambda i: getattr(tirx, name)(x[i])) for name in UNARY]  # noqa: B023
    outputs += [te.compute((5,), lambda i: getattr(tirx, name)(x[i], y[i])) for name in BINARY]  # noqa: B023
    expected = [function(a) for function in UNARY.values()] + [function(a, b) for function in BINARY.values()]
    for name, actual, values in zip([*UNARY, *BINARY], tvmconv.build(outputs, [x, y])(a, b), expected, strict=True):
        np.testing.assert_allclose(actual, values, rtol=rtol, err_msg=name)
