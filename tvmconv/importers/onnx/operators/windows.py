"""Convolutions and pools. A 1-D layer is a 2-D layer of height 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmconv.arguments import Pair
from tvmconv.geometry import Slide
from tvmconv.graph.node import Node, create_constant
from tvmconv.graph.operators import (
    apply,
    avg_pool2d,
    conv2d,
    conv2d_transpose,
    max_pool2d,
    move_axis,
    pad,
    reshape,
    transpose,
)
from tvmconv.importers.onnx.operators.registry import CONVERTERS, check_choice, register

# The keywords of `_parse_window`, which a converter's `**attributes` receives.
WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad")
_PADDING_MODES = {"SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER", "VALID": "VALID"}
_FUSED_ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Clip")


class _Window(NamedTuple):
    """The attributes that all windows share, for the height and the width."""

    taps: Pair
    stride: Pair
    dilation: Pair
    padding: str | tuple[Pair, Pair]

    def get_options(self, **overrides: Any) -> dict[str, Any]:
        return {"stride": self.stride, "dilation": self.dilation, "padding": self.padding, **overrides}

    def get_ceil_mode(self, ceil_mode: int) -> bool:
        """With auto_pad, the output size is the same in both modes."""
        return bool(ceil_mode) and not isinstance(self.padding, str)


def _parse_axis_values(name: str, values: Sequence[int], x: Node, minimum: int) -> Pair:
    """Return the values for the height and the width. An omitted value is `minimum`."""
    if len(values) not in (0, x.ndim - 2) or any(value < minimum for value in values):
        raise ValueError(f"{name} is {list(values)}, but must have {x.ndim - 2} values of at least {minimum}")
    *_, height, width = minimum, minimum, *values
    return height, width


def _parse_window(
    x: Node,
    w: Node | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> _Window:
    if (rank := x.ndim - 2) not in (1, 2):
        raise ValueError(f"it is {rank}-D, and only 1-D and 2-D layers are supported")
    if w is None and not kernel_shape:
        raise ValueError("the attribute kernel_shape is missing")
    if w is not None and w.ndim != x.ndim:
        raise ValueError(f"the weights have shape {w.shape}, but the input has shape {x.shape}")
    if w is not None and kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, but the weights have shape {w.shape}")
    check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", *_PADDING_MODES))
    if len(pads) not in (0, 2 * rank) or min(pads, default=0) < 0:
        raise ValueError(f"pads is {list(pads)}, but must have {2 * rank} values of at least 0")
    if auto_pad in _PADDING_MODES and any(pads):
        raise ValueError(f"pads is {list(pads)}, which conflicts with auto_pad {auto_pad}")
    (top, left), (bottom, right) = (_parse_axis_values("pads", side, x, 0) for side in (pads[:rank], pads[rank:]))
    return _Window(
        _parse_axis_values("kernel_shape", kernel_shape if w is None else w.shape[2:], x, 1),
        _parse_axis_values("strides", strides, x, 1),
        _parse_axis_values("dilations", dilations, x, 1),
        _PADDING_MODES.get(auto_pad, ((top, bottom), (left, right))),
    )


def _to_2d(x: Node) -> Node:
    return x if x.ndim == 4 else reshape(x, [*x.shape[:2], 1, x.shape[2]])


def _to_nhwc(x: Node) -> Node:
    return transpose(_to_2d(x), (0, 2, 3, 1))


def _to_hwio(w: Node) -> Node:
    return transpose(_to_2d(w), (2, 3, 1, 0))


def _from_nhwc(y: Node, rank: int) -> Node:
    y = transpose(y, (0, 3, 1, 2))
    return y if rank == 4 else reshape(y, [*y.shape[:2], y.shape[3]])


@register("Conv")
def convert_conv(x: Node, w: Node, bias: Node | None = None, *, group: int = 1, **attributes: Any) -> Node:
    window = _parse_window(x, w, **attributes)
    if w.shape[1] * group != x.shape[1]:
        raise ValueError(f"group is {group} and the weights have shape {w.shape}, but the input has shape {x.shape}")
    return _from_nhwc(conv2d(_to_nhwc(x), _to_hwio(w), bias, **window.get_options()), x.ndim)


@register("com.microsoft.FusedConv")
def convert_fused_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Node | Sequence[Node]:
    y = convert_conv(x, w, bias, group=group, **attributes)
    y = y if residual is None else apply("add", y, residual)
    if not activation:
        return y
    check_choice("activation", activation, _FUSED_ACTIVATIONS)
    return CONVERTERS[activation](y, *activation_params)


@register("ConvTranspose")
def convert_conv_transpose(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Node:
    window, image = _parse_window(x, w, **attributes), _to_nhwc(x)
    output_padding = _parse_axis_values("output_padding", output_padding, x, 0)
    requested_size = output_shape and _parse_axis_values("output_shape", output_shape[2 - x.ndim :], x, 1)
    sizes, cropping, extension = [], [], []
    for axis, (input_size, stride) in enumerate(zip(image.shape[1:3], window.stride, strict=True)):
        full_size = stride * (input_size - 1) + (window.taps[axis] - 1) * window.dilation[axis] + 1
        if requested_size or window.padding in ("SAME", "SAME_LOWER"):
            size = requested_size[axis] if requested_size else input_size * stride
            total = max(full_size + output_padding[axis] - size, 0)
            before = total // 2 if window.padding == "SAME" else total - total // 2
        else:
            before, after = (0, 0) if isinstance(window.padding, str) else window.padding[axis]
            size = full_size + output_padding[axis] - before - after
        # The transposed convolution's input may exceed its last window by up to stride - 1. Beyond that, pad.
        excess = before + size - full_size
        cropping.append((before, max(-excess, 0)))
        extension.append((0, max(excess - stride + 1, 0)))
        sizes.append(size - extension[-1][1])
    options = window.get_options(padding=cropping)
    y = pad(conv2d_transpose(image, _to_hwio(w), (sizes[0], sizes[1]), group, **options), [(0, 0), *extension, (0, 0)])
    return _from_nhwc(y if bias is None else apply("add", y, reshape(bias, y.shape[3:])), x.ndim)


@register("MaxPool")
def convert_max_pool(
    x: Node, *, ceil_mode: int = 0, storage_order: int = 0, output_count: int, **attributes: Any
) -> list[Node]:
    window, image = _parse_window(x, **attributes), _to_nhwc(x)
    options = window.get_options(window=window.taps, ceil_mode=window.get_ceil_mode(ceil_mode))
    results = [max_pool2d(image, **options)]
    if output_count > 1:
        batch, height, width, channels = image.shape
        indices = max_pool2d(image, return_indices=True, **options)
        if storage_order:
            indices = apply(
                "add", apply("multiply", apply("mod", indices, width), height), apply("divide", indices, width)
            )
        # ONNX counts over the whole input, not within one channel.
        offsets = np.arange(batch * channels).reshape(batch, 1, 1, channels) * (height * width)
        results.append(apply("add", indices, create_constant(offsets, indices.dtype)))
    return [_from_nhwc(result, x.ndim) for result in results]


@register("AveragePool")
def convert_average_pool(x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any) -> Node:
    if x.ndim == 5 and (planar := _remove_last_axis(attributes)):
        # PyTorch exports LocalResponseNorm as a 3-D pool. Its last axis is independent, like the channels.
        planes = reshape(move_axis(x, 4, 2), (x.shape[0], -1, *x.shape[2:4]))
        y = convert_average_pool(planes, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **planar)
        return move_axis(reshape(y, (*x.shape[:2], x.shape[4], *y.shape[2:])), 2, 4)
    window, image = _parse_window(x, **attributes), _to_nhwc(x)
    is_ceil_mode = window.get_ceil_mode(ceil_mode)
    paddings = [window.padding] * 2 if isinstance(window.padding, str) else window.padding
    sizes = image.shape[1:3]
    slides = [
        Slide.create(
            name,
            sizes[axis],
            window.taps[axis],
            window.stride[axis],
            window.dilation[axis],
            paddings[axis],
            is_ceil_mode,
        )
        for axis, name in enumerate("HW")
    ]
    if window.dilation != (1, 1) or any(slide.has_empty_window() for slide in slides):
        return _from_nhwc(_average_by_convolution(image, window, slides, bool(count_include_pad)), x.ndim)
    options = {"ceil_mode": is_ceil_mode, "count_include_pad": bool(count_include_pad)}
    return _from_nhwc(
        avg_pool2d(image, window=window.taps, stride=window.stride, padding=window.padding, **options), x.ndim
    )


def _remove_last_axis(attributes: dict[str, Any]) -> dict[str, Any] | None:
    """Return the 2-D attributes of a 3-D window, or None unless it is the identity along its last axis."""
    planar = dict(attributes)
    for name, identity in {"kernel_shape": [1], "strides": [1], "dilations": [1], "pads": [0, 0]}.items():
        if values := list(attributes.get(name, ())):
            if values[2::3] != identity:
                return None
            del values[2::3]
            planar[name] = values
    return planar


def _average_by_convolution(image: Node, window: _Window, slides: Sequence[Slide], count_include_pad: bool) -> Node:
    """Sum each window with a depthwise filter of ones, and divide by its number of taps."""
    counts, padding = [], []
    for slide in slides:
        positions = slide.get_coordinate(np.arange(slide.outputs)[:, None], np.arange(slide.taps))
        low, high = (-slide.before, slide.size + slide.after) if count_include_pad else (0, slide.size)
        counts.append(((positions >= low) & (positions < high)).sum(axis=1))
        padding.append((slide.before, max(int(positions.max()) + 1 - slide.size, 0)))
    ones = create_constant(np.ones((*window.taps, 1, image.shape[3]), image.dtype))
    sums = conv2d(image, ones, **window.get_options(padding=padding))
    return apply("divide", sums, create_constant(np.outer(*counts)[:, :, None], image.dtype))
