"""The tensor expressions of the convolution and the max-pool, and the parts that windowed operators share.

The arguments are already validated. `slides` maps an axis ("H", "W" or "C") to its `Slide`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from tvmconv import autodiff
from tvmconv.geometry import Slide

Expr = Any
Slides = Mapping[str, Slide]


def _create_constant(value: float, like: Expr) -> Expr:
    return tirx.const(value, like.ty.dtype)


# Select propagates NaN, as PyTorch does; te.max and te.min do not.
def _relu(v: Expr) -> Expr:
    return tirx.Select(v < _create_constant(0, v), _create_constant(0, v), v)


def _relu6(v: Expr) -> Expr:
    rectified = _relu(v)
    return tirx.Select(rectified > _create_constant(6, v), _create_constant(6, v), rectified)


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": _relu,
    "relu6": _relu6,
    "hardswish": lambda v: v * _relu6(v + _create_constant(3, v)) * _create_constant(1 / 6, v),
    "silu": lambda v: v * tirx.sigmoid(v),
    "gelu": lambda v: (
        v * _create_constant(0.5, v) * (_create_constant(1, v) + tirx.erf(v * _create_constant(math.sqrt(0.5), v)))
    ),
}


def get_accumulator_dtype(tensor: te.Tensor) -> str:
    return "float32" if str(tensor.dtype) in ("float16", "bfloat16") else str(tensor.dtype)


def _read_widened(tensor: te.Tensor, *index: Expr) -> Expr:
    return tensor(*index).astype(get_accumulator_dtype(tensor))


def read_window(
    x: te.Tensor, layout: str, slides: Slides, position: Mapping[str, Expr], taps: Sequence, fill: Expr
) -> Expr:
    """Return the element of `x` at one tap of the window at `position`, or `fill` in the padding."""
    coordinates = {
        axis: slide.get_coordinate(position[axis], tap) for (axis, slide), tap in zip(slides.items(), taps, strict=True)
    }
    in_bounds = te.all(*(bound for axis, i in coordinates.items() for bound in (i >= 0, i < slides[axis].size)))
    return te.if_then_else(
        in_bounds, _read_widened(x, *(coordinates.get(axis, position[axis]) for axis in layout)), fill
    )


def create_tap_axes(slides: Slides) -> list[tirx.IterVar]:
    return [te.reduce_axis((0, slide.taps), name) for slide, name in zip(slides.values(), "rq", strict=False)]


def define_convolution(
    x: te.Tensor,
    w: te.Tensor,
    shape: Sequence[Expr],
    layout: str,
    filter_layout: str,
    slides: Slides,
    groups: int,
    depthwise: bool,
) -> te.Tensor:
    """Return the sums of a grouped convolution, in the accumulator dtype."""
    zero = tirx.const(0, get_accumulator_dtype(x))
    if any(slide.size == 0 for slide in slides.values()):
        return te.compute(shape, lambda *_: zero, name="conv2d")
    group_inputs, group_outputs = (int(sizes[layout.index("C")]) // groups for sizes in (x.shape, shape))
    r, q = create_tap_axes(slides)
    i = te.reduce_axis((0, group_inputs), "i")

    def compute_element(*index: Expr) -> Expr:
        position = dict(zip(layout, index, strict=True))
        k = position["C"]
        pixel = read_window(x, layout, slides, position | {"C": k // group_outputs * group_inputs + i}, (r, q), zero)
        if depthwise and filter_layout == "HWIO":
            weight = _read_widened(w, r, q, k // group_outputs, k % group_outputs)
        else:
            weight = _read_widened(w, *({"H": r, "W": q, "I": i, "O": k}[axis] for axis in filter_layout))
        return te.sum(pixel * weight, [r, q, i])

    return te.compute(shape, compute_element, name="conv2d", varargs_names=list(layout.lower()))


def define_maxima(x: te.Tensor, shape: Sequence[Expr], layout: str, slides: Slides) -> te.Tensor:
    """Return the maximum of each window, in the accumulator dtype."""
    dtype = get_accumulator_dtype(x)
    lowest = tirx.const(-math.inf, dtype) if "float" in dtype else te.min_value(dtype)
    taps = create_tap_axes(slides)

    def compute_element(*index: Expr) -> Expr:
        position = dict(zip(layout, index, strict=True))
        return autodiff.maximum(read_window(x, layout, slides, position, taps, lowest), taps)

    return te.compute(shape, compute_element, name="max_pool2d", varargs_names=list(layout.lower()))


def define_epilogue(
    y: te.Tensor, dtype: str, layout: str, bias: te.Tensor | None = None, activation: str | None = None, name: str = "y"
) -> te.Tensor:
    """Return `y` after the bias, the activation and the cast to `dtype`, or `y` itself if none applies."""
    if bias is None and activation is None and str(y.dtype) == dtype:
        return y

    def compute_element(*index: Expr) -> Expr:
        value = y(*index) if bias is None else y(*index) + _read_widened(bias, index[layout.index("C")])
        return (ACTIVATIONS[activation](value) if activation else value).astype(dtype)

    return te.compute(y.shape, compute_element, name=name, varargs_names=list(layout.lower()))


def compute_input_index(layout: str, slides: Slides, index: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
    """Return the index that `return_indices` reports for one tap of a window: h * W + w, or the channel."""
    flat_index: Expr = 0
    for (axis, slide), tap in zip(slides.items(), taps, strict=True):
        flat_index = flat_index * slide.size + slide.get_coordinate(index[layout.index(axis)], tap)
    return flat_index


def compute_tap_index(slides: Slides, taps: Sequence[Expr]) -> Expr:
    """Return a tap's row-major index in its window."""
    return taps[0] if len(taps) == 1 else taps[0] * slides["W"].taps + taps[1]


def define_indices(argmax: te.Tensor, layout: str, slides: Slides) -> te.Tensor:
    """Return the input index of the tap that `argmax` selects in each window."""

    def compute_element(*index: Expr) -> Expr:
        tap_index = argmax(*index)
        taps = (tap_index,) if len(slides) == 1 else (tap_index // slides["W"].taps, tap_index % slides["W"].taps)
        return compute_input_index(layout, slides, index, taps).astype("int64")

    return te.compute(argmax.shape, compute_element, name="indices", varargs_names=list(layout.lower()))
