"""Gives arithmetic with constants one canonical form, which the other passes match."""

from collections.abc import Callable

import numpy as np

from tvmconv.graph.node import Graph, Node, create_constant, replace_inputs
from tvmconv.graph.operators import apply
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: apply("multiply", x, x),
    3: lambda x: apply("multiply", apply("multiply", x, x), x),
    0.5: lambda x: apply("sqrt", x),
    0.75: lambda x: apply("multiply", root := apply("sqrt", x), apply("sqrt", root)),
    -0.5: lambda x: apply("divide", 1, apply("sqrt", x)),
    -1: lambda x: apply("divide", 1, x),
}


def simplify_arithmetic(graph: Graph) -> Graph:
    """A uniform constant becomes a scalar, and a constant is the second operand of an addition or a multiplication."""
    return graph.rewrite(_simplify_node)


def _simplify_node(node: Node, inputs: list[Node]) -> Node | None:
    if node.op not in ELEMENTWISE_PRIMITIVES:
        return None
    if np.broadcast_shapes(*(operand.shape for operand in inputs if not operand.is_constant)) == node.shape:
        inputs = [_to_scalar(operand) for operand in inputs]
    if node.op in _COMMUTATIVE and inputs[0].is_constant:
        inputs.reverse()
    if len(inputs) != 2 or not inputs[1].is_constant or "float" not in node.dtype or inputs[0].shape != node.shape:
        return replace_inputs(node, inputs)
    x, constant = inputs
    if node.op == "subtract":
        return apply("add", x, create_constant(-constant.value))
    if node.op == "divide" and _has_reciprocal(constant.value):
        return apply("multiply", x, create_constant(1 / constant.value))
    if (node.op, constant.scalar) in (("multiply", 1), ("add", 0)):
        return x
    if node.op == "power" and constant.scalar in _POWERS:
        return _POWERS[constant.scalar](x)
    return replace_inputs(node, inputs)


def _to_scalar(node: Node) -> Node:
    if not node.is_constant or not node.ndim:
        return node
    first = node.value.flat[0]
    is_uniform = (node.value == first).all() and (np.signbit(node.value) == np.signbit(first)).all()
    return create_constant(first, node.dtype) if is_uniform else node


def _has_reciprocal(values: np.ndarray) -> bool:
    """Return whether the reciprocal of each of `values` is a normal number."""
    smallest = np.finfo(values.dtype).smallest_normal
    return bool(((np.abs(values) >= smallest) & (np.abs(values) <= 1 / smallest)).all())
