"""Builds nodes with NumPy's conventions. An invalid argument raises ValueError, and a no-op returns its input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tvmconv.arguments import Pair
from tvmconv.graph.node import Node, create_constant, create_node


def apply(function: str, *operands: Node | float) -> Node:
    """Apply one of `ELEMENTWISE_FUNCTIONS` with broadcasting. A number takes the dtype of the last node."""
    dtype = [operand for operand in operands if isinstance(operand, Node)][-1].dtype
    nodes = [operand if isinstance(operand, Node) else create_constant(operand, dtype) for operand in operands]
    if len({node.dtype for node in nodes[function == "where" :]}) > 1:
        raise ValueError(f"the operands of {function} have different dtypes: {', '.join(n.dtype for n in nodes)}")
    return create_node(function, nodes)


def cast(x: Node, dtype: Any) -> Node:
    return x if x.dtype == np.dtype(dtype).name else create_node("cast", [x], dtype=np.dtype(dtype).name)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One size may be -1."""
    shape = np.broadcast_to(0, x.shape).reshape(tuple(shape)).shape
    x = x.inputs[0] if x.op == "reshape" else x
    return x if x.shape == shape else create_node("reshape", [x], shape=shape)


def expand_rank(x: Node, rank: int) -> Node:
    """Prepend axes of size 1."""
    return reshape(x, (*[1] * (rank - x.ndim), *x.shape))


def transpose(x: Node, order: Sequence[int]) -> Node:
    order = normalize_axis_tuple(tuple(order), x.ndim)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if len(order) == x.ndim and moved == sorted(moved):
        return reshape(x, [x.shape[axis] for axis in order])
    return create_node("transpose", [x], order=order)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.ndim))
    order.insert(normalize_axis_index(destination, x.ndim), order.pop(normalize_axis_index(source, x.ndim)))
    return transpose(x, order)


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    x = expand_rank(x, len(shape))
    return x if x.shape == tuple(shape) else create_node("broadcast", [x], shape=shape)


def tile(x: Node, repeats: Sequence[int]) -> Node:
    pairs = list(zip(repeats, x.shape, strict=True))
    expanded = reshape(x, [extent for size in x.shape for extent in (1, size)])
    return reshape(broadcast_to(expanded, [extent for pair in pairs for extent in pair]), list(map(math.prod, pairs)))


def slice_axes(x: Node, slices: Sequence[slice]) -> Node:
    """`x[*slices]`."""
    slices = [*slices, *[slice(None)] * (x.ndim - len(slices))]
    ranges = [range(size)[axis_slice] for size, axis_slice in zip(x.shape, slices, strict=True)]
    if ranges == list(map(range, x.shape)):
        return x
    starts, steps = (
        [indices.start for indices in ranges],
        [indices.step if len(indices) > 1 else 1 for indices in ranges],
    )
    return create_node("slice", [x], starts=starts, steps=steps, shape=list(map(len, ranges)))


def slice_axis(x: Node, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Node:
    return slice_axes(x, [*[slice(None)] * normalize_axis_index(axis, x.ndim), slice(start, stop, step)])


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    axis = normalize_axis_index(axis, parts[0].ndim)
    parts = [part for part in parts if part.size] or parts[:1]
    return parts[0] if len(parts) == 1 else create_node("concatenate", parts, axis=axis)


def take(x: Node, indices: Node | Sequence[int] | np.ndarray, axis: int) -> Node:
    """`numpy.take`. Constant indices must be in range; others are clamped at run time."""
    axis = normalize_axis_index(axis, x.ndim)
    indices = indices if isinstance(indices, Node) else create_constant(indices, "int64")
    shape, size = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if not indices.size or not x.size:
        return create_constant(np.zeros(shape, x.dtype))
    if indices.is_constant:
        positions = indices.value.ravel().astype("int64")
        if positions.min() < -size or positions.max() >= size:
            raise ValueError(
                f"the indices range from {positions.min()} to {positions.max()}, in an axis of size {size}"
            )
        positions %= size
        if len(steps := set(np.diff(positions).tolist()) or {1}) == 1 and (step := steps.pop()) > 0:
            return reshape(slice_axis(x, axis, int(positions[0]), int(positions[-1]) + 1, step), shape)
        indices = create_constant(positions, "int32")
    return reshape(create_node("gather", [x, reshape(indices, [-1])], axis=axis), shape)


def pad(x: Node, padding: Sequence[Pair], mode: Any = "constant", value: Node | float = 0) -> Node:
    """`numpy.pad` with a (before, after) for each axis. Negative padding crops first."""
    pairs = zip(padding, x.shape, strict=True)
    x = slice_axes(x, [slice(max(-before, 0), max(size + min(after, 0), 0)) for (before, after), size in pairs])
    padding = [(max(before, 0), max(after, 0)) for before, after in padding]
    if mode != "constant":
        for axis, sides in enumerate(padding):
            x = take(x, np.pad(np.arange(x.shape[axis]), sides, mode), axis)
        return x
    value = reshape(value, ()) if isinstance(value, Node) else create_constant(value, x.dtype)
    return create_node("pad", [x, value], padding=padding) if np.any(padding) else x


def reduce(function: str, x: Node, axes: Sequence[int] | int, keepdims: bool = True) -> Node:
    """`function` is "sum", "mean", "prod", "max", "min", or "argmax" or "argmin", which return int64."""
    axes = tuple(sorted(normalize_axis_tuple(axes, x.ndim)))
    if function == "mean":
        total, count = reduce("sum", x, axes, keepdims), math.prod(x.shape[axis] for axis in axes)
        return total if count == 1 else apply("divide", total, count)
    if function.startswith("arg"):
        result = cast(create_node("reduce", [x], function=function, axes=axes), "int64")
    else:
        is_identity = all(x.shape[axis] == 1 for axis in axes)
        result = x if is_identity else create_node("reduce", [x], function=function, axes=axes)
    return result if keepdims else reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def matmul(a: Node, b: Node) -> Node:
    """`numpy.matmul`."""
    if min(a.ndim, b.ndim) == 0 or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype}{list(a.shape)} by {b.dtype}{list(b.shape)}")
    product = create_node("matmul", [expand_rank(a, 2), reshape(b, (b.size, 1)) if b.ndim == 1 else b])
    *batch, rows, columns = product.shape
    return reshape(product, [*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])


def conv2d(x: Node, w: Node, bias: Node | None = None, **options: Any) -> Node:
    """`x` is NHWC, and `w` is (KH, KW, C/groups, K). `options` are the stride, padding and dilation of `Conv2d`."""
    return create_node("conv", [x, w] if bias is None else [x, w, bias], **options)


def conv2d_transpose(x: Node, w: Node, size: Pair, groups: int = 1, **options: Any) -> Node:
    """The input gradient of a convolution of an image of `size` with `w`, which is (KH, KW, outputs/groups, inputs)."""
    return create_node("conv_transpose", [x, w], size=size, groups=groups, **options)


def max_pool2d(x: Node, *, return_indices: bool = False, **options: Any) -> Node:
    """`x` is NHWC, and `options` are those of `MaxPool2d`. With `return_indices`, return each h * W + w instead."""
    return create_node("max_pool_indices" if return_indices else "max_pool", [x], **options)


def avg_pool2d(x: Node, **options: Any) -> Node:
    """`x` is NHWC, and `options` are those of `AvgPool2d`."""
    return create_node("avg_pool", [x], **options)
