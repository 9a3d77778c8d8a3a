"""Registers kernels as XLA custom call targets, and calls them.

jax-tvm-ffi has a fixed table of handlers, from which nothing can be removed. So all targets share one handler, which
finds the kernel from an attribute of the call: its slot in a table of function handles.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax_tvm_ffi
import numpy as np
import tvm_ffi

from tvmconv.compiler.kernel import build
from tvmconv.runtime import objects
from tvmconv.runtime.lock import LOCK
from tvmconv.workloads import Workload

# The size of jax-tvm-ffi's table.
MAX_HANDLERS = 1024


class _Target(NamedTuple):
    name: str
    slot: int
    # XLA never releases a target, so these references keep its code loaded until the process exits.
    kernel_function: tvm_ffi.Function
    adapted_function: tvm_ffi.Function


# A hash table with linear probing. It has more slots than a process can map kernels, and unused pages cost no memory.
_function_handles = np.zeros(2**20, np.uintp)
_targets: dict[str, _Target] = {}


@functools.cache
def _load_dispatcher_module() -> tvm_ffi.Module:
    ir = Path(__file__).with_name("dispatch.ll").read_text(encoding="utf-8")
    return objects.link_objects(objects.assemble_ir(ir))


@functools.cache
def _register_handler() -> Any:
    """Return the shared handler, or None if other libraries have filled jax-tvm-ffi's table."""
    if jax_tvm_ffi.registered_count() >= MAX_HANDLERS:
        return None
    dispatcher = _load_dispatcher_module()["create_dispatcher"](_function_handles.ctypes.data)
    return jax_tvm_ffi.register_ffi_target("tvmconv", dispatcher, ["attrs.slot", "args", "rets"], platform="cpu")


def is_available() -> bool:
    with LOCK:
        return _register_handler() is not None


@functools.cache
def _load_adapter() -> tvm_ffi.Function:
    return objects.link_objects(objects.compile_host_object("xla.ll"))["adapt"]


def _register_target(op: Workload) -> _Target:
    """Return the target of the kernel of `op`. It is the same in every process, as JAX's persistent cache requires."""
    if not is_available():
        raise RuntimeError(
            f"tvmconv needs one jax-tvm-ffi handler, but other libraries have registered the maximum of {MAX_HANDLERS}"
        )
    kernel = build(op)
    digest = kernel.cache_key[:32]
    name = f"tvmconv_{op.task}_{digest}"
    with LOCK:
        if name not in _targets:
            slot = int(digest, 16) % len(_function_handles)
            while _function_handles[slot]:
                slot = (slot + 1) % len(_function_handles)
            adapted_function = _load_adapter()(kernel.function())
            _function_handles[slot] = adapted_function.__chandle__()
            jax.ffi.register_ffi_target(name, _register_handler(), platform="cpu")
            _targets[name] = _Target(name, slot, kernel.function(), adapted_function)
        return _targets[name]


def call_kernel(*arrays: jax.Array, op: Workload) -> Sequence[jax.Array]:
    """Return the outputs of `op`, from a custom call to its kernel."""
    target = _register_target(op)
    output_types = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in op.outputs]
    return jax.ffi.ffi_call(target.name, output_types)(*arrays, slot=np.int64(target.slot))
