"""Resizes one axis at a time. Output i is the input at `coordinates[i]`, where input j is at coordinate j."""

from collections.abc import Callable

import numpy as np

from tvmconv.graph.composites import interpolate_axis
from tvmconv.graph.node import Node
from tvmconv.graph.operators import take

ROUNDING_RULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
}


def resize_axis(
    x: Node,
    axis: int,
    coordinates: np.ndarray,
    mode: str,
    *,
    rounding: str = "floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    filter_scale: float = 1,
) -> Node:
    """`mode` is "nearest", with `rounding` from `ROUNDING_RULES`, or "linear" or "cubic".

    A tap outside the input reads the edge, or with `exclude_outside` is dropped. A `filter_scale` below 1 widens
    the filter by its reciprocal, which antialiases a reduction by that scale.
    """
    coordinates, last_index = np.asarray(coordinates, "float64"), x.shape[axis] - 1
    if mode == "nearest":
        if rounding not in ROUNDING_RULES:
            raise ValueError(f"the rounding rule {rounding!r} is not one of {', '.join(ROUNDING_RULES)}")
        return take(x, ROUNDING_RULES[rounding](coordinates).clip(0, last_index).astype("int64"), axis)
    if mode not in ("linear", "cubic"):
        raise ValueError(f"the resize mode {mode!r} is not one of nearest, linear, cubic")
    if "float" not in x.dtype:
        raise ValueError(f"{mode} interpolation of {x.dtype} is not supported")
    filter_scale = min(filter_scale, 1)
    radius = int(np.ceil((1 if mode == "linear" else 2) / filter_scale))
    indices = np.floor(coordinates).astype("int64")[:, None] + np.arange(1 - radius, 1 + radius)
    distances = np.abs(indices - coordinates[:, None]) * filter_scale
    weights = np.maximum(1 - distances, 0) if mode == "linear" else _compute_cubic_weights(distances, cubic_coefficient)
    if exclude_outside:
        weights[(indices < 0) | (indices > last_index)] = 0
    sums = weights.sum(axis=1, keepdims=True)
    return interpolate_axis(x, axis, indices.clip(0, last_index), weights / np.where(sums == 0, 1, sums))


def _compute_cubic_weights(distances: np.ndarray, coefficient: float) -> np.ndarray:
    """Keys' cubic convolution kernel, factored so that it is exactly 0 at distances 1 and 2."""
    inner = (distances - 1) * ((coefficient + 2) * distances**2 - distances - 1)
    outer = coefficient * (distances - 1) * (distances - 2) ** 2
    return np.select([distances <= 1, distances < 2], [inner, outer])
