"""The values of a TFLite model's dense and sparse constants, and of the operands that must be constant."""

from typing import Any

import numpy as np

from tvmconv.graph.node import Node, create_constant
from tvmconv.importers.tflite.decoding import Sparsity, Tensor


def load_constant(tensor: Tensor) -> Node:
    shape: Any = tensor.shape
    try:
        values = np.frombuffer(tensor.data, tensor.dtype)
        return create_constant(_densify(values, shape, tensor.sparsity) if tensor.sparsity else values.reshape(shape))
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(
            f"tensor {tensor.name!r} is not computed by any node, "
            f"and its {len(tensor.data)} bytes are no valid {tensor.dtype}{list(shape)}"
        ) from error


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Sparsity) -> np.ndarray:
    block_sizes = {level.axis: level.dense_size for level in sparsity.levels if level.axis >= len(shape)}
    # The coordinates of each stored element, or of each stored subarray, along the axes traversed so far.
    coordinates: dict[int, np.ndarray] = {}
    parent_count = 1
    for axis, dense_size, segments, indices in sparsity.levels:
        if segments is None or indices is None:
            if dense_size > max(shape):
                raise ValueError(f"a dense level has size {dense_size}")
            child_counts, indices = np.full(parent_count, dense_size), np.tile(np.arange(dense_size), parent_count)
        else:
            child_counts = np.diff(segments.astype("int64"))
        coordinates = {dimension: np.repeat(column, child_counts) for dimension, column in coordinates.items()}
        coordinates[axis], parent_count = indices.astype("int64"), len(indices)
    for inner_axis, axis in enumerate(sparsity.block_axes, len(shape)):
        coordinates[axis] = coordinates[axis] * block_sizes[inner_axis] + coordinates[inner_axis]
    dense = np.zeros(shape, values.dtype)
    dense[*(coordinates[axis] for axis in range(len(shape)))] = values
    return dense


def get_values(operand: Node, name: str) -> list[Any]:
    """Return the elements of an operand that determines the result's shape, as a flat list."""
    if not operand.is_constant:
        raise ValueError(f"its operand {name} depends on the input's values, but shapes must not")
    return operand.value.ravel().tolist()


def get_pairs(operand: Node, name: str) -> list[tuple[int, int]]:
    values = get_values(operand, name)
    return list(zip(values[::2], values[1::2], strict=True))
