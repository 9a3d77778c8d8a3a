"""Folds per-channel scales and shifts into the weights of the convolution before or after them."""

import numpy as np

from tvmconv.graph import operators
from tvmconv.graph.node import SOURCE_NAME, Graph, Node, create_constant, replace_inputs

# Weights that are not constant are also packed in every call, so they must be this many times fewer than the inputs.
MIN_SIZE_RATIO = 2


def fold_scales(graph: Graph) -> Graph:
    """For constants after a convolution, such as a batch norm's."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op not in ("add", "multiply") or len(graph.consumers[node.inputs[0]]) > 1:
            return None
        layer, constant = inputs
        if (
            layer.op != "conv"
            or layer.shape != node.shape
            or not all(n.is_constant for n in (constant, *layer.inputs[1:]))
        ):
            return None
        if constant.size not in (1, *constant.shape[-1:]) or not np.isfinite(constant.value).all():
            return None
        x, w, *bias = layer.inputs
        values = np.broadcast_to(constant.value.ravel(), node.shape[-1:])
        if node.op == "multiply":
            parameters = [create_constant(parameter.value * values) for parameter in (w, *bias)]
        else:
            parameters = [w, create_constant(bias[0].value + values if bias else values)]
        with SOURCE_NAME.set(layer.source):
            return replace_inputs(layer, [x, *parameters])

    return graph.rewrite(rewrite)


def fold_gates(graph: Graph) -> Graph:
    """For a computed scale of each input channel, such as that of a squeeze-excite block at batch 1."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op != "conv" or inputs[0].op != "multiply" or len(graph.consumers[node.inputs[0]]) > 1:
            return None
        product, w, *bias = inputs
        gate, x = sorted(product.inputs, key=lambda operand: operand.size)
        is_per_input = gate.shape[-1:] == (gate.size,) == w.shape[2:3] == x.shape[-1:] and x.shape == product.shape
        if not is_per_input or w.shape[:2] != (1, 1) or w.size * MIN_SIZE_RATIO > x.size:
            return None
        return replace_inputs(node, [x, operators.apply("multiply", w, operators.reshape(gate, (-1, 1))), *bias])

    return graph.rewrite(rewrite)
