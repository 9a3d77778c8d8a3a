"""The operators that a network's graph consists of, each as a function from tensors to one tensor.

Images are NHWC, and filters HWIO. Attributes are JSON values. Per-axis attributes have one value for every axis.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmconv import autodiff
from tvmconv.arguments import Pair, Shape
from tvmconv.workloads.average_pooling import AvgPool2d
from tvmconv.workloads.base import Workload
from tvmconv.workloads.convolution import Conv2d
from tvmconv.workloads.definitions import Expr
from tvmconv.workloads.elementwise import ELEMENTWISE_FUNCTIONS
from tvmconv.workloads.pooling import MaxPool2d

# Each part is a branch, and LLVM's time grows with about the cube of the branches in one loop.
_MAX_CONCATENATED_PARTS = 16


def get_shape(tensor: Any) -> Shape:
    """Return the shape of a tensor, or () for a scalar expression."""
    return tuple(map(int, tensor.shape)) if isinstance(tensor, te.Tensor) else ()


def _read_broadcast(tensor: Any, index: Sequence[Expr]) -> Expr:
    if not isinstance(tensor, te.Tensor):
        return tensor
    shape = get_shape(tensor)
    return tensor(*(i if size != 1 else 0 for i, size in zip(index[len(index) - len(shape) :], shape, strict=True)))


def _replace_axis(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return *values[:axis], value, *values[axis + 1 :]


def _define_elementwise(function: Callable[..., Expr], *operands: Any) -> te.Tensor:
    shape = np.broadcast_shapes(*map(get_shape, operands))
    return te.compute(shape, lambda *index: function(*(_read_broadcast(operand, index) for operand in operands)))


def _define_cast(x: te.Tensor, *, dtype: str) -> te.Tensor:
    return te.compute(x.shape, lambda *index: x(*index).astype(dtype))


def _define_broadcast(x: te.Tensor, *, shape: Shape) -> te.Tensor:
    if np.broadcast_shapes(get_shape(x), shape) != tuple(shape):
        raise ValueError(f"cannot broadcast shape {get_shape(x)} to {shape}")
    return te.compute(shape, lambda *index: _read_broadcast(x, index))


def _define_reshape(x: te.Tensor, *, shape: Shape) -> te.Tensor:
    source = get_shape(x)
    if math.prod(source) != math.prod(shape) or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {source} to {shape}")

    def read(*index: Expr) -> Expr:
        offset = sum((i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index)), tirx.const(0))
        strides = [max(math.prod(source[axis + 1 :]), 1) for axis in range(len(source))]
        return x(*(offset // stride % max(size, 1) for stride, size in zip(strides, source, strict=True)))

    return te.compute(shape, read)


def _define_transpose(x: te.Tensor, *, order: Shape) -> te.Tensor:
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"the order {order} is no permutation of the {x.ndim} axes")
    inverse = np.argsort(order).tolist()
    return te.compute([x.shape[axis] for axis in order], lambda *index: x(*(index[axis] for axis in inverse)))


def _define_slice(x: te.Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> te.Tensor:
    return te.compute(shape, lambda *index: x(*(i * k + n for i, k, n in zip(index, steps, starts, strict=True))))


def _define_pad(x: te.Tensor, value: Any, *, padding: Sequence[Pair]) -> te.Tensor:
    def read(*index: Expr) -> Expr:
        source = [i - before for i, (before, _) in zip(index, padding, strict=True)]
        bounds = [i >= 0 for i, (before, _) in zip(source, padding, strict=True) if before]
        bounds += [i < size for i, size, (_, after) in zip(source, x.shape, padding, strict=True) if after]
        return te.if_then_else(te.all(*bounds), x(*source), _read_broadcast(value, index))

    return te.compute([size + sum(sides) for size, sides in zip(get_shape(x), padding, strict=True)], read)


def _define_concatenate(*parts: te.Tensor, axis: int) -> te.Tensor:
    shapes = list(map(get_shape, parts))
    if len({_replace_axis(shape, axis, 0) for shape in shapes}) > 1 or len({str(part.dtype) for part in parts}) > 1:
        raise ValueError(f"cannot concatenate shapes {shapes} along axis {axis}, or their dtypes differ")
    if len(parts) > _MAX_CONCATENATED_PARTS:
        groups = itertools.batched(parts, _MAX_CONCATENATED_PARTS, strict=False)
        return _define_concatenate(*(_define_concatenate(*group, axis=axis) for group in groups), axis=axis)
    starts = np.cumsum([0, *(shape[axis] for shape in shapes)]).tolist()

    def read(index: Sequence[Expr], first: int, stop: int) -> Expr:
        if stop - first == 1:
            return parts[first](*_replace_axis(index, axis, index[axis] - starts[first]))
        middle = (first + stop) // 2
        return te.if_then_else(index[axis] < starts[middle], read(index, first, middle), read(index, middle, stop))

    return te.compute(_replace_axis(shapes[0], axis, starts[-1]), lambda *index: read(index, 0, len(parts)))


def _define_gather(x: te.Tensor, indices: te.Tensor, *, axis: int) -> te.Tensor:
    """`indices` has one axis. A negative index counts from the end, and one that is out of range is clamped."""
    size = get_shape(x)[axis]

    def read(*index: Expr) -> Expr:
        position = indices[index[axis]].astype("int64")
        position = te.max(te.min(tirx.Select(position < 0, position + size, position), size - 1), 0)
        return x(*_replace_axis(index, axis, position))

    return te.compute(_replace_axis(x.shape, axis, indices.shape[0]), read)


def _compute_minimum(a: Expr, b: Expr) -> Expr:
    return (
        tirx.call_llvm_pure_intrin(a.ty.dtype, "llvm.minimum", a, b) if "float" in str(a.ty.dtype) else tirx.Min(a, b)
    )


_REDUCERS = {
    "sum": te.sum,
    "max": autodiff.maximum,
    "min": te.comm_reducer(
        _compute_minimum, lambda t: tirx.const(math.inf, t) if "float" in str(t) else te.max_value(t)
    ),
    "prod": te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype)),
}


def _define_reduce(x: te.Tensor, *, function: str, axes: Shape) -> te.Tensor:
    """The reduced axes stay, with size 1. "argmax" and "argmin" return the first extremum's int32 index."""
    variables = {axis: te.reduce_axis((0, x.shape[axis])) for axis in axes}
    reducer = _REDUCERS[function.removeprefix("arg")]
    result = te.compute(
        [1 if axis in axes else size for axis, size in enumerate(x.shape)],
        lambda *index: reducer(x(*(variables.get(axis, i) for axis, i in enumerate(index))), list(variables.values())),
    )
    return autodiff.winner(result) if function.startswith("arg") else result


