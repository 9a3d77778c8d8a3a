"""TFLite's operators that move elements or compute shapes. A converter takes the options, then the operands."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from tvmconv.graph.node import Node, create_constant
from tvmconv.graph.operators import (
    apply,
    broadcast_to,
    concatenate,
    pad,
    reduce,
    reshape,
    slice_axes,
    slice_axis,
    take,
    tile,
    transpose,
)
from tvmconv.importers.tflite.arithmetic import Converter
from tvmconv.importers.tflite.constants import get_pairs, get_values
from tvmconv.importers.tflite.decoding import Options, list_enum_names


def _create_shape_proxy(x: Node) -> np.ndarray:
    """Return an array without storage, on which NumPy computes and validates a result's shape."""
    return np.broadcast_to(0, x.shape)


def _convert_reshape(options: Options, x: Node, shape: Node | None = None) -> Node:
    if shape is not None and shape.ndim == 1:
        return reshape(x, get_values(shape, "shape"))
    sizes = np.ravel(options["NewShapeAsNumpy"]).tolist()
    return reshape(x, [] if sizes == [0] else sizes)  # Old files spell a scalar's shape [0].


def _convert_squeeze(options: Options, x: Node) -> Node:
    axes = tuple(options["SqueezeDimsAsNumpy"].tolist()) if options["SqueezeDimsLength"] else None
    return reshape(x, _create_shape_proxy(x).squeeze(axes).shape)


def _insert_axis(x: Node, axis: int) -> Node:
    return reshape(x, np.expand_dims(_create_shape_proxy(x), axis).shape)


def _convert_pack(options: Options, *parts: Node) -> Node:
    return concatenate([_insert_axis(part, options["Axis"]) for part in parts], options["Axis"])


def _convert_unpack(options: Options, x: Node) -> list[Node]:
    return [take(x, np.array(index), options["Axis"]) for index in range(x.shape[options["Axis"]])]


