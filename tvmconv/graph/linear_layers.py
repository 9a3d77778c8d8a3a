"""Runs matrix products with constant weights as pointwise convolutions, whose weights are packed at compile time."""

from tvmconv.graph import operators
from tvmconv.graph.node import Graph, Node, replace_inputs
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES


def convert_linear_layers(graph: Graph) -> Graph:
    """Also moves a reshape after the elementwise operations that read it, so that they become a layer's epilogue."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op == "matmul":
            return _convert_matmul(node, *inputs)
        return _sink_reshape(node, inputs) if node.op in ELEMENTWISE_PRIMITIVES and node.ndim else None

    return graph.rewrite(rewrite)


def _convert_matmul(node: Node, x: Node, w: Node) -> Node | None:
    if not w.is_constant or w.size != w.shape[-2] * w.shape[-1] or "float" not in node.dtype or not w.size:
        return None
    image = x if x.ndim == 4 else operators.reshape(x, (1, 1, -1, x.shape[-1]))
    return operators.reshape(operators.conv2d(image, operators.reshape(w, (1, 1, *w.shape[-2:]))), node.shape)


def _sink_reshape(node: Node, inputs: list[Node]) -> Node | None:
    channels = node.shape[-1]
    sources = [operand.inputs[0] for operand in inputs if operand.op == "reshape" and operand.shape == node.shape]
    shape = next((source.shape for source in sources if source.ndim == 4 and source.shape[-1] == channels), None)
    if shape is None:
        return None
    operands = []
    for operand in inputs:
        if operand.size == node.size:
            operands.append(operators.reshape(operand, shape))
        elif operand.size == 1 or operand.size == operand.shape[-1]:
            operands.append(operators.reshape(operand, operand.shape[-1:]))
        else:
            return None
    return operators.reshape(replace_inputs(node, operands), node.shape)
