"""Size checks that reject a layer or a network before it is compiled or its arrays are allocated."""

import math

import numpy as np
from tvm.target import Target

from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.toolchain.targets import get_architecture
from tvmconv.workloads import Workload
from tvmconv.workloads.base import check_physical_memory

# The reference holds float64 copies of the operands, their magnitudes, the tolerances and a temporary.
_REFERENCE_BYTES_PER_ELEMENT = 32


def check_layer_size(name: str, op: Workload, target: Target) -> None:
    _check_address_space(f"layer {name!r} has {op.bytes} bytes of arrays at batch {op.batch}", op.bytes, target)


def check_network_size(name: str, plan: NetworkPlan, target: Target) -> None:
    """Raise `ValueError` if the network exceeds the target's address space, or its reference this machine's memory."""
    graph = plan.placement.graph
    nodes = [*graph.inputs.values(), *graph.outputs.values(), *(node for node in graph.nodes if node.is_constant)]
    byte_count = plan.arena_bytes + sum(node.size * np.dtype(node.dtype).itemsize for node in nodes)
    _check_address_space(f"{name} has {byte_count} bytes of weights and tensors", byte_count, target)
    element_count = max(node.size + sum(operand.size for operand in node.inputs) for node in graph.nodes)
    check_physical_memory(name, byte_count + _REFERENCE_BYTES_PER_ELEMENT * element_count, "its reference outputs")


def check_reference_memory(name: str, op: Workload) -> None:
    """Raise `ValueError` if computing the reference outputs of `op` would exceed this machine's physical memory."""
    required_bytes = _REFERENCE_BYTES_PER_ELEMENT * sum(math.prod(operand.shape) for operand in op.inputs + op.outputs)
    check_physical_memory(f"layer {name!r}", required_bytes, f"its reference outputs at batch {op.batch}")


def _check_address_space(description: str, byte_count: int, target: Target) -> None:
    """Raise `ValueError` if `byte_count` reaches 2 GiB on a 32-bit target, or 1 TiB on a 64-bit one."""
    pointer_bits, max_exponent = (32, 31) if get_architecture(target) == "arm" else (64, 40)
    if byte_count >= 2**max_exponent:
        raise ValueError(f"{description}, but must have fewer than 2^{max_exponent} on a {pointer_bits}-bit target")
