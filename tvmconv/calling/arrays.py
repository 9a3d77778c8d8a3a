"""Converts users' arrays to a kernel's arguments."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi

from tvmconv.calling import dlpack, torch_tensors
from tvmconv.workloads import Operand

# Deciding whether strided arrays overlap is NP-hard; above this `max_work` we assume that they do.
_MAX_OVERLAP_WORK = 100_000


def as_array(name: str, value: Any) -> np.ndarray:
    """Returns the input `value` as a NumPy array, which shares its memory if that holds its values."""
    if type(value) is np.ndarray:
        return value
    return _convert_to_numpy(name, torch_tensors.materialize_input(name, value))


def _convert_to_numpy(name: str, value: Any, copy: bool | None = None) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return dlpack.import_tensor(value, copy)
        array = np.asanyarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array on the CPU that NumPy or DLPack can read, "
            f"but reading this {type(value).__name__} failed: {error}"
        ) from error
    if _has_masked_elements(value if isinstance(value, list | tuple) else array):
        raise ValueError(f"{name} has masked elements, but kernels have no masks; replace them with .filled(value)")
    return np.asarray(array)


def _has_masked_elements(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_masked_elements, value))
    return isinstance(value, np.ndarray) and hasattr(value, "mask") and bool(np.count_nonzero(value.mask))


def is_usable_in_place(array: np.ndarray) -> bool:
    """Whether a kernel can use the memory of `array` without a copy."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def get_argument_dtype(dtype: np.dtype) -> np.dtype:
    """NumPy cannot export bfloat16 through DLPack, so kernels take its bits."""
    return np.dtype("uint16") if dtype.type is ml_dtypes.bfloat16 else dtype


def as_argument(array: np.ndarray) -> Any:
    """Returns `array` as a kernel's argument, copied unless `is_usable_in_place`."""
    if not is_usable_in_place(array):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if (dtype := get_argument_dtype(array.dtype)) is not array.dtype:
        array = array.view(dtype)
    if array.size == 0:
        # NumPy gives an empty array strides of 0, which a kernel rejects.
        return tvm.runtime.empty(array.shape, array.dtype.name)
    # Only DLPack 1.0 can pass a read-only array.
    return array if array.flags.writeable else tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def _may_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, _MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _may_overlap_itself(array: np.ndarray) -> bool:
    """Two elements that overlap first differ along some axis, and a translation moves one of them to index 0 there."""
    if array.flags.c_contiguous:
        return False
    subarrays = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_may_overlap(subarray[:1], subarray[1:]) for subarray in subarrays)


def _resolve_output(value: Any, operand: Operand, other_arrays: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"out must be a NumPy array or a DLPack tensor, not {type(value).__name__}")
    torch_tensors.check_output(value)
    array = value if type(value) is np.ndarray else _convert_to_numpy("out", value, copy=False)
    if array.shape != operand.shape or array.dtype != np.dtype(operand.dtype):
        operand._replace(name="out").check(array.shape, array.dtype.name)
    if not array.flags.writeable:
        raise ValueError(f"out is a read-only {type(value).__name__}, but must be writeable")
    if _may_overlap_itself(array):
        raise ValueError(f"out is broadcast or overlaps itself (strides {array.strides}), but must not")
    for name, other_array in other_arrays:
        if _may_overlap(array, other_array):
            raise ValueError(f"out overlaps {name}, but must not share memory with it")
    return array


def resolve_outputs(
    out: Any, outputs: Sequence[Operand], inputs: Sequence[tuple[str, np.ndarray]]
) -> list[np.ndarray | None]:
    """Checks `out`, an array for the first output or a tuple for all, and returns an array or None for each output."""
    values = out if isinstance(out, tuple) else (out, *[None] * (len(outputs) - 1))
    if len(values) != len(outputs):
        names = ", ".join(operand.name for operand in outputs)
        raise ValueError(f"out is a tuple of {len(values)}, but must have one array for each of: {names}")
    other_arrays = list(inputs)
    destinations: list[np.ndarray | None] = []
    for value, operand in zip(values, outputs, strict=True):
        array = None if value is None else _resolve_output(value, operand, other_arrays)
        if array is not None:
            other_arrays.append((f"the out for {operand.name}", array))
        destinations.append(array)
    return destinations
