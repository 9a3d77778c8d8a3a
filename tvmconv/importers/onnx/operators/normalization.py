"""Normalisation layers. `stash_type` needs no handling, since float16 is computed in float32."""

from numpy.lib.array_utils import normalize_axis_index

from tvmconv.graph import composites
from tvmconv.graph.node import Node
from tvmconv.graph.operators import apply, cast, reduce, reshape
from tvmconv.importers.onnx.operators.reductions import REDUCTIONS
from tvmconv.importers.onnx.operators.registry import check_choice, register


def _align_with_channels(parameter: Node, x: Node) -> Node:
    """Return `parameter`, whose axes are those of `x` from the channels on, in a shape that broadcasts to `x`."""
    if parameter.shape != (x.shape[1:] or (1,))[: max(parameter.ndim, 1)]:
        raise ValueError(f"a per-channel parameter has shape {parameter.shape}, but the input has shape {x.shape}")
    return reshape(cast(parameter, x.dtype), [*parameter.shape, *[1] * (x.ndim - 1 - parameter.ndim)])


def _scale_channels(x: Node, scale: Node, bias: Node) -> Node:
    return apply("add", apply("multiply", x, _align_with_channels(scale, x)), _align_with_channels(bias, x))


@register("BatchNormalization")
def convert_batch_normalization(
    x: Node,
    *parameters: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> Node:
    # Before opset 14, the outputs for the statistics select the training mode.
    if training_mode or output_count > 1:
        raise ValueError("training_mode is not supported; export the model for inference")
    scale, bias, mean, variance = (cast(parameter, x.dtype) for parameter in parameters)
    factor = apply("divide", scale, apply("sqrt", apply("add", variance, epsilon)))
    return _scale_channels(x, factor, apply("subtract", bias, apply("multiply", mean, factor)))


@register("InstanceNormalization")
def convert_instance_normalization(x: Node, scale: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    return _scale_channels(composites.standardize(x, range(2, x.ndim), epsilon), scale, bias)


@register("GroupNormalization")
def convert_group_normalization(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Node:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups is {num_groups}, which does not divide the {x.shape[1]} channels")
    groups = composites.standardize(reshape(x, [x.shape[0], num_groups, -1]), 2, epsilon)
    if opset < 21 and scale.size == num_groups:  # Opset 18 has one scale and bias for each group.
        return reshape(_scale_channels(groups, scale, bias), x.shape)
    return _scale_channels(reshape(groups, x.shape), scale, bias)


@register("LayerNormalization")
def convert_layer_normalization(
    x: Node, scale: Node, bias: Node | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    mean, factor = composites.compute_statistics(x, range(normalize_axis_index(axis, x.ndim), x.ndim), epsilon)
    y = apply("multiply", apply("multiply", apply("subtract", x, mean), factor), scale)
    return [y if bias is None else apply("add", y, bias), cast(mean, "float32"), cast(factor, "float32")]


@register("RMSNormalization")
def convert_rms_normalization(x: Node, scale: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Node:
    mean_square = reduce("mean", apply("multiply", x, x), range(normalize_axis_index(axis, x.ndim), x.ndim))
    factor = apply("divide", 1, apply("sqrt", apply("add", mean_square, epsilon)))
    return apply("multiply", cast(apply("multiply", x, factor), scale.dtype), scale)


@register("LpNormalization")
def convert_lp_normalization(x: Node, axis: int = -1, p: int = 2) -> Node:
    check_choice("p", p, (1, 2))
    norm = REDUCTIONS[f"L{p}"](x, [axis])
    return apply("divide", x, apply("where", apply("equal", norm, 0), 1, norm))


@register("LRN")
def convert_lrn(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Node:
    return composites.normalize_local_response(x, 1, ((size - 1) // 2, size // 2), alpha / size, beta, bias)
