"""TFLite's elementwise operators, reductions and normalisations. A converter takes the options, then the operands."""

import functools
from collections.abc import Callable
from typing import Any

import tflite

from tvmconv.graph import composites
from tvmconv.graph.node import Node
from tvmconv.graph.operators import apply, cast, reduce, reshape
from tvmconv.importers.tflite.constants import get_values
from tvmconv.importers.tflite.decoding import Options, list_enum_names

type Converter = Callable[..., Any]

_ELEMENTWISE_FUNCTIONS = {
    **{name.upper(): name for name in ("add", "abs", "exp", "log", "sqrt", "sin", "cos", "tanh", "relu", "relu6")},
    **{name.upper(): name for name in ("floor", "ceil", "round", "sign", "maximum", "minimum")},
    **{name.upper(): name for name in ("equal", "less", "less_equal", "logical_and", "logical_or", "logical_not")},
    "SUB": "subtract",
    "MUL": "multiply",
    "DIV": "divide",
    "FLOOR_DIV": "floor_divide",
    "FLOOR_MOD": "mod",
    "POW": "power",
    "NEG": "negative",
    "LOGISTIC": "sigmoid",
    "HARD_SWISH": "hardswish",
    "SELECT_V2": "where",
}
_REDUCTIONS = {"SUM": "sum", "MEAN": "mean", "REDUCE_PROD": "prod", "REDUCE_MAX": "max", "REDUCE_MIN": "min"}
_L2_NORM_EPSILON = 1e-6


def apply_fused_activation(activation: int, x: Node) -> Node:
    name = list_enum_names(tflite.ActivationFunctionType).get(activation, str(activation))
    if name not in ("RELU", "RELU6", "RELU_N1_TO_1", "TANH"):
        raise ValueError(f"the fused activation {name} is not supported")
    return CONVERTERS[name]({}, x)


def _convert_elementwise(function: str, options: Options, *operands: Node) -> Node:
    return apply(function, *operands)


def _convert_cast(options: Options, x: Node) -> Node:
    return cast(x, options["OutputDtype"])


def _convert_dequantize(options: Options, x: Node) -> Node:
    if "float" not in x.dtype:
        raise ValueError(f"its {x.dtype} operand has no scale")
    return cast(x, "float32")


def _convert_select(options: Options, condition: Node, a: Node, b: Node) -> Node:
    """A condition with one axis selects along the first axis."""
    return apply("where", reshape(condition, (*condition.shape, *[1] * (a.ndim - condition.ndim))), a, b)


def _square(x: Node) -> Node:
    return apply("multiply", x, x)


def _convert_reduction(function: str, options: Options, x: Node, axes: Node) -> Node:
    unique_axes = {axis + x.ndim * (axis < 0) for axis in get_values(axes, "axes")} if x.ndim else set()
    return reduce(function, x, sorted(unique_axes), bool(options["KeepDims"]))


def _convert_logical_reduction(function: str, options: Options, x: Node, axes: Node) -> Node:
    return cast(_convert_reduction(function, options, cast(x, "int32"), axes), "bool")


def _convert_index_reduction(function: str, options: Options, x: Node, axis: Node) -> Node:
    return cast(reduce(function, x, get_values(axis, "axis"), keepdims=False), options["OutputDtype"])


def _convert_softmax(options: Options, x: Node) -> Node:
    return composites.softmax(x if options["Beta"] == 1 else apply("multiply", x, options["Beta"]), -1)


def _convert_l2_normalization(options: Options, x: Node) -> Node:
    return apply("divide", x, apply("maximum", apply("sqrt", reduce("sum", _square(x), -1)), _L2_NORM_EPSILON))


def _convert_local_response_normalization(options: Options, x: Node) -> Node:
    radius = min(options["Radius"], x.shape[-1] - 1)
    coefficients = options["Alpha"], options["Beta"], options["Bias"]
    return composites.normalize_local_response(x, x.ndim - 1, (radius, radius), *coefficients)


CONVERTERS: dict[str, Converter] = {
    **{name: functools.partial(_convert_elementwise, function) for name, function in _ELEMENTWISE_FUNCTIONS.items()},
    **{name: functools.partial(_convert_reduction, reduction) for name, reduction in _REDUCTIONS.items()},
    "ADD_N": lambda _, *operands: functools.reduce(functools.partial(apply, "add"), operands),
    "ARG_MAX": functools.partial(_convert_index_reduction, "argmax"),
    "ARG_MIN": functools.partial(_convert_index_reduction, "argmin"),
    "CAST": _convert_cast,
    "DENSIFY": lambda _, x: x,  # Constants are dense once they are loaded.
    "DEQUANTIZE": _convert_dequantize,
    "ELU": lambda _, x: composites.elu(x),
    "GELU": lambda options, x: composites.gelu_tanh(x) if options["Approximate"] else apply("gelu", x),
    "GREATER": lambda _, a, b: apply("less", b, a),
    "GREATER_EQUAL": lambda _, a, b: apply("less_equal", b, a),
    "L2_NORMALIZATION": _convert_l2_normalization,
    "LEAKY_RELU": lambda options, x: composites.leaky_relu(x, options["Alpha"]),
    "LOCAL_RESPONSE_NORMALIZATION": _convert_local_response_normalization,
    "LOG_SOFTMAX": lambda _, x: composites.log_softmax(x, -1),
    "NOT_EQUAL": lambda _, a, b: apply("logical_not", apply("equal", a, b)),
    "PRELU": lambda _, x, slope: composites.leaky_relu(x, slope),
    "REDUCE_ALL": functools.partial(_convert_logical_reduction, "min"),
    "REDUCE_ANY": functools.partial(_convert_logical_reduction, "max"),
    "RELU_0_TO_1": lambda _, x: apply("clip", x, 0, 1),
    "RELU_N1_TO_1": lambda _, x: apply("clip", x, -1, 1),
    "RSQRT": lambda _, x: apply("divide", 1, apply("sqrt", x)),
    "SELECT": _convert_select,
    "SOFTMAX": _convert_softmax,
    "SQUARE": lambda _, x: _square(x),
    "SQUARED_DIFFERENCE": lambda _, a, b: _square(apply("subtract", a, b)),
}