def _split(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"cannot split an axis of size {x.shape[axis]} into sizes {sizes}")
    return [slice_axis(x, axis, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _convert_split(options: Options, axis: Node, x: Node) -> list[Node]:
    [index], count = get_values(axis, "axis"), options["NumSplits"]
    if not 0 < count <= x.shape[index]:
        raise ValueError(f"cannot split an axis of size {x.shape[index]} into {count} parts")
    return _split(x, index, [x.shape[index] // count] * count)


def _convert_split_v(options: Options, x: Node, size_splits: Node, axis: Node) -> list[Node]:
    [index], sizes = get_values(axis, "axis"), get_values(size_splits, "size_splits")
    return _split(x, index, [x.shape[index] - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _convert_slice(options: Options, x: Node, begin: Node, size: Node) -> Node:
    slices = []
    for start, count, extent in zip(get_values(begin, "begin"), get_values(size, "size"), x.shape, strict=True):
        slices.append(slice(start, extent if count == -1 else start + count))
        if not 0 <= start <= slices[-1].stop <= extent:
            raise ValueError(f"begin {start} and size {count} exceed an axis of size {extent}")
    return slice_axes(x, slices)


def _convert_strided_slice(options: Options, x: Node, begin: Node, end: Node, strides: Node) -> Node:
    """The operands and masks encode a NumPy index, with one bit of each mask for each of its items."""
    items: list[Any] = []
    bounds = zip(get_values(begin, "begin"), get_values(end, "end"), get_values(strides, "strides"), strict=True)
    for bit, (start, stop, step) in enumerate(bounds):
        masks = {
            name for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis") if options[f"{name}Mask"] >> bit & 1
        }
        if masks & {"Ellipsis", "NewAxis"}:
            items.append(... if "Ellipsis" in masks else None)
        elif "ShrinkAxis" in masks:
            items.append(0 if "Begin" in masks else start)
        else:
            items.append(slice(None if "Begin" in masks else start, None if "End" in masks else stop, step))
    _create_shape_proxy(x)[*items]  # Raises for an invalid index.
    if ... in items:
        position = items.index(...)
        items[position : position + 1] = [slice(None)] * (x.ndim - len(items) + items.count(None) + 1)
    axis = 0
    for position, item in enumerate(items):
        if options["Offset"] and isinstance(item, slice) and item.stop is not None:  # `end` is relative to the start.
            items[position] = slice(item.start, item.indices(x.shape[axis])[0] + item.stop, item.step)
        axis += item is not None
    slices = [item if isinstance(item, slice) else slice(item, item + 1 or None) for item in items if item is not None]
    return reshape(slice_axes(x, slices), np.shape(_create_shape_proxy(x)[*items]))


def _convert_reverse(options: Options, x: Node, axes: Node) -> Node:
    for axis in get_values(axes, "axis"):
        x = slice_axis(x, axis, None, None, -1)
    return x


def _convert_gather(options: Options, x: Node, indices: Node) -> Node:
    if options["BatchDims"]:
        raise ValueError(f"batch_dims is {options['BatchDims']}, but only 0 is supported")
    return take(x, indices, options["Axis"])


def _convert_gather_nd(options: Options, x: Node, indices: Node) -> Node:
    depth = indices.shape[-1]
    strides = create_constant([math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)], indices.dtype)
    offsets = reduce("sum", apply("multiply", indices, strides), -1, keepdims=False)
    return take(reshape(x, (-1, *x.shape[depth:])), offsets, 0)


def _convert_pad(options: Options, x: Node, paddings: Node, value: Node | None = None) -> Node:
    return pad(x, get_pairs(paddings, "paddings"), value=value or 0)


def _convert_mirror_pad(options: Options, x: Node, paddings: Node) -> Node:
    return pad(x, get_pairs(paddings, "paddings"), list_enum_names(tflite.MirrorPadMode)[options["Mode"]].lower())


def _interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [value for pair in zip(first, second, strict=True) for value in pair]


def _convert_tile(options: Options, x: Node, multiples: Node) -> Node:
    return tile(x, get_values(multiples, "multiples"))


def _convert_depth_to_space(options: Options, x: Node) -> Node:
    (batch, height, width, _), block = x.shape, options["BlockSize"]
    blocks = transpose(reshape(x, (batch, height, width, block, block, -1)), (0, 1, 3, 2, 4, 5))
    return reshape(blocks, (batch, height * block, width * block, -1))


def _split_blocks(x: Node, block: Sequence[int]) -> tuple[Node, list[int]]:
    """Split each axis after the first into (block count, block size), as far as `block` goes. Return the counts too."""
    sizes = x.shape[1 : len(block) + 1]
    if np.remainder(sizes, np.maximum(block, 1)).any() or min(block) < 1:
        raise ValueError(f"the block shape {list(block)} does not divide the sizes {list(sizes)}")
    counts = np.floor_divide(sizes, block).tolist()
    return reshape(x, (x.shape[0], *_interleave(counts, block), -1)), counts


def _convert_space_to_depth(options: Options, x: Node) -> Node:
    blocks, counts = _split_blocks(x, [options["BlockSize"]] * 2)
    return reshape(transpose(blocks, (0, 1, 3, 2, 4, 5)), (x.shape[0], *counts, -1))


def _convert_space_to_batch(options: Options, x: Node, block_shape: Node, paddings: Node) -> Node:
    block = get_values(block_shape, "block_shape")
    channels, last_axis = x.shape[len(block) + 1 :], 2 * len(block) + 1
    blocks, counts = _split_blocks(pad(x, [(0, 0), *get_pairs(paddings, "paddings"), *[(0, 0)] * len(channels)]), block)
    order = (*range(2, last_axis, 2), 0, *range(1, last_axis, 2), last_axis)
    return reshape(transpose(blocks, order), (-1, *counts, *channels))


def _convert_batch_to_space(options: Options, x: Node, block_shape: Node, crops: Node) -> Node:
    block = get_values(block_shape, "block_shape")
    rank = len(block)
    counts, channels = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    blocks = reshape(x, (*block, -1, *counts, math.prod(channels)))
    order = (rank, *_interleave(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1)
    merged = reshape(transpose(blocks, order), (-1, *np.multiply(counts, block).tolist(), *channels))
    sides = [(-before, -after) for before, after in get_pairs(crops, "crops")]
    return pad(merged, [(0, 0), *sides, *[(0, 0)] * len(channels)])


def _convert_range(options: Options, start: Node, limit: Node, delta: Node) -> Node:
    [first], [stop], [step] = get_values(start, "start"), get_values(limit, "limit"), get_values(delta, "delta")
    return create_constant(np.arange(first, stop, step), start.dtype)


def _convert_broadcast_args(options: Options, a: Node, b: Node) -> Node:
    return create_constant(np.broadcast_shapes(get_values(a, "s0"), get_values(b, "s1")), a.dtype)


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _convert_batch_to_space,
    "BROADCAST_ARGS": _convert_broadcast_args,
    "BROADCAST_TO": lambda _, x, shape: broadcast_to(x, get_values(shape, "shape")),
    "CONCATENATION": lambda options, *parts: concatenate(parts, options["Axis"]),
    "DEPTH_TO_SPACE": _convert_depth_to_space,
    "EMBEDDING_LOOKUP": lambda _, indices, table: take(table, indices, 0),
    "EXPAND_DIMS": lambda _, x, axis: _insert_axis(x, *get_values(axis, "axis")),
    "FILL": lambda _, shape, value: broadcast_to(value, get_values(shape, "dims")),
    "GATHER": _convert_gather,
    "GATHER_ND": _convert_gather_nd,
    "MIRROR_PAD": _convert_mirror_pad,
    "PACK": _convert_pack,
    "PAD": _convert_pad,
    "PADV2": _convert_pad,
    "RANGE": _convert_range,
    "RANK": lambda _, x: create_constant(x.ndim, "int32"),
    "RESHAPE": _convert_reshape,
    "REVERSE_V2": _convert_reverse,
    "SHAPE": lambda options, x: create_constant(x.shape, options["OutputDtype"]),
    "SLICE": _convert_slice,
    "SPACE_TO_BATCH_ND": _convert_space_to_batch,
    "SPACE_TO_DEPTH": _convert_space_to_depth,
    "SPLIT": _convert_split,
    "SPLIT_V": _convert_split_v,
    "SQUEEZE": _convert_squeeze,
    "STRIDED_SLICE": _convert_strided_slice,
    "TILE": _convert_tile,
    "TRANSPOSE": lambda _, x, order: transpose(x, get_values(order, "perm")),
    "UNPACK": _convert_unpack,
    "ZEROS_LIKE": lambda _, x: create_constant(np.zeros(x.shape, x.dtype)),
}
