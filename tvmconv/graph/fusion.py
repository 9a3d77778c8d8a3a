"""Divides a graph into the stages of a network, each of which is one kernel.

An elementwise node joins the last stage that it reads, as an epilogue. A stage that only moves data or is elementwise
joins its only reader, unless that is a convolution or a pool.
"""

from dataclasses import dataclass

from tvmconv.graph.node import Node
from tvmconv.graph.placement import Placement
from tvmconv.workloads.primitives import ELEMENTWISE_PRIMITIVES, LAYER_FACTORIES
from tvmconv.workloads.subgraph import Instruction, Subgraph

_REDUCTIONS = frozenset({*LAYER_FACTORIES, "reduce", "matmul"})


@dataclass(frozen=True)
class NetworkStage:
    """`workload` takes the tensors `inputs`, and stores `outputs`. `sources` are the model file's nodes in it."""

    workload: Subgraph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    sources: tuple[str, ...]


def fuse_nodes(placement: Placement) -> list[NetworkStage]:
    """Return the stages in execution order."""
    graph = placement.graph
    groups: list[list[Node]] = []
    # The index of the group after which a tensor is complete.
    positions: dict[Node, int] = {}
    for node in graph.nodes:
        position = max((positions[operand] for operand in node.inputs), default=-1)
        if node.inputs and node not in placement.views:
            latest = [operand for operand in node.inputs if positions[operand] == position]
            is_epilogue = all(operand.shape == node.shape and operand not in placement.views for operand in latest)
            if not (node.op in ELEMENTWISE_PRIMITIVES and position >= 0 and is_epilogue):
                position = len(groups)
                groups.append([])
            groups[position].append(node)
        positions[node] = position
    stages = []
    for position, group in enumerate(groups):
        members = set(group)
        outputs = [node for node in group if not members.issuperset(graph.consumers[node])]
        readers = [reader for node in outputs for reader in graph.consumers[node] if reader not in members]
        targets = {-1 if reader is None or reader in placement.views else positions[reader] for reader in readers}
        target = targets.pop() if len(targets) == 1 and not any(node.op in _REDUCTIONS for node in group) else -1
        if target > position and not any(node.op in LAYER_FACTORIES for node in groups[target]):
            groups[target][:0] = group
        else:
            stages.append(_create_stage(group, outputs))
    return stages


def _create_stage(nodes: list[Node], outputs: list[Node]) -> NetworkStage:
    def is_literal(operand: Node, reader: Node) -> bool:
        return operand.is_constant and not operand.ndim and len(reader.inputs) > 1

    members = set(nodes)
    external = (operand for node in nodes for operand in node.inputs if not is_literal(operand, node))
    inputs = list(dict.fromkeys(operand for operand in external if operand not in members))
    indices = {node: index for index, node in enumerate(inputs)}
    instructions: list[Instruction] = []

    def append(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(inputs) + len(instructions) - 1

    for node in nodes:
        operands = [
            append(_create_literal(operand)) if is_literal(operand, node) else indices[operand]
            for operand in node.inputs
        ]
        indices[node] = append((node.op, tuple(operands), tuple(sorted(node.attributes.items()))))
    workload = Subgraph(
        tuple((node.shape, node.dtype, node.is_constant) for node in inputs),
        tuple(instructions),
        tuple(indices[node] for node in outputs),
    )
    sources = tuple(dict.fromkeys(node.source for node in nodes if node.source))
    return NetworkStage(workload, tuple(inputs), tuple(outputs), sources)


def _create_literal(node: Node) -> Instruction:
    value = float(node.scalar) if "float" in node.dtype else int(node.scalar)
    return "scalar", (), (("dtype", node.dtype), ("text", repr(value)))
