"""Evaluates a graph with NumPy, as a reference for compiled networks."""

from collections.abc import Sequence

import numpy as np

from tvmconv.graph.node import Graph, Node, create_constant, replace_inputs
from tvmconv.verification.checking import compute_expected_outputs
from tvmconv.workloads.primitives import LAYER_FACTORIES


def evaluate_graph(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the outputs for the input `arrays`. Each node is computed in float64, and rounded to its dtype."""
    values = dict(zip(graph.inputs.values(), map(create_constant, arrays), strict=True))
    for node in graph.nodes:
        if node not in values:
            values[node] = _evaluate_node(node, [values[operand] for operand in node.inputs])
        for operand in set(node.inputs):
            if graph.consumers[operand][-1] is node:
                del values[operand]
    return [values[node].value for node in graph.outputs.values()]


def _evaluate_node(node: Node, operands: list[Node]) -> Node:
    """Constant folding evaluates any node, but is too slow for a whole network's convolutions and matrix products."""
    arrays = [operand.value for operand in operands]
    with np.errstate(all="ignore"):
        if node.op in ("conv", "conv_transpose"):
            layer = LAYER_FACTORIES[node.op](*(array.shape for array in arrays), dtype=node.dtype, **node.attributes)
            return create_constant(compute_expected_outputs(layer, arrays)[0].values, node.dtype)
        if node.op == "matmul" and node.dtype.startswith("float"):
            return create_constant(np.matmul(*arrays, dtype="float64"), node.dtype)
    return replace_inputs(node, operands)
