"""Decides which tensors share memory, so that reshapes, slices and concatenations move no data.

A reshape or a slice is a view of its input. The parts of a concatenation are computed directly into it, and so is an
output into the caller's array.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvmconv.graph.node import Graph, Node


class Location(NamedTuple):
    """A tensor's elements start at `offset` in `buffer`, and its runs along the last axis are `pitch` elements apart.

    `buffer` is a node that has memory of its own, or the name of one of the graph's outputs.
    """

    buffer: Node | str
    offset: int
    pitch: int


@dataclass(frozen=True)
class Placement:
    """`graph` is the original with the necessary copies. Its `views` need no computation."""

    graph: Graph
    locations: dict[Node, Location]
    views: frozenset[Node]


def place_tensors(graph: Graph) -> Placement:
    graph = _Analysis(graph).insert_copies()
    analysis = _Analysis(graph)
    locations = {_strip_reshapes(node): Location(name, 0, 0) for name, node in graph.outputs.items()}
    for node in reversed(graph.nodes):
        location = locations.get(node, Location(node, 0, 0))
        locations[node] = location = location._replace(pitch=location.pitch or _get_row_size(node))
        for part, offset, pitch in _iterate_parts(node, location.pitch):
            locations[_strip_reshapes(part)] = Location(location.buffer, location.offset + offset, pitch)
    for node in graph.nodes:
        if analysis.is_alias(node):
            source, (buffer, offset, pitch) = node.inputs[0], locations[node.inputs[0]]
            if node.op == "slice":
                *outer, last = node.attributes["starts"]
                offset += last + pitch * sum(n * math.prod(source.shape[i + 1 : -1]) for i, n in enumerate(outer))
            elif _get_row_size(node) != _get_row_size(source):
                pitch = _get_row_size(node)
            locations[node] = Location(buffer, offset, pitch)
    views = frozenset(node for node in graph.nodes if analysis.is_alias(node) or _is_in_place_concatenation(node))
    return Placement(graph, locations, views)


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The tensors that a view needs without gaps between their rows.
        self._dense: set[Node] = set()
        for node in reversed(graph.nodes):
            if _is_in_place_concatenation(node) and node.attributes["axis"] < node.ndim - 1:
                self._dense.add(node)
            changes_rows = node.op == "reshape" and _get_row_size(node) != _get_row_size(node.inputs[0])
            if changes_rows or (node in self._dense and self.is_alias(node)):
                self._dense.add(node.inputs[0])

    def is_alias(self, node: Node) -> bool:
        if node.op != "slice" or set(node.attributes["steps"]) != {1}:
            return node.op == "reshape"
        *outer, last = (size != whole for size, whole in zip(node.shape, node.inputs[0].shape, strict=True))
        has_even_rows = all(math.prod(node.shape[:axis]) == 1 for axis, is_cut in enumerate(outer) if is_cut)
        return has_even_rows and not (last and node in self._dense and math.prod(node.shape[:-1]) > 1)

    def insert_copies(self) -> Graph:
        """Copy each output, and each part of a concatenation, that cannot be computed at its destination."""
        claimed: set[Node] = set()

        def claim_node(node: Node, has_gaps: bool) -> bool:
            root = _strip_reshapes(node)
            is_free = bool(root.inputs) and not self.is_alias(root) and root not in claimed
            if is_free := is_free and not (has_gaps and root in self._dense):
                claimed.add(root)
            return is_free

        is_direct = {name: claim_node(node, False) for name, node in self._graph.outputs.items()}

        def rewrite(node: Node, inputs: list[Node]) -> Node | None:
            if not _is_in_place_concatenation(node):
                return None
            has_gaps = node.attributes["axis"] == node.ndim - 1 and math.prod(node.shape[:-1]) > 1
            pairs = zip(node.inputs, inputs, strict=True)
            parts = [new if claim_node(old, has_gaps) else _create_copy(new, node.source) for old, new in pairs]
            return replace(node, inputs=tuple(parts))

        graph = self._graph.rewrite(rewrite)
        outputs = {name: node if is_direct[name] else _create_copy(node, name) for name, node in graph.outputs.items()}
        return Graph(graph.inputs, outputs)


def _create_copy(node: Node, source: str) -> Node:
    return Node("copy", node.shape, node.dtype, (node,), source=source)


def _is_in_place_concatenation(node: Node) -> bool:
    if node.op != "concatenate":
        return False
    return node.attributes["axis"] == node.ndim - 1 or math.prod(node.shape[: node.attributes["axis"]]) == 1


def _iterate_parts(node: Node, pitch: int) -> Iterator[tuple[Node, int, int]]:
    """Yield each part of an in-place concatenation with its offset, and its pitch or 0 if it has no gaps."""
    offset = 0
    for part in node.inputs if _is_in_place_concatenation(node) else ():
        has_gaps = math.prod(node.shape[: node.attributes["axis"]]) > 1
        yield part, offset, pitch if has_gaps else 0
        offset += part.shape[-1] if has_gaps else part.size


def _strip_reshapes(node: Node) -> Node:
    while node.op == "reshape":
        node = node.inputs[0]
    return node


def _get_row_size(node: Node) -> int:
    return node.shape[-1] if node.ndim else 1
