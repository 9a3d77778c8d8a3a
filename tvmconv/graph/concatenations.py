"""Rewrites concatenations so that their parts are computed in place, with no stage after them."""

import itertools

from tvmconv.graph import operators
from tvmconv.graph.node import Graph, Node, replace_inputs
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES, LAYER_FACTORIES


def distribute_over_concatenations(graph: Graph) -> Graph:
    """Applies an elementwise operation to each part of a concatenation of layers, where it becomes an epilogue."""
    distributed: set[Node] = set()

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        variables = [pair for pair in zip(node.inputs, inputs, strict=True) if not pair[1].is_constant]
        if node.op not in ELEMENTWISE_PRIMITIVES or len(variables) != 1:
            return None
        [(original, whole)] = variables
        if whole.op != "concatenate" or whole.shape != node.shape or len(graph.consumers[original]) > 1:
            return None
        if whole not in distributed and not all(_accepts_epilogue(graph, part) for part in original.inputs):
            return None
        distributed.add(result := _distribute(node, inputs, whole))
        return result

    return graph.rewrite(rewrite)


def _accepts_epilogue(graph: Graph, node: Node) -> bool:
    if len(graph.consumers[node]) > 1:
        return False
    while node.op in ELEMENTWISE_PRIMITIVES:
        node = node.inputs[0]
    return node.op in LAYER_FACTORIES


def _distribute(node: Node, inputs: list[Node], whole: Node) -> Node:
    axis = whole.attributes["axis"] - whole.ndim
    bounds = itertools.pairwise([0, *itertools.accumulate(part.shape[axis] for part in whole.inputs)])

    def select_operand(operand: Node, part: Node, start: int, stop: int) -> Node:
        if operand is whole:
            return part
        is_broadcast = operand.ndim < -axis or operand.shape[axis] == 1
        return operand if is_broadcast else operators.slice_axis(operand, axis, start, stop)

    parts = [
        replace_inputs(node, [select_operand(operand, part, *limits) for operand in inputs])
        for part, limits in zip(whole.inputs, bounds, strict=True)
    ]
    return operators.concatenate(parts, axis)


def nest_concatenations(graph: Graph) -> Graph:
    """A concatenation that extends an earlier one takes that as its first part, so that they share their memory."""
    earlier: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op != "concatenate":
            return None
        axis = node.attributes["axis"]
        prefixes = ((count, (axis, node.inputs[:count])) for count in range(len(inputs), 1, -1))
        parts = next(([earlier[key], *inputs[count:]] for count, key in prefixes if key in earlier), inputs)
        return earlier.setdefault((axis, node.inputs), operators.concatenate(parts, axis))

    return graph.rewrite(rewrite)
