"""Removes transposes, by letting each tensor stay in the axis order that its producer gives it.

Convolutions and pools are channels-last, so that order spreads through the network. A transpose remains only at an
input, at an output, and before an operator that needs another order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tvmconv.arguments import Shape
from tvmconv.graph import operators
from tvmconv.graph.node import SOURCE_NAME, Graph, Node, replace_inputs
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES

_PER_AXIS_ATTRIBUTES = ("starts", "steps", "shape", "padding")


class _Permuted(NamedTuple):
    """The original tensor is `transpose(node, order)`: its axis i is axis `order[i]` of `node`."""

    node: Node
    order: Shape


type _Reorder = Callable[[_Permuted, Shape], Node]


def propagate_layout(graph: Graph) -> Graph:
    transpose = functools.cache(operators.transpose)

    def reorder(value: _Permuted, order: Shape) -> Node:
        """Return the node that stores `value` with `order`."""
        return transpose(value.node, _permute_to_storage(value.order, order))

    values: dict[Node, _Permuted] = {}
    for node in graph.nodes:
        with SOURCE_NAME.set(node.source):
            inputs = [values[operand] for operand in node.inputs]
            if node.op == "gather" and _enlarges_output(graph, node):
                # The transpose that the output needs is cheaper before the gather.
                order = _get_identity(node.ndim)
                inputs[0] = _Permuted(reorder(inputs[0], order), order)
            values[node] = _convert_node(node, inputs, reorder)
    outputs = {}
    for name, node in graph.outputs.items():
        with SOURCE_NAME.set(node.source):
            outputs[name] = reorder(values[node], _get_identity(node.ndim))
    return Graph(graph.inputs, outputs)


def _enlarges_output(graph: Graph, gather: Node) -> bool:
    """Return whether `gather` repeats whole rows, and only elementwise operations follow it."""
    if gather.size <= gather.inputs[0].size or gather.attributes["axis"] == gather.ndim - 1:
        return False
    pending, visited = [gather], {gather}
    while pending:
        for reader in graph.consumers[pending.pop()]:
            if reader and reader.op not in ELEMENTWISE_PRIMITIVES:
                return False
            if reader and reader not in visited:
                visited.add(reader)
                pending.append(reader)
    return True


def _convert_node(node: Node, inputs: list[_Permuted], reorder: _Reorder) -> _Permuted:
    if node.op == "transpose":
        return _Permuted(inputs[0].node, tuple(inputs[0].order[axis] for axis in node.attributes["order"]))
    if node.op == "reshape":
        return _convert_reshape(inputs[0], node.inputs[0].shape, node.shape, reorder)
    if node.op in ELEMENTWISE_PRIMITIVES or node.op == "concatenate":
        inputs = [_expand_rank(value, node.ndim) for value in inputs]
        order = max(inputs, key=_rank_candidate).order
        operands = [reorder(value, order) for value in inputs]
    elif node.op in ("slice", "pad", "reduce", "gather", "broadcast"):
        order = inputs[0].order
        operands = [inputs[0].node, *(value.node for value in inputs[1:])]
    else:
        operands = [reorder(value, _get_identity(len(value.order))) for value in inputs]
        return _Permuted(replace_inputs(node, operands), _get_identity(node.ndim))
    attributes = {n: _permute_to_storage(v, order) for n, v in node.attributes.items() if n in _PER_AXIS_ATTRIBUTES}
    if "axes" in node.attributes:
        attributes["axes"] = tuple(sorted(order[axis] for axis in node.attributes["axes"]))
    axis = {"axis": order[node.attributes["axis"]]} if "axis" in node.attributes else {}
    return _Permuted(replace_inputs(node, operands, **attributes, **axis), order)


def _rank_candidate(value: _Permuted) -> tuple[bool, int, bool]:
    """Operands adopt the order of the largest computed tensor, and of equals one that a layer produced."""
    return not value.node.is_constant, value.node.size, value.order != _get_identity(len(value.order))


def _convert_reshape(value: _Permuted, source: Shape, shape: Shape, reorder: _Reorder) -> _Permuted:
    """Keep the storage order of the groups of axes that the reshape merges or splits among themselves."""
    groups = sorted(_group_axes(source, shape), key=lambda group: max(value.order[axis] for axis in group[0]))
    source_order, order = (
        _invert([*(axis for axis, size in enumerate(sizes) if size == 1), *(axis for g in groups for axis in g[side])])
        for side, sizes in enumerate((source, shape))
    )
    return _Permuted(operators.reshape(reorder(value, source_order), _permute_to_storage(shape, order)), order)


def _group_axes(source: Shape, shape: Shape) -> list[tuple[list[int], list[int]]]:
    """Return the shortest runs of axes of `source` and of `shape` that have equal sizes, without axes of size 1."""
    remaining = [[axis for axis, size in enumerate(sizes) if size != 1] for sizes in (source, shape)]
    groups = []
    while remaining[0]:
        group = [remaining[0].pop(0)], [remaining[1].pop(0)]
        while difference := math.prod(source[axis] for axis in group[0]) - math.prod(shape[axis] for axis in group[1]):
            group[difference > 0].append(remaining[difference > 0].pop(0))
        groups.append(group)
    return groups


def _expand_rank(value: _Permuted, rank: int) -> _Permuted:
    added = rank - len(value.order)
    order = *range(added), *(axis + added for axis in value.order)
    return _Permuted(operators.expand_rank(value.node, rank), order)


def _permute_to_storage[T](values: Sequence[T], order: Shape) -> tuple[T, ...]:
    return tuple(values[axis] for axis in _invert(order))


def _invert(order: Sequence[int]) -> Shape:
    return tuple(np.argsort(order).tolist())


def _get_identity(rank: int) -> Shape:
    return tuple(range(rank))
