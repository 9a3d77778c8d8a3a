"""Aligned memory for results. Allocating it can take as long as the kernel that fills it."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import DTypeLike

from tvmconv.arguments import Shape
from tvmconv.calling.arrays import as_argument, get_argument_dtype
from tvmconv.workloads import Operand

# Returns a new result, and a kernel's argument for its memory.
type Allocator = Callable[[], tuple[np.ndarray, Any]]
# A weak reference to a result's base object, the allocator that returned the result, and its memory and address.
type _Block = tuple[weakref.ref[Any], Allocator, tvm_ffi.Tensor, int]

# A vector that straddles two cache lines costs two stores.
ALIGNMENT = 64

_SLAB_BYTES = 32 * 1024
_MAX_SLAB_ARRAYS = 32
_MAX_RECYCLED_BYTES = 128 << 20
_MAX_RECENT_BLOCKS = 3
_BYTE = np.dtype("uint8")

# Oldest first. Each mutation is one atomic list operation, and only the thread that removes a block may reuse it.
_recent_blocks: list[_Block] = []


def allocate_aligned(shape: Shape, dtype: DTypeLike, offset: int = 0) -> np.ndarray:
    """Returns an uninitialised C-contiguous array that starts `offset` bytes after a multiple of ALIGNMENT."""
    memory, start = _allocate_padded(math.prod(shape) * np.dtype(dtype).itemsize + offset)
    return np.ndarray(shape, dtype, memory, start + offset)


def _allocate_padded(byte_count: int) -> tuple[np.ndarray, int]:
    """Returns memory, and the offset in it of `byte_count` aligned bytes."""
    memory: Any = np.empty(byte_count + ALIGNMENT, _BYTE)
    return memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % ALIGNMENT


def create_allocator(operand: Operand) -> Allocator:
    """Returns a function that allocates an aligned array for `operand`, in memory that no other array uses."""
    shape, dtype = operand.shape, np.dtype(operand.dtype)
    byte_count = math.prod(shape) * dtype.itemsize
    if not shape or not 0 < byte_count <= _MAX_RECYCLED_BYTES:
        return lambda: _add_argument(allocate_aligned(shape, dtype))
    if byte_count <= _SLAB_BYTES // 2:
        return _create_slab_allocator(shape, dtype, byte_count)
    return _create_recycling_allocator(shape, dtype, byte_count)


def _add_argument(array: np.ndarray) -> tuple[np.ndarray, Any]:
    return array, as_argument(array)


def _create_slab_allocator(shape: Shape, dtype: np.dtype, byte_count: int) -> Allocator:
    """Partitions one allocation among several small results. No partition is used twice."""
    pitch = byte_count + -byte_count % ALIGNMENT
    array_count = min(_SLAB_BYTES // pitch, _MAX_SLAB_ARRAYS)
    strides = (pitch, *np.empty(shape, dtype).strides)
    argument_dtype = get_argument_dtype(dtype)
    unused_results: list[tuple[np.ndarray, Any]] = []

    def allocate() -> tuple[np.ndarray, Any]:
        try:
            return unused_results.pop()
        except IndexError:
            slab = np.ndarray((array_count, *shape), dtype, *_allocate_padded(array_count * pitch), strides)
            arrays = list(slab)
            first, *rest = zip(arrays, arrays if argument_dtype == dtype else slab.view(argument_dtype), strict=True)
            unused_results.extend(rest)
            return first

    return allocate


def _create_recycling_allocator(shape: Shape, dtype: np.dtype, byte_count: int) -> Allocator:
    """Reuses the memory of a recent result that is unreachable, which avoids page faults.

    Each result gets a new base object, which every view, memoryview and DLPack export keeps alive. The base is no
    ndarray, because NumPy's views would bypass it and refer to the owner of the memory.
    """
    # from_address and an attribute that owns the memory take a quarter of the time of from_buffer.
    base_type: Any = type("ResultBuffer", (ctypes.c_char * byte_count,), {"__slots__": ("_memory",)})
    create_base = base_type.from_address

    def allocate() -> tuple[np.ndarray, Any]:
        block: Any
        memory: Any
        for block in _recent_blocks:
            base_reference, allocator, memory, address = block
            if allocator is allocate and base_reference() is None:
                try:
                    _recent_blocks.remove(block)
                except ValueError:  # Another thread removed it first.
                    continue
                break
        else:
            block = memory = None  # These variables would keep an evicted block allocated.
            _evict_blocks()
            memory = tvm_ffi.from_dlpack(allocate_aligned(shape, get_argument_dtype(dtype)))
            address = memory.data_ptr()
        base = create_base(address)
        base._memory = memory
        _recent_blocks.append((weakref.ref(base), allocate, memory, address))
        return np.ndarray(shape, dtype, base), memory

    return allocate


def _evict_blocks() -> None:
    """Frees the unused blocks, which malloc can then reuse while they are in cache, and makes space for a new one."""
    for block in _recent_blocks.copy():
        if block[0]() is None:
            with contextlib.suppress(ValueError):
                _recent_blocks.remove(block)
    del _recent_blocks[: 1 - _MAX_RECENT_BLOCKS]
