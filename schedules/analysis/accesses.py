"""How a tensor read maps to the axes of its stage, and the sizes of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir.builder import Index, as_index
from ..ir.expressions import Expr, get_operands, get_scalar_dtype


def get_element_count(shape: Sequence[Any]) -> Index:
    return math.prod(map(as_index, shape))


def split_element_count(shape: Sequence[Any]) -> tuple[int, list[Expr]]:
    """Return the product of the constant extents of `shape`, and its symbolic extents."""
    extents = list(map(as_index, shape))
    return math.prod(n for n in extents if isinstance(n, int)), [n for n in extents if not isinstance(n, int)]


def are_extents_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return tvm_ffi.structural_equal(list(map(as_index, first)), list(map(as_index, second)))


def get_read_axes(read: Expr, axes: Sequence[Any]) -> list[int | None] | None:
    """For each index of `read`, return the axis that spans its dimension, or None for the constant 0.

    Return None if an index is neither.
    """
    result: list[int | None] = []
    for index, extent in zip(get_operands(read), read.args[0].shape, strict=True):
        while isinstance(index, tirx.Cast) and get_scalar_dtype(index) in ("int32", "int64"):
            index = index.value
        axis = next((position for position, axis in enumerate(axes) if axis.var.same_as(index)), None)
        if axis is None and not (isinstance(index, tirx.IntImm) and index.value == 0):
            return None
        if axis is not None and not are_extents_equal([extent], [axes[axis].dom.extent]):
            return None
        result.append(axis)
    return result


def is_elementwise_read(read: Expr, axes: Sequence[Any]) -> bool:
    """Return whether `read` takes the element at the stage's own coordinates, from a tensor of the stage's shape."""
    read_axes, shape = get_read_axes(read, axes), [axis.dom.extent for axis in axes]
    if read_axes is None or not are_extents_equal(read.args[0].shape, shape):
        return False
    return all(axis == index or are_extents_equal([shape[index]], [1]) for index, axis in enumerate(read_axes))
