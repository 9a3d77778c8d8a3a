"""Operators that select, pad or replace elements by index."""

import itertools
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tvmconv.graph.node import Node, create_constant
from tvmconv.graph.operators import apply, concatenate, pad, reshape, slice_axes, slice_axis, take
from tvmconv.importers.onnx.operators.registry import CONVERTERS, Values, check_choice, get_array, get_list, register

CONVERTERS.update(
    Gather=lambda x, indices, axis=0: take(x, indices, axis),
    NonZero=lambda x: create_constant(np.argwhere(get_array(x, "X")).T, "int64"),
)


@register("CumSum")
def convert_cumulative_sum(x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    """Of a constant, as in a positional encoding."""
    [index], step = get_list(axis, "axis"), -1 if reverse else 1
    sums = np.cumulative_sum(np.moveaxis(get_array(x, "x"), index, 0)[::step], axis=0, include_initial=True)
    return create_constant(np.moveaxis((sums[:-1] if exclusive else sums[1:])[::step], 0, index), x.dtype)


@register("Slice")
def convert_slice(x: Node, starts: Values, ends: Values, axes: Values | None = None, steps: Node | None = None) -> Node:
    starts, ends = get_list(starts, "starts"), get_list(ends, "ends")
    axes = normalize_axis_tuple(get_list(axes, "axes") or range(len(starts)), x.ndim)
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, get_list(steps, "steps") or [1] * len(starts), strict=True):
        # With a negative step, ONNX clamps a start that is before the first element, where Python selects nothing.
        slices[axis] = slice(max(start, -x.shape[axis]), end, step)
    return slice_axes(x, slices)


@register("Split")
def convert_split(
    x: Node, split: Values | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Node]:
    size = x.shape[axis]
    if not (sizes := get_list(split, "split")):
        part_size = -(-size // output_count)
        sizes = [*[part_size] * (output_count - 1), size - part_size * (output_count - 1)]
    if sum(sizes) != size or min(sizes) < 0 or len(sizes) != output_count or num_outputs not in (None, output_count):
        raise ValueError(f"cannot split an axis of size {size} into {output_count} outputs of sizes {sizes}")
    return [slice_axis(x, axis, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@register("Pad")
def convert_pad(
    x: Node, pads: Values, value: Node | float | None = None, axes: Node | None = None, mode: str = "constant"
) -> Node:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    pads, padded_axes = get_list(pads, "pads"), normalize_axis_tuple(get_list(axes, "axes") or range(x.ndim), x.ndim)
    if len(pads) != 2 * (axis_count := len(padded_axes)):
        raise ValueError(f"pads is {pads}, but must have 2 values for each of {axis_count} axes")
    sides = {axis: (pads[index], pads[axis_count + index]) for index, axis in enumerate(padded_axes)}
    if value is None or (isinstance(value, Node) and not value.size):
        value = 0
    padding = np.array([sides.get(axis, (0, 0)) for axis in range(x.ndim)], "int64").reshape(-1, 2)
    if (padding.sum(axis=1) + x.shape < 0).any():
        raise ValueError(f"pads is {pads}, which crops more than the input's shape {x.shape}")
    if mode != "constant":
        return pad(x, padding.tolist(), mode)
    # The cropping at one side may reach into the padding at the other.
    return pad(pad(x, padding.clip(min=0).tolist(), mode, value), padding.clip(max=0).tolist())


def _enumerate_elements(x: Node) -> np.ndarray:
    """Return the flat index of each element. NumPy's indexing of this gives the argument of `_take_elements`."""
    return np.arange(x.size).reshape(x.shape)


def _take_elements(x: Node, flat_indices: Node | np.ndarray) -> Node:
    return take(reshape(x, [x.size]), flat_indices, 0)


def _expand_axis_indices(indices: Node, axis: int) -> tuple[np.ndarray, ...]:
    """Return the NumPy index that takes `indices` along `axis`, and each element's own index along the others."""
    grid = list(np.indices(indices.shape, sparse=True))
    grid[axis] = get_array(indices, "indices")
    return tuple(grid)


def _unstack_indices(indices: Node) -> tuple[np.ndarray, ...]:
    return np.unstack(get_array(indices, "indices"), axis=-1)


@register("GatherElements")
def convert_gather_elements(x: Node, indices: Node, axis: int = 0) -> Node:
    if indices.is_constant:
        return _take_elements(x, _enumerate_elements(x)[_expand_axis_indices(indices, axis)])
    axis_offsets = np.arange(x.shape[axis]) * math.prod(x.shape[axis:][1:])
    origins = _enumerate_elements(x)[_expand_axis_indices(create_constant(np.zeros(indices.shape, "int64")), axis)]
    offsets = take(create_constant(axis_offsets), indices, 0)
    return _take_elements(x, apply("add", offsets, create_constant(origins)))


@register("GatherND")
def convert_gather_nd(x: Node, indices: Node, batch_dims: int = 0) -> Node:
    if not indices.shape[-1]:
        raise ValueError("the last axis of indices is empty")
    batch_indices = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return _take_elements(x, _enumerate_elements(x)[*batch_indices, *_unstack_indices(indices)])


def _scatter_elements(x: Node, index: tuple[np.ndarray, ...], updates: Node, reduction: str) -> Node:
    check_choice("reduction", reduction, ("none",))
    sources = _enumerate_elements(x)
    sources[index] = x.size + _enumerate_elements(updates)
    return _take_elements(concatenate([reshape(x, [x.size]), reshape(updates, [updates.size])], 0), sources)


@register("ScatterElements", "Scatter")
def convert_scatter_elements(x: Node, indices: Node, updates: Node, axis: int = 0, reduction: str = "none") -> Node:
    return _scatter_elements(x, _expand_axis_indices(indices, axis), updates, reduction)


@register("ScatterND")
def convert_scatter_nd(x: Node, indices: Node, updates: Node, reduction: str = "none") -> Node:
    return _scatter_elements(x, _unstack_indices(indices), updates, reduction)


@register("Trilu")
def convert_trilu(x: Node, k: Node | None = None, upper: int = 1) -> Node:
    mask = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], "bool"), *get_list(k, "k"))
    return apply("where", create_constant(mask), x, 0)
