"""Operators that several model formats share, built from primitives."""

from collections.abc import Sequence

import numpy as np

from tvmconv.graph.node import Node, create_constant
from tvmconv.graph.operators import apply, pad, reduce, reshape, slice_axis, take


def softmax(x: Node, axes: Sequence[int] | int) -> Node:
    powers = apply("exp", apply("subtract", x, reduce("max", x, axes)))
    return apply("multiply", powers, apply("divide", 1, reduce("sum", powers, axes)))


def log_softmax(x: Node, axes: Sequence[int] | int) -> Node:
    shifted = apply("subtract", x, reduce("max", x, axes))
    return apply("subtract", shifted, apply("log", reduce("sum", apply("exp", shifted), axes)))


def compute_statistics(x: Node, axes: Sequence[int] | int, epsilon: float) -> tuple[Node, Node]:
    """Return the mean, and 1 / sqrt(variance + epsilon). The variance is of the deviations, so it does not cancel."""
    mean = reduce("mean", x, axes)
    deviation = apply("subtract", x, mean)
    variance = reduce("mean", apply("multiply", deviation, deviation), axes)
    return mean, apply("divide", 1, apply("sqrt", apply("add", variance, epsilon)))


def standardize(x: Node, axes: Sequence[int] | int, epsilon: float) -> Node:
    mean, scale = compute_statistics(x, axes, epsilon)
    return apply("multiply", apply("subtract", x, mean), scale)


def leaky_relu(x: Node, slope: Node | float) -> Node:
    return apply("where", apply("less", x, 0), apply("multiply", x, slope), x)


def elu(x: Node, alpha: float = 1) -> Node:
    return apply("where", apply("less", x, 0), apply("multiply", apply("subtract", apply("exp", x), 1), alpha), x)


def gelu_tanh(x: Node) -> Node:
    """GELU's approximation, with (1 + tanh(u)) / 2 as sigmoid(2u)."""
    scale = 2 * np.sqrt(2 / np.pi)
    factor = apply("add", apply("multiply", apply("multiply", x, x), 0.044715 * scale), scale)
    return apply("multiply", x, apply("sigmoid", apply("multiply", x, factor)))


def normalize_local_response(
    x: Node, axis: int, sides: tuple[int, int], alpha: float, beta: float, bias: float
) -> Node:
    """x / (bias + alpha * sum of squares)^beta, over `sides` neighbours before and after each element of `axis`."""
    squares = pad(apply("multiply", x, x), [sides if index == axis else (0, 0) for index in range(x.ndim)])
    accumulator = slice_axis(squares, axis, 0, x.shape[axis])
    for start in range(1, sum(sides) + 1):
        accumulator = apply("add", accumulator, slice_axis(squares, axis, start, start + x.shape[axis]))
    logarithm = apply("log", apply("add", apply("multiply", accumulator, alpha), bias))
    return apply("multiply", x, apply("exp", apply("multiply", logarithm, -beta)))


def interpolate_axis(x: Node, axis: int, indices: np.ndarray, weights: np.ndarray) -> Node:
    """Output i along `axis` is the sum over t of `weights[i, t] * x[indices[i, t]]`."""
    shape, accumulator = [-1 if index == axis else 1 for index in range(x.ndim)], None
    for tap_indices, tap_weights in zip(indices.T, weights.T, strict=True):
        if tap_weights.any() or (accumulator is None and not weights.any()):
            term = take(x, tap_indices, axis)
            if (tap_weights != 1).any():
                term = apply("multiply", term, reshape(create_constant(tap_weights, x.dtype), shape))
            accumulator = term if accumulator is None else apply("add", accumulator, term)
    assert accumulator is not None
    return accumulator
