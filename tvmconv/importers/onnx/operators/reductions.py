"""Reductions, global pools and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from numpy.lib.array_utils import normalize_axis_index

from tvmconv.graph import composites
from tvmconv.graph.node import Node
from tvmconv.graph.operators import apply, cast, reduce, reshape, slice_axis
from tvmconv.importers.onnx.operators.registry import CONVERTERS, Values, get_list

# Keeps the reduced axes, with size 1.
type Reduction = Callable[[Node, Sequence[int]], Node]


def _reduce_extremum(function: str, x: Node, axes: Sequence[int]) -> Node:
    return cast(reduce(function, cast(x, "uint8") if x.dtype == "bool" else x, axes), x.dtype)


def _reduce_sum_square(x: Node, axes: Sequence[int]) -> Node:
    return reduce("sum", apply("multiply", x, x), axes)


def _reduce_log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    maximum = reduce("max", x, axes)
    shift = apply("where", apply("less", apply("abs", maximum), math.inf), maximum, 0)
    return apply("add", apply("log", reduce("sum", apply("exp", apply("subtract", x, shift)), axes)), shift)


REDUCTIONS: dict[str, Reduction] = {
    **{name: partial(reduce, name.lower()) for name in ("Sum", "Mean", "Prod")},
    **{name: partial(_reduce_extremum, name.lower()) for name in ("Max", "Min")},
    "SumSquare": _reduce_sum_square,
    "L1": lambda x, axes: reduce("sum", apply("abs", x), axes),
    "L2": lambda x, axes: apply("sqrt", _reduce_sum_square(x, axes)),
    "LogSum": lambda x, axes: apply("log", reduce("sum", x, axes)),
    "LogSumExp": _reduce_log_sum_exp,
}


def convert_reduction(
    reduction: Reduction, x: Node, axes: Values | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Node:
    axes = [normalize_axis_index(axis, x.ndim) for axis in get_list(axes, "axes")]
    axes = axes if axes or noop_with_empty_axes else range(x.ndim)
    result = reduction(x, axes)
    return result if keepdims else reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def convert_arg_extremum(function: str, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    if not select_last_index:
        return reduce(function, x, axis, bool(keepdims))
    return apply(
        "subtract", x.shape[axis] - 1, reduce(function, slice_axis(x, axis, None, None, -1), axis, bool(keepdims))
    )


def convert_softmax(function: Reduction, x: Node, *, axis: int | None = None, opset: int) -> Node:
    """Before opset 13, the input is coerced to a matrix, so every axis from `axis` on is normalised."""
    if opset >= 13:
        return function(x, [-1 if axis is None else axis])
    return function(x, range(normalize_axis_index(1 if axis is None else axis, x.ndim), x.ndim))


CONVERTERS.update(
    {f"Reduce{name}": partial(convert_reduction, reduction) for name, reduction in REDUCTIONS.items()},
    ArgMax=partial(convert_arg_extremum, "argmax"),
    ArgMin=partial(convert_arg_extremum, "argmin"),
    GlobalAveragePool=lambda x: reduce("mean", x, range(2, x.ndim)),
    GlobalMaxPool=lambda x: reduce("max", x, range(2, x.ndim)),
    Softmax=partial(convert_softmax, composites.softmax),
    LogSoftmax=partial(convert_softmax, composites.log_softmax),
)
