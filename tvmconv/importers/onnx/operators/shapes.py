"""Constants, shape arithmetic, and operators that rearrange axes."""

import math
from collections.abc import Sequence

import numpy as np

from tvmconv.arguments import INDEX_LIMIT
from tvmconv.graph.node import Node, create_constant
from tvmconv.graph.operators import broadcast_to, concatenate, reshape, tile, transpose
from tvmconv.importers.onnx.operators.registry import CONVERTERS, Values, check_choice, get_array, get_list, register

CONVERTERS.update(
    Shape=lambda x, start=0, end=None: create_constant(x.shape[start:end], "int64"),
    Size=lambda x: create_constant(x.size, "int64"),
    Concat=lambda *parts, axis: concatenate(parts, axis),
    Transpose=lambda x, perm=None: transpose(x, range(x.ndim)[::-1] if perm is None else perm),
    Expand=lambda x, shape: broadcast_to(x, np.broadcast_shapes(x.shape, tuple(get_list(shape, "shape")))),
)


@register("Constant")
def convert_constant(
    *,
    value: Node | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Node:
    numbers = [(value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64")]
    values = [value] if value else [create_constant(number, dtype) for number, dtype in numbers if number is not None]
    if len(values) != 1:
        raise ValueError(f"it has {len(values)} value attributes, but must have one")
    return values[0]


@register("ConstantOfShape")
def convert_constant_of_shape(shape: Node, value: Node | None = None) -> Node:
    return broadcast_to(reshape(value or create_constant(0, "float32"), ()), get_list(shape, "shape"))


@register("Range")
def convert_range(start: Node, limit: Node, delta: Node, stash_type: int = 1) -> Node:
    operands = {"start": start, "limit": limit, "delta": delta}
    first, stop, step = (get_array(node, name).flat[0] for name, node in operands.items())
    if step == 0:
        raise ValueError("delta is 0")
    if (count := math.ceil((stop - first) / step)) >= INDEX_LIMIT:
        raise ValueError(f"it has {count} elements, but must have fewer than 2^31")
    return create_constant(first + np.arange(count) * step, start.dtype)


@register("Reshape")
def convert_reshape(x: Node, shape: Node, allowzero: int = 0) -> Node:
    sizes = get_list(shape, "shape")
    return reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


@register("Flatten")
def convert_flatten(x: Node, axis: int = 1) -> Node:
    check_choice("axis", axis, range(-x.ndim, x.ndim + 1))
    return reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@register("Squeeze")
def convert_squeeze(x: Node, axes: Values | None = None) -> Node:
    return reshape(x, np.squeeze(np.broadcast_to(0, x.shape), tuple(get_list(axes, "axes")) or None).shape)


@register("Unsqueeze")
def convert_unsqueeze(x: Node, axes: Values) -> Node:
    return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), get_list(axes, "axes")).shape)


@register("Tile")
def convert_tile(x: Node, repeats: Node) -> Node:
    return tile(x, get_list(repeats, "repeats"))


@register("DepthToSpace")
def convert_depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    check_choice("mode", mode, ("DCR", "CRD"))
    batch, _, height, width = x.shape
    if mode == "DCR":
        blocks = transpose(reshape(x, [batch, blocksize, blocksize, -1, height, width]), (0, 3, 4, 1, 5, 2))
    else:
        blocks = transpose(reshape(x, [batch, -1, blocksize, blocksize, height, width]), (0, 1, 4, 2, 5, 3))
    return reshape(blocks, [batch, -1, height * blocksize, width * blocksize])


@register("SpaceToDepth")
def convert_space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    check_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(blocks, order), [batch, -1, rows, columns])
