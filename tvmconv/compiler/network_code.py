"""Compiles a planned network: an object for each distinct stage, a driver that calls them, and the constants."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tvm
from tvm.target import Target

from tvmconv import terminal
from tvmconv.calling.results import ALIGNMENT
from tvmconv.compiler.configs import Config, ParsedConfig, fill_default_configs, select_overrides
from tvmconv.records import history
from tvmconv.runtime import get_num_threads
from tvmconv.runtime.lock import LOCK
from tvmconv.schedules import Machine, Program
from tvmconv.schedules.code_generation import build_module
from tvmconv.workloads import Operand
from tvmconv.workloads.subgraph import Subgraph
lazy from tvmconv.compiler.network_plan import NetworkPlan
lazy from tvmconv.graph.fusion import NetworkStage
lazy from tvmconv.graph.node import Node
lazy from tvmconv.schedules.driver import KernelCall, lower_driver

# Takes a module and the symbol of its entry function, and returns an object file. It runs on any thread.
type ObjectEmitter = Callable[[tvm.runtime.Module, str], bytes]


class StageInfo(NamedTuple):
    """`sources` are the model file's nodes that the stage computes. `configs` has one for each of its loop nests."""

    sources: tuple[str, ...]
    workload: Subgraph
    configs: tuple[Config, ...]

    @property
    def tuned(self) -> bool:
        return any(config.tuned for config in self.configs)


@dataclass(frozen=True)
class NetworkCode:
    """The driver takes `constants` and an arena of `arena_bytes`, both aligned, then the inputs and the outputs."""

    objects: tuple[bytes, ...]
    constants: bytes
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    stages: tuple[StageInfo, ...]
    arena_bytes: int
    peak_live_bytes: int


class _StageKernel(NamedTuple):
    symbol: str
    program: Program
    configs: tuple[Config, ...]


def compile_network(
    plan: NetworkPlan,
    target: Target,
    name: str,
    emit: ObjectEmitter,
    is_packed: bool,
    explicit_configs: Mapping[Subgraph, ParsedConfig] = frozendict(),
) -> NetworkCode:
    """`name` is the driver's, which has TVM's calling convention if `is_packed`, else C's."""
    machine, constants = Machine.from_target(target), _ConstantPool()
    kernels: dict[Subgraph, _StageKernel] = {}
    objects: list[Future[bytes]] = []
    calls, stages = [], []

    def submit(module: tvm.IRModule, symbol: str, is_packed: bool) -> None:
        objects.append(executor.submit(lambda: emit(build_module(module, target, is_packed), symbol)))

    # LLVM releases the GIL, so it compiles earlier stages while this thread lowers the next.
    with LOCK, ThreadPoolExecutor(get_num_threads()) as executor:
        for stage in terminal.track_progress(plan.stages, "Compiling"):
            if (key := plan.get_workload(stage)) not in kernels:
                program = key.create_program(machine)
                matches = history.find_matches(key, target)
                configs = fill_default_configs(program, select_overrides(program, explicit_configs.get(key), matches))
                kernel = kernels[key] = _StageKernel(f"{name}_kernel{len(kernels)}", program, configs)
                submit(program.lower(dict(enumerate(configs)), kernel.symbol, is_packed=False), kernel.symbol, False)
            calls.append(_create_call(plan, stage, kernels[key], constants))
            stages.append(StageInfo(stage.sources, key, kernels[key].configs))
        content, arena_bytes = bytes(constants.content or b"\0"), max(plan.arena_bytes, 1)
        arrays: list[tuple[tuple[int, ...], str]] = [((len(content),), "uint8"), ((arena_bytes,), "uint8")]
        arrays += [(operand.shape, operand.dtype) for operand in plan.inputs + plan.outputs]
        submit(lower_driver(name, arrays, calls, is_packed), name, is_packed)
        codes = tuple(future.result() for future in terminal.track_progress(objects, "Generating code"))
    return NetworkCode(codes, content, plan.inputs, plan.outputs, tuple(stages), arena_bytes, plan.peak_live_bytes)


class _ConstantPool:
    """The constants in their order of use. One that several stages use in the same layout is stored once."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._offsets: dict[Hashable, int] = {}

    def add(self, key: Hashable, array: np.ndarray) -> int:
        if key not in self._offsets:
            self.content += bytes(-len(self.content) % ALIGNMENT)
            self._offsets[key] = len(self.content)
            self.content += array.tobytes()
        return self._offsets[key]


def _create_call(plan: NetworkPlan, stage: NetworkStage, kernel: _StageKernel, constants: _ConstantPool) -> KernelCall:
    graph = plan.placement.graph
    # The driver's first two arrays are the constants and the arena.
    buffers: list[Node | str] = [*graph.inputs.values(), *graph.outputs]
    values = {index: node.value for index, node in enumerate(stage.inputs) if node.is_constant}
    packed = kernel.program.pack_constants(dict(enumerate(kernel.configs)), values)
    arguments = []
    for index, node in enumerate((*stage.inputs, *stage.outputs)):
        buffer, offset, _ = plan.locate(node)
        if node.is_constant:
            key = (node, kernel.symbol, index) if index in packed else node
            arguments.append((0, constants.add(key, packed.get(index, node.value))))
        elif isinstance(buffer, Node) and buffer.inputs:
            arguments.append((1, plan.arena_offsets[buffer] + offset * np.dtype(node.dtype).itemsize))
        else:
            arguments.append((2 + buffers.index(buffer), offset))
    return KernelCall(kernel.symbol, tuple(arguments))
