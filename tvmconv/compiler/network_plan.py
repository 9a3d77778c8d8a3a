"""Plans a network for any target: its stages, and the memory of each tensor."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvmconv.graph.fusion import NetworkStage, fuse_nodes
from tvmconv.graph.node import Graph, Node
from tvmconv.graph.passes import optimize_graph
from tvmconv.graph.placement import Location, Placement, place_tensors
from tvmconv.schedules.memory_planner import Lifetime, plan_memory
from tvmconv.workloads import Operand
from tvmconv.workloads.subgraph import Subgraph


@dataclass(frozen=True)
class NetworkPlan:
    placement: Placement
    stages: tuple[NetworkStage, ...]

    @staticmethod
    def create(graph: Graph) -> NetworkPlan:
        placement = place_tensors(optimize_graph(graph))
        return NetworkPlan(placement, tuple(fuse_nodes(placement)))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(Operand(name, x.shape, x.dtype, False) for name, x in self.placement.graph.inputs.items())

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(Operand(name, y.shape, y.dtype, False) for name, y in self.placement.graph.outputs.items())

    def locate(self, node: Node) -> Location:
        return self.placement.locations[node]

    def get_workload(self, stage: NetworkStage) -> Subgraph:
        """Return the stage's workload with the pitches of its tensors, which identifies its kernel."""
        pairs = enumerate((*stage.inputs, *stage.outputs))
        rows = ((index, node.shape[-1], node.size, self.locate(node).pitch) for index, node in pairs if node.ndim)
        pitches = tuple((index, pitch) for index, row_size, size, pitch in rows if pitch != row_size < size)
        return replace(stage.workload, pitches=pitches)

    @cached_property
    def arena_offsets(self) -> dict[Node, int]:
        """The byte offset of each intermediate buffer."""
        return dict(zip(self._lifetimes, plan_memory(list(self._lifetimes.values())).offsets, strict=True))

    @property
    def arena_bytes(self) -> int:
        return max((offset + self._lifetimes[node].size for node, offset in self.arena_offsets.items()), default=0)

    @property
    def peak_live_bytes(self) -> int:
        """The size of the largest set of intermediate buffers that are live together: a lower bound of the arena."""
        changes = [0] * (len(self.stages) + 1)
        for lifetime in self._lifetimes.values():
            changes[lifetime.first_stage] += lifetime.size
            changes[lifetime.last_stage + 1] -= lifetime.size
        return max(itertools.accumulate(changes))

    @cached_property
    def _lifetimes(self) -> dict[Node, Lifetime]:
        lifetimes: dict[Node, Lifetime] = {}
        for index, stage in enumerate(self.stages):
            for node in (*stage.inputs, *stage.outputs):
                if isinstance(buffer := self.locate(node).buffer, Node) and buffer.inputs:
                    first = Lifetime(buffer.size * np.dtype(buffer.dtype).itemsize, index, index)
                    lifetimes[buffer] = lifetimes.get(buffer, first)._replace(last_stage=index)
        return lifetimes
