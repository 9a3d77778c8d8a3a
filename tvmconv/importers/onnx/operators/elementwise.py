"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from functools import partial

import onnx

from tvmconv.graph import composites
from tvmconv.graph.node import DTYPES, Node, create_constant
from tvmconv.graph.operators import apply, broadcast_to, cast, reshape
from tvmconv.importers.onnx.operators.registry import CONVERTERS, check_choice, get_list, register

_FUNCTIONS = {
    **{name: name.lower() for name in ("Abs", "Atan", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "IsNaN", "Less")},
    **{name: name.lower() for name in ("Log", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Tan", "Tanh")},
    **{name: name.lower() for name in ("Add", "HardSwish", "Relu", "Where")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Not", "Or")},
    "Div": "divide",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Sub": "subtract",
}


def _fold_operands(function: str, *operands: Node) -> Node:
    return functools.reduce(partial(apply, function), operands)


CONVERTERS.update(
    {name: partial(apply, function) for name, function in _FUNCTIONS.items()},
    Sum=partial(_fold_operands, "add"),
    Max=partial(_fold_operands, "maximum"),
    Min=partial(_fold_operands, "minimum"),
    Mean=lambda *operands: apply("divide", _fold_operands("add", *operands), len(operands)),
    Identity=lambda x: x,
    Reciprocal=lambda x: apply("divide", 1, x),
    Greater=lambda a, b: apply("less", b, a),
    GreaterOrEqual=lambda a, b: apply("less_equal", b, a),
    Xor=lambda a, b: apply("logical_not", apply("equal", a, b)),
    Mod=lambda a, b, fmod=0: apply("fmod" if fmod else "mod", a, b),
    LeakyRelu=lambda x, alpha=0.01: composites.leaky_relu(x, alpha),
    PRelu=lambda x, slope: composites.leaky_relu(x, slope),
    Elu=lambda x, alpha=1.0: composites.elu(x, alpha),
    Mish=lambda x: apply("multiply", x, apply("tanh", apply("softplus", x))),
    Softsign=lambda x: apply("divide", x, apply("add", apply("abs", x), 1)),
    ThresholdedRelu=lambda x, alpha=1.0: apply("where", apply("less", alpha, x), x, 0),
)


@register("Pow")
def convert_pow(x: Node, exponent: Node) -> Node:
    if exponent.scalar in (1, 2, 3) and exponent.ndim <= x.ndim:
        return _fold_operands("multiply", *[x] * int(exponent.scalar))
    if "float" not in x.dtype:
        return cast(apply("power", cast(x, "float64"), cast(exponent, "float64")), x.dtype)
    if exponent.scalar == 0.5 and exponent.ndim <= x.ndim:
        return apply("sqrt", x)
    return apply("power", x, cast(exponent, x.dtype))


@register("Clip")
def convert_clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    low, high = (_simplify_bound(bound) for bound in (min, max))
    if low == 0 and high in (None, math.inf, 6):
        return apply("relu6" if high == 6 else "relu", x)
    if low is not None and high is not None:
        return apply("clip", x, low, high)
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _simplify_bound(bound: Node | float | None) -> Node | float | None:
    if not isinstance(bound, Node):
        return bound
    return reshape(bound, ()) if bound.scalar is None else bound.scalar


@register("HardSigmoid")
def convert_hard_sigmoid(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return apply("clip", apply("add", apply("multiply", x, alpha), beta), 0, 1)


@register("Swish")
def convert_swish(x: Node, alpha: float = 1.0) -> Node:
    return apply("silu", x) if alpha == 1 else apply("multiply", x, apply("sigmoid", apply("multiply", x, alpha)))


@register("Gelu", "com.microsoft.Gelu")
def convert_gelu(x: Node, approximate: str = "none") -> Node:
    check_choice("approximate", approximate, ("none", "tanh"))
    return composites.gelu_tanh(x) if approximate == "tanh" else apply("gelu", x)


@register("Selu")
def convert_selu(x: Node, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Node:
    return apply("multiply", composites.elu(x, alpha), gamma)


@register("Celu")
def convert_celu(x: Node, alpha: float = 1.0) -> Node:
    saturating = apply("multiply", apply("subtract", apply("exp", apply("divide", x, alpha)), 1), alpha)
    return apply("where", apply("less", x, 0), saturating, x)


@register("IsInf")
def convert_is_inf(x: Node, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    # Nothing equals NaN.
    negative, positive = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return apply("logical_or", apply("equal", x, negative), apply("equal", x, positive))


# `saturate` and `round_mode` apply only to 8-bit floats.
@register("Cast")
def convert_cast(x: Node, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(to).name) not in DTYPES:
        raise ValueError(f"the dtype {onnx.TensorProto.DataType.Name(to).lower()} is not supported")
    return cast(x, dtype)


@register("CastLike")
def convert_cast_like(x: Node, target: Node, saturate: int = 1, round_mode: str = "up") -> Node:
    return cast(x, target.dtype)


@register("Dropout")
def convert_dropout(
    x: Node, ratio: Node | float | None = None, training_mode: Node | None = None, *, seed: int = 0, opset: int
) -> list[Node]:
    if any(get_list(training_mode, "training_mode")):
        raise ValueError("training_mode is not supported; export the model for inference")
    return [x, broadcast_to(create_constant(1, "bool" if opset >= 10 else x.dtype), x.shape)]
