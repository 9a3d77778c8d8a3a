"""Resize, and its predecessor Upsample."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tvmconv.arguments import INDEX_LIMIT
from tvmconv.graph.node import Node
from tvmconv.graph.resize import resize_axis
from tvmconv.importers.onnx.operators.registry import Values, check_choice, get_list, register

# A scale that follows from `sizes` is exact, so that the ties of nearest interpolation are too.
type Scale = Fraction | np.float32

_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


@register("Upsample")
def convert_upsample(x: Node, scales: Values, mode: str = "nearest") -> Node:
    mode = "linear" if mode == "bilinear" else mode
    for axis, (size, scale) in _apply_scales(x, range(x.ndim), get_list(scales, "scales")).items():
        coordinates = _compute_coordinates("asymmetric", x.shape[axis], size, scale)
        x = resize_axis(x, axis, coordinates, mode, rounding="ceil" if scale < 1 else "floor")
    return x


@register("Resize")
def convert_resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Node:
    if opset < 11:
        return convert_upsample(x, roi or (), mode)  # The second input is the scales.
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATE_MODES)
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    if output_sizes := get_list(sizes, "sizes"):
        targets = _apply_sizes(x, axes, output_sizes, keep_aspect_ratio_policy)
    else:
        targets = _apply_scales(x, axes, get_list(scales, "scales"))
    # The inner axes are first, so that the last and largest pass reads whole rows.
    for axis, (size, scale) in sorted(targets.items(), reverse=True):
        x = resize_axis(
            x,
            axis,
            _compute_coordinates(coordinate_transformation_mode, x.shape[axis], size, scale),
            mode,
            rounding=nearest_mode,
            cubic_coefficient=cubic_coeff_a,
            exclude_outside=bool(exclude_outside),
            filter_scale=float(scale) if antialias else 1,
        )
    return x


def _apply_scales(x: Node, axes: Sequence[int], values: list[float]) -> dict[int, tuple[int, Scale]]:
    """Return the output size and the scale of each resized axis. In float32, 0.7 * 10 is 7, as an exporter intends."""
    _check_values("scales", values, axes)
    scales = zip(axes, map(np.float32, values), strict=True)
    return {axis: (int(scale * x.shape[axis]), scale) for axis, scale in scales if scale != 1}


def _apply_sizes(x: Node, axes: Sequence[int], sizes: list[int], policy: str) -> dict[int, tuple[int, Scale]]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    _check_values("sizes", sizes, axes)
    scales = {axis: Fraction(size, x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)}
    if policy != "stretch":
        scales = dict.fromkeys(axes, (min if policy == "not_larger" else max)(scales.values()))
    return {axis: (math.floor(scale * x.shape[axis] + 0.5), scale) for axis, scale in scales.items() if scale != 1}


def _check_values(name: str, values: Sequence[float], axes: Sequence[int]) -> None:
    if len(values) != len(axes) or not all(value > 0 for value in values):
        raise ValueError(f"{name} is {values}, but must have a positive value for each of {len(axes)} axes")


def _compute_coordinates(mode: str, input_size: int, output_size: int, scale: Scale) -> np.ndarray:
    """Return the input coordinate of each output element."""
    if output_size >= INDEX_LIMIT:
        raise ValueError(f"an output size is {output_size}, but must be less than 2^31")
    outputs = np.arange(output_size, dtype="float64")
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and output_size == 1):
        return outputs * (input_size - 1) / max(output_size - 1, 1)
    centers = outputs if mode == "asymmetric" else outputs + 0.5
    if isinstance(scale, Fraction):
        coordinates = centers * scale.denominator / scale.numerator
    else:  # In float32, 1 / float32(1 / 3) is 3. In float64, it would be rounded down to the element before.
        coordinates = (centers.astype("float32") / scale).astype("float64")
    if mode == "half_pixel_symmetric":
        coordinates += (input_size - output_size / float(scale)) / 2
    return coordinates if mode in ("asymmetric", "tf_half_pixel_for_nn") else coordinates - 0.5
