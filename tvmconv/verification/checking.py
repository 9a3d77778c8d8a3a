"""Seeded inputs for a workload, and the comparison of a kernel's results with a reference.

The convolution and the max-pool use `tvmconv.reference`. Any other operator uses a NumPy evaluation of its definition.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tvmconv import reference
from tvmconv.arguments import DEFAULT_FILTER_LAYOUT, FLOAT_DTYPES
from tvmconv.verification.evaluation import evaluate_tensors
from tvmconv.workloads import Conv2d, DerivedGradient, MaxPool2d, Operand, Workload, get_forward
from tvmconv.workloads.expressions import collect_operations

# A sum's tolerance, in units of epsilon times the sum of its terms' magnitudes.
SUM_TOLERANCE_ULPS = 32
NANS_PER_WINDOW = 0.1


class Expected(NamedTuple):
    """One output's reference values, and each element's absolute tolerance. A `tolerance` of None means exact."""

    name: str
    dtype: str
    values: np.ndarray
    tolerance: np.ndarray | None = None


class WrongResultError(ArithmeticError):
    """A kernel's result differs from the reference."""


def create_sample_inputs(op: Workload, seed: int = 0) -> list[np.ndarray]:
    """Return arrays for `op.inputs`. A max-pool's image contains ties and NaNs, and its indices come from one."""
    op.check_fits_in_memory()
    rng = np.random.default_rng(seed)
    forward = get_forward(op)
    arrays = []
    for name, shape, dtype, _ in op.inputs:
        if isinstance(forward, MaxPool2d) and name in ("x", "indices", "workspace"):
            x = _create_pool_image(forward, rng)
            arrays.append(x if name == "x" else _compute_max_pool(forward, x)[1].astype(dtype))
        elif dtype in FLOAT_DTYPES:
            arrays.append(rng.uniform(-1, 1, shape).astype(dtype))
        else:
            # 0 and 1 are valid as flags, as data and as indices.
            arrays.append(rng.integers(0, 2, shape).astype(dtype))
    return arrays


def compute_expected_outputs(op: Workload, inputs: Sequence[np.ndarray]) -> list[Expected]:
    """Return the reference outputs of `op` for `inputs`. Compute them once to check many kernels."""
    op.check_fits_in_memory()
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(op, DerivedGradient) or type(get_forward(op)) not in (Conv2d, MaxPool2d):
            return _evaluate_definition(op, inputs)
        if isinstance(op, MaxPool2d):
            pairs = zip(op.outputs, _compute_max_pool(op, *inputs), strict=True)
            return [Expected(output.name, output.dtype, values) for output, values in pairs]
        [output] = op.outputs
        values, magnitudes = _compute_sums(op, inputs), _compute_magnitudes(op, inputs)
        if isinstance(op, Conv2d) and op.activation:
            values = reference.ACTIVATIONS[op.activation](values)
        return [_add_tolerance(output, values, magnitudes, "float64" if output.dtype == "float64" else "float32")]


def check_results(results: np.ndarray | Sequence[np.ndarray], expected: Sequence[Expected]) -> None:
    """Raise `WrongResultError`, naming the first wrong element, unless `results` match `expected`."""
    results = [results] if isinstance(results, np.ndarray) else results
    for result, (name, dtype, values, tolerance) in zip(results, expected, strict=True):
        if (result.shape, result.dtype) != (values.shape, dtype):
            raise WrongResultError(f"{name} is {result.dtype}{result.shape}, not {dtype}{values.shape}")
        with np.errstate(invalid="ignore"):
            actual = result.astype(values.dtype)
            is_correct = (actual == values) | (np.isnan(actual) & np.isnan(values))
            if tolerance is not None:
                is_correct |= np.isfinite(values) & (np.abs(actual - values) <= tolerance)
        if not is_correct.all():
            index = tuple(map(int, np.unravel_index(is_correct.argmin(), is_correct.shape)))
            raise WrongResultError(
                f"{is_correct.size - np.count_nonzero(is_correct)} of {is_correct.size} elements are wrong: "
                f"{name}{list(index)} is {actual[index]}, not {values[index]}"
            )


def _add_tolerance(output: Operand, values: np.ndarray, magnitudes: np.ndarray, accumulator_dtype: str) -> Expected:
    stored = ml_dtypes.finfo(output.dtype)
    rounding_error = float(stored.eps) / 2 * np.abs(values) + float(stored.smallest_subnormal)
    summation_error = SUM_TOLERANCE_ULPS * _get_epsilon(accumulator_dtype) * magnitudes
    return Expected(output.name, output.dtype, values, summation_error + rounding_error)


