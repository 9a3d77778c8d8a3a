"""Lowers a tensor expression to one function: its stages in order, with their intermediates in one arena."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from .analysis.accesses import get_element_count, split_element_count
from .analysis.fusion import build_stages
from .analysis.stage import Relaxation
from .code_generation import build_module
from .heuristics.scheduler import ConstantPacker, Plan
from .ir.builder import Builder, Index, as_index, declare_buffer
from .ir.expressions import Expr, TensorDict, collect_reads, collect_variables, get_node_id
from .ir.integers import ceil_div
from .ir.machine import LINE_BYTES, Machine, get_item_size
from .memory_planner import Lifetime, plan_memory
lazy from .registry import select_scheduler

# A whole or partial config for some of the stages, by index. The other stages take their defaults.
type StageConfigs = Mapping[int, Mapping[str, Any]]


class Program:
    """`schedulers` has the template of each of `stages`.

    The primary stage is the one that a single config refers to: the last sliding window, else the last reduction,
    else the last stage.

    `pitches` gives, by argument index, the distance in elements between an argument's runs along its last axis, if
    they have gaps. The inputs at `constant_indices` are known at compile time, and the caller passes them in the
    layout that `pack_constants` returns.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        machine: Machine,
        pitches: Mapping[int, int] | None = None,
        constant_indices: Sequence[int] = (),
        relaxations: Relaxation = Relaxation.NONE,
    ) -> None:
        self._arguments = [*inputs, *outputs]
        stages, self._aliases = build_stages(inputs, outputs)
        tensor_pitches = TensorDict((self._arguments[index], pitch) for index, pitch in (pitches or {}).items())
        tensor_pitches.update(
            [(a, tensor_pitches[source]) for a, source in self._aliases.items() if source in tensor_pitches]
        )
        # A stage may choose the layout of a constant that nothing else reads.
        reads = (
            [read.args[0] for stage in stages for read in collect_reads(stage.expressions)] if constant_indices else []
        )
        reads += self._aliases.values()
        constants = TensorDict((inputs[i], i) for i in constant_indices if sum(map(inputs[i].same_as, reads)) == 1)
        self.stages = [
            replace(stage, pitches=tensor_pitches, constants=constants, relaxations=relaxations) for stage in stages
        ]
        self.schedulers = [select_scheduler(stage, machine) for stage in self.stages]
        ranks = [(bool(stage.pattern), bool(stage.reduction), index) for index, stage in enumerate(self.stages)]
        self.primary_index = max(ranks)[-1]
        self.primary_scheduler = self.schedulers[self.primary_index]

    def lower(self, configs: StageConfigs, name: str = "main", is_packed: bool = True) -> tvm.IRModule:
        """Return the scheduled TIR. Its function takes the inputs, then the outputs.

        Unless `is_packed`, it takes plain pointers, so all shapes must be constant.
        """
        plans = self._create_plans(configs)
        builder = Builder(name, collect_variables([extent for tensor in self._arguments for extent in tensor.shape]))
        parameters, pointers = [], TensorDict()
        for index, tensor in enumerate(self._arguments):
            shape = [extent if isinstance(extent, tirx.Var) else as_index(extent) for extent in tensor.shape]
            if packer := _find_packer(plans, tensor):
                shape = [packer.size]
            buffer = declare_buffer(
                shape, "uint16" if tensor.dtype == "bfloat16" else str(tensor.dtype), f"array{index}"
            )
            pointers[tensor] = buffer.data if is_packed else tirx.Var(buffer.name, buffer.data.ty)
            parameters.append(buffer if is_packed else pointers[tensor])
        pointers.update(self._allocate_arena(builder))
        for index, (stage, plan) in enumerate(zip(self.stages, plans, strict=True)):
            tensors = (*stage.inputs, *stage.outputs)
            sources = [self._aliases.get(tensor, tensor) for tensor in tensors]
            arrays = [(pointers[source], str(source.dtype), get_element_count(source.shape)) for source in sources]
            with builder.open_function(f"stage{index}", arrays) as views:
                plan.emit(builder, TensorDict(zip(tensors, views, strict=True)))
        return builder.create_module(parameters, is_packed)

    def build(self, configs: StageConfigs, target: tvm.target.Target, name: str = "main") -> tvm.runtime.Module:
        return build_module(self.lower(configs, name), target)

    def pack_constants(self, configs: StageConfigs, arrays: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return, by input index, the constant `arrays` that the kernel of `configs` reads in another layout."""
        plans = self._create_plans(configs)
        packers = {index: _find_packer(plans, self._arguments[index]) for index in arrays}
        return {index: packer.pack(arrays[index]) for index, packer in packers.items() if packer}

    def _create_plans(self, configs: StageConfigs) -> list[Plan]:
        return [scheduler.create_plan(configs.get(index, {})) for index, scheduler in enumerate(self.schedulers)]

    def _compute_lifetimes(self) -> TensorDict:
        arguments, lifetimes = TensorDict((tensor, None) for tensor in self._arguments), TensorDict()
        for index, stage in enumerate(self.stages):
            for tensor in stage.outputs:
                if tensor not in arguments:
                    count, symbols = split_element_count(tensor.shape)
                    size = count * get_item_size(str(tensor.dtype))
                    lifetimes[tensor] = Lifetime(size, index, index, _get_factor_key(symbols))
            for tensor in (self._aliases.get(tensor, tensor) for tensor in stage.inputs):
                if tensor in lifetimes:
                    lifetimes[tensor] = lifetimes[tensor]._replace(last_stage=index)
        return lifetimes

    def _allocate_arena(self, builder: Builder) -> TensorDict:
        """Return the pointer of each intermediate tensor."""
        if not (lifetimes := self._compute_lifetimes()):
            return TensorDict()
        plan = plan_memory(list(lifetimes.values()))
        factors = {lifetime.factor_key: math.prod(split_element_count(t.shape)[1]) for t, lifetime in lifetimes.items()}
        starts: dict[Hashable, Index] = {}
        arena_size: Index = 0
        for key, size in plan.segment_sizes.items():
            starts[key] = arena_size
            arena_size = builder.bind_index(arena_size + ceil_div(size * factors[key], LINE_BYTES) * LINE_BYTES)
        arena = builder.allocate_scratch("uint8", arena_size, "arena")
        return TensorDict(
            (tensor, arena.get_pointer(starts[lifetime.factor_key] + offset * factors[lifetime.factor_key]))
            for (tensor, lifetime), offset in zip(lifetimes.items(), plan.offsets, strict=True)
        )


def _find_packer(plans: Sequence[Plan], tensor: Any) -> ConstantPacker | None:
    packers = (getattr(plan, "constant_packer", None) for plan in plans)
    return next((packer for packer in packers if packer and packer.tensor.same_as(tensor)), None)


def _get_factor_key(extents: Sequence[Expr]) -> Hashable:
    """Return a key that is equal for the same symbolic `extents` in any order. Distinct variables may share a name."""
    return tuple(sorted((str(extent), *map(get_node_id, collect_variables(extent))) for extent in extents))
