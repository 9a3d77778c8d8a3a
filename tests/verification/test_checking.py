"""The check that the other tests, the command line and the tuner rely on must detect wrong results."""

import numpy as np
import pytest
from harness import create_conv, create_pool

import tvmconv
from tvmconv import reference
from tvmconv.arguments import FLOAT_DTYPES
from tvmconv.verification.checking import (
    WrongResultError,
    check_results,
    compute_expected_outputs,
    create_sample_inputs,
)


def round_values(expected):
    return [output.values.astype(output.dtype) for output in expected]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_rounding_passes_and_a_dropped_tap_does_not(dtype):
    op = create_conv("NHWC", 2, 24, 24, dtype=dtype)
    x, w = create_sample_inputs(op)
    expected = compute_expected_outputs(op, [x, w])
    check_results(round_values(expected), expected)
    w[2, 2, 23, 47] = 0
    with pytest.raises(WrongResultError, match=r"y\[0, 0, \d, 47\]"):
        check_results(round_values(compute_expected_outputs(op, [x, w])), expected)


@pytest.mark.parametrize("corrupt", [lambda y: y * np.nan, lambda y: y * np.inf, lambda y: y[:1], np.float64])
def test_non_finite_values_and_the_wrong_shape_or_dtype_fail(corrupt):
    op = create_conv("NCHW", 3)
    expected = compute_expected_outputs(op, create_sample_inputs(op))
    with pytest.raises(WrongResultError):
        check_results(corrupt(*round_values(expected)), expected)


def test_a_pools_inputs_expose_a_dropped_nan_and_a_wrong_tie():
    op = create_pool("NHWC", 8, return_indices=True)
    [x] = create_sample_inputs(op)
    expected = compute_expected_outputs(op, [x])
    y, indices = round_values(expected)
    check_results([y, indices], expected)
    with pytest.raises(WrongResultError, match=r"y\["):
        check_results(round_values(compute_expected_outputs(op, [np.nan_to_num(x, nan=-np.inf)])), expected)
    ramp = np.linspace(0, 0.1, x.size, dtype="float32").reshape(x.shape)
    with pytest.raises(WrongResultError, match=r"indices\["):
        check_results([y, round_values(compute_expected_outputs(op, [x + ramp]))[1]], expected)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_the_default_reference_accepts_rounding_and_detects_a_wrong_divisor(dtype):
    op = tvmconv.AvgPool2d((2, 7, 9, 3), 3, stride=2, padding=1, dtype=dtype)
    [x] = create_sample_inputs(op)
    expected = compute_expected_outputs(op, [x])
    check_results(reference.avg_pool2d(x, 3, stride=2, padding=1).astype(dtype), expected)
    with pytest.raises(WrongResultError, match=r"y\[0, 0, 0, 0\]"):
        check_results(reference.avg_pool2d(x, 3, stride=2, padding=1, count_include_pad=False).astype(dtype), expected)