def _define_matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    (*a_batch, rows, depth), (*b_batch, b_depth, columns) = get_shape(a), get_shape(b)
    if depth != b_depth:
        raise ValueError(f"cannot multiply matrices of shapes {get_shape(a)} and {get_shape(b)}")
    k = te.reduce_axis((0, depth), "k")
    return te.compute(
        (*np.broadcast_shapes(a_batch, b_batch), rows, columns),
        lambda *i: te.sum(_read_broadcast(a, (*i[:-1], k)) * _read_broadcast(b, (*i[:-2], k, i[-1])), k),
    )


def _create_conv_transpose(dy: Shape, w: Shape, *, size: Pair, groups: int, **options: Any) -> Workload:
    layer = Conv2d((dy[0], *size, w[2] * groups), w, groups=groups, **options).grad_input()
    layer.inputs[0].check(dy, layer.inputs[0].dtype)
    return layer


# The workload of each sliding-window primitive, from its operands' shapes, its dtype and its attributes.
LAYER_FACTORIES: dict[str, Callable[..., Workload]] = {
    "conv": lambda x, w, bias=None, **options: Conv2d(x, w, bias=bias is not None, **options),
    "conv_transpose": _create_conv_transpose,
    "max_pool": MaxPool2d,
    "max_pool_indices": partial(MaxPool2d, return_indices=True),
    "avg_pool": AvgPool2d,
}


def _define_layer(name: str, *operands: te.Tensor, **attributes: Any) -> te.Tensor:
    layer = LAYER_FACTORIES[name](*map(get_shape, operands), dtype=str(operands[0].dtype), **attributes)
    for expected, operand in zip(layer.inputs, operands, strict=True):
        expected.check(get_shape(operand), str(operand.dtype))
    return layer.apply(*operands)[-1]


ELEMENTWISE_PRIMITIVES = frozenset({*ELEMENTWISE_FUNCTIONS, "cast"})
PRIMITIVES: dict[str, Callable[..., te.Tensor]] = {
    **{name: partial(_define_elementwise, function) for name, function in ELEMENTWISE_FUNCTIONS.items()},
    **{name: partial(_define_layer, name) for name in LAYER_FACTORIES},
    "cast": _define_cast,
    "broadcast": _define_broadcast,
    "reshape": _define_reshape,
    "transpose": _define_transpose,
    "slice": _define_slice,
    "pad": _define_pad,
    "concatenate": _define_concatenate,
    "gather": _define_gather,
    "reduce": _define_reduce,
    "matmul": _define_matmul,
}