def _get_epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _evaluate_definition(op: Workload, inputs: Sequence[np.ndarray]) -> list[Expected]:
    placeholders, tensors = op.tensors()
    results = evaluate_tensors(tensors, placeholders, inputs)
    absolute_inputs = [np.abs(array) if array.dtype.name in FLOAT_DTYPES else array for array in inputs]
    absolute_results = evaluate_tensors(tensors, placeholders, absolute_inputs)
    # The least precise stage sets the tolerance. An output's final cast is a rounding, and is counted separately.
    stages = [stage for stage in collect_operations(tensors) if stage.input_tensors]
    dtypes = {
        str(stage.output(0).dtype) for stage in stages if stage.reduce_axis or stage not in {y.op for y in tensors}
    }
    expected = []
    for output, values, absolute_values in zip(op.outputs, results, absolute_results, strict=True):
        if output.dtype not in FLOAT_DTYPES:
            expected.append(Expected(output.name, output.dtype, values))
            continue
        # Absolute inputs give a linear operator's term magnitudes. The largest result covers other cancellation.
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        magnitudes = np.maximum(np.abs(np.nan_to_num(absolute_values, posinf=0, neginf=0)), largest)
        candidates = {*dtypes.intersection(FLOAT_DTYPES), "float64" if output.dtype == "float64" else "float32"}
        expected.append(_add_tolerance(output, values, magnitudes, max(candidates, key=_get_epsilon)))
    return expected


def _get_geometry(forward: Conv2d | MaxPool2d) -> dict[str, Any]:
    names = ["stride", "padding", "dilation", "layout"]
    if isinstance(forward, MaxPool2d):
        names += ["window", "ceil_mode"]
    return {name: getattr(forward, name) for name in names}


def _create_pool_image(pool: MaxPool2d, rng: np.random.Generator) -> np.ndarray:
    # With about as many distinct values as taps, ties are common but the windows' maxima still differ.
    taps = int(np.prod(pool.window))
    levels = rng.integers(-min(taps, 127), min(taps // 4, 127) + 1, pool.input_shape)
    if np.dtype(pool.dtype).kind in "iu":
        limits = np.iinfo(pool.dtype)
        # Use the whole range, to detect a comparison of the wrong width or signedness.
        return rng.integers(limits.min, limits.max, 256, pool.dtype, endpoint=True)[levels]
    return np.where(rng.random(pool.input_shape) < NANS_PER_WINDOW / taps, np.nan, levels / 4).astype(pool.dtype)


def _compute_max_pool(pool: MaxPool2d, x: np.ndarray) -> list[np.ndarray]:
    saved: dict[str, Any] = {"return_indices": pool.return_indices, "return_workspace": pool.return_workspace}
    results = reference.max_pool2d(x, **saved, **_get_geometry(pool))
    return list(results) if len(pool.outputs) > 1 else [results]


def _compute_sums(op: Workload, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the reference of a convolution before its activation, or of any gradient."""
    forward = get_forward(op)
    if isinstance(forward, Conv2d):
        return _compute_convolution_sums(op, forward, inputs)
    function, geometry = getattr(reference, op.task), _get_geometry(forward)
    dy, saved = inputs
    if len(forward.outputs) == 1:
        return function(dy, saved, **geometry)
    return function(dy, np.empty(forward.input_shape), **{op.inputs[1].name: saved}, **geometry)


def _compute_convolution_sums(op: Workload, forward: Conv2d, inputs: Sequence[np.ndarray]) -> np.ndarray:
    # The reference takes only each layout's default filter layout.
    order = [forward.filter_layout.index(axis) for axis in DEFAULT_FILTER_LAYOUT[forward.layout]]
    filter_shape = forward.as_grouped().filter_shape
    function, geometry = getattr(reference, op.task.removeprefix("depthwise_")), _get_geometry(forward)
    inputs = [
        array.reshape(filter_shape).transpose(order) if operand.name == "w" else array
        for operand, array in zip(op.inputs, inputs, strict=True)
    ]
    [output] = op.outputs
    if op is forward:
        return function(*inputs, **geometry)
    if output.batched:
        return function(*inputs, output.shape, **geometry)
    dw = function(*inputs, tuple(filter_shape[axis] for axis in order), **geometry)
    return dw.transpose(np.argsort(order)).reshape(output.shape)


def _compute_magnitudes(op: Workload, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the same sums over absolute values. A max-pool's second input only selects the terms."""
    factor_count = len(inputs) if isinstance(get_forward(op), Conv2d) else 1
    return _compute_sums(op, [*map(np.abs, inputs[:factor_count]), *inputs[factor_count:]])
